"""The keeper that a lender runs in."""

import threading

from softub._base import InvalidSetting
from softub._coord import Client, Message, Service
from softub._core import HOST, accelerator_memory
from softub.memory._pool._devices import on_host
from softub.memory._pool._errors import Later
from softub.memory._pool._lender import Lender
from softub.memory._pool._lending import lends_other_memory
from softub.memory._pool._site import Site


class Lending(Service):
    """It lends one memory for life, since its environment says which GPU and driver it has."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._lender: Lender | None = None
        if device != HOST:
            # Here, a failure ends the keeper, and paths are still relative to the starter's folder.
            accelerator_memory(device)

    def handle(self, client: Client, request: Message) -> Message:
        site = Site(**request["site"], trusted=request.get("trusted", False))
        name = request["name"]
        memory, pages = request.get("gpu") or (HOST, request["pages"])
        with self._lock:
            lender = None if self.is_empty() else self._lender
            if memory != on_host(self._device):
                if lender and lender.is_listed():
                    raise lends_other_memory(name, on_host(self._device))
                raise Later("a lender of other memory had that name, and is still ending")
            if lender:
                if (site.node, site.address) != (lender.site.node, lender.site.address):
                    raise InvalidSetting(
                        f"lend as {name!r}: a lender at "
                        f"{lender.site.node or lender.site.address} has that name; choose another"
                    )
                if lender.resize(pages):
                    return {}
            self._lender = Lender(site, name, pages, self._device)
        return {}

    def is_empty(self) -> bool:
        return self._lender is None or self._lender.ended.is_set()

    def close(self) -> None:
        if self._lender is not None:
            self._lender.close()
