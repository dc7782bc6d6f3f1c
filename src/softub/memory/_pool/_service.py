"""The keeper that a lender runs in."""

import logging
import threading
from collections.abc import Callable

from softub._base import Error, InvalidSetting, split_address
from softub._coord import Client, Message, Service, in_background, logged
from softub._core import HOST, accelerator_memory
from softub.memory._pool._lender._handover import Handover
from softub.memory._pool._lender._lender import Lender
from softub.memory._pool._lender._starter import Starter
from softub.memory._pool._lending import lends_other_memory
from softub.memory._pool._peers._site import Site
from softub.memory._pool._records._devices import on_host
from softub.memory._pool._records._errors import Later

# The seconds that an exit waits for the directory, and for a borrower that is stopped in mid-copy.
_CLOSE_TIMEOUT = 5.0
_CHECK_INTERVAL = 0.5

_log = logging.getLogger("softub.pool")


class Lending(Service):
    """It lends one memory for life, since its environment says which GPU and driver it has."""

    def __init__(self, device: str, on_stop: Callable[[], None] = lambda: None) -> None:
        self._device = device
        self._on_stop = on_stop
        self._handover: Handover | None = None
        self._lock = threading.Lock()
        self._lender: Lender | None = None
        # Of a transient lender, until it has ended for good, with the size that it last asked for.
        self._starter: Starter | None = None
        self._pages = 0
        if device != HOST:
            # Here, a failure ends the keeper, and paths are still relative to the starter's folder.
            accelerator_memory(device)

    @property
    def has_failed(self) -> bool:
        return bool(self._lender and self._lender.has_failed)

    @property
    def abandoned(self) -> set[str]:
        """The regions that it could not hand over after a signal, and that are lost with it."""
        return self._handover.abandoned if self._handover else set()

    def handle(self, client: Client, request: Message) -> Message:
        self.start(request, Starter(client.pid) if request.get("until_exit") else None)
        return {}

    def start(self, request: Message, starter: Starter | None = None) -> None:
        """Start the lender, or change its size."""
        site = Site(**request["site"], trusted=request.get("trusted", False))
        name = request["name"]
        memory, pages = request.get("gpu") or (HOST, request["pages"])
        with self._lock:
            if self._handover:
                raise Later("a lender of that name is handing over its data after a signal")
            if self._starter and self._starter.has_exited():
                raise Later("a lender of that name is ending with the process that started it")
            last = self._lender
            lender = last if last and last.is_listed() else None
            if memory != on_host(self._device):
                if lender:
                    raise lends_other_memory(name, on_host(self._device))
                raise Later("a lender of other memory had that name, and is still ending")
            if lender:
                if site.node != lender.site.node or not _allows(site.address, lender.address):
                    raise InvalidSetting(
                        f"lend as {name!r}: a lender at "
                        f"{lender.site.node or lender.address} has that name; choose another"
                    )
                if (starter and starter.pid) != (self._starter and self._starter.pid):
                    lasts = f"ends with process {self._starter.pid}" if self._starter else "stays"
                    raise InvalidSetting(
                        f"lend as {name!r}: a lender that {lasts} has that name; choose another"
                    )
                if lender.resize(pages):
                    self._pages = pages
                    return
            if last and last.has_port and site.address == last.address:
                raise Later("a lender of that name is still ending, and has that port")
            self._lender = Lender(site, name, pages, self._device, starter is not None)
            self._starter, self._pages = starter, pages
            if starter:
                in_background(self._follow, starter, self._lender, name)

    def _follow(self, starter: Starter, lender: Lender, name: str) -> None:
        """End a transient lender with its starter, and replace one that has been given up."""
        try:
            while not starter.has_exited(_CHECK_INTERVAL):
                if not lender.ended.is_set() or lender.has_port:
                    continue
                with self._lock:
                    if self._handover or self._lender is not lender or not lender.was_given_up:
                        return
                    with logged("join the pool again", Error):
                        lender = Lender(lender.site, name, self._pages, self._device, True)
                        self._lender = lender
            _log.info("process %d has exited, and its lender ends with it", starter.pid)
            in_background(lender.close).join(_CLOSE_TIMEOUT)
        finally:
            with self._lock:
                if self._starter is starter:
                    self._starter = None

    def is_empty(self) -> bool:
        return not self._starter and (self._lender is None or self._lender.ended.is_set())

    def wind_down(self, hurry: bool) -> bool:
        if self._lender is None:
            return True
        if self._handover is None:
            _log.info(
                "draining after a signal; a second one cuts short the wait for what cannot move"
            )
            self._on_stop()
            self._handover = self._lender.hand_over()
        return self._handover.is_over(hurry)

    def close(self) -> None:
        if self._lender is not None:
            in_background(self._lender.close).join(_CLOSE_TIMEOUT)
            _log.info("the lender has ended")


def _allows(wanted: str, address: str) -> bool:
    """Whether a device at `address` could have been opened with `wanted`."""
    (wanted_host, ports), (host, port) = split_address(wanted), split_address(address)
    low, _, high = ports.partition("-")
    return not wanted or (
        wanted_host == host and (not ports or int(low) <= int(port) <= int(high or low))
    )
