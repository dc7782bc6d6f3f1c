"""The keeper that a lender runs in."""

import threading

from softub._base import InvalidSetting
from softub._coord import Client, Message, Service
from softub.memory._pool._lender import Lender
from softub.memory._pool._site import Site


class Lending(Service):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lender: Lender | None = None

    def handle(self, client: Client, request: Message) -> Message:
        site = Site(**request["site"], trusted=request.get("trusted", False))
        with self._lock:
            if (lender := self._lender) and not lender.ended.is_set():
                if (site.node, site.address) != (lender.site.node, lender.site.address):
                    raise InvalidSetting(
                        f"lend as {request['name']!r}: a lender at "
                        f"{lender.site.node or lender.site.address} has that name; choose another"
                    )
                if lender.resize(request["pages"]):
                    return {}
            self._lender = Lender(site, request["name"], request["pages"])
        return {}

    def is_empty(self) -> bool:
        return self._lender is None or self._lender.ended.is_set()

    def close(self) -> None:
        if self._lender is not None:
            self._lender.close()
