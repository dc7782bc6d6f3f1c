"""The memory behind a region: this host's own, or another's."""

import errno
import mmap
import os
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from functools import cached_property
from ipaddress import IPv6Address

from softub._base import Error, Timeout
from softub._coord import keepers
from softub._core import Device, RemoteSegment, Ticket
from softub._obmm import _addresses, _rights_table
from softub._obmm._types import Refusal

# The smallest page that another host may have.
_LEAST_PAGE = 4096
_READ_STEP = 1 << 20


class Backing(ABC):
    """`size` bytes from `skip` into the export that the device `eid` has at `start`."""

    kind: str
    ticket: Ticket
    home: RemoteSegment
    # The export's own memory, if this host can map it.
    fd: int | None = None

    def __init__(self, device: Device, eid: str, start: int, skip: int, size: int) -> None:
        self.device = device
        self.eid = eid
        self.start = start
        self.skip = skip
        self.size = size
        self._resources = ExitStack()

    @property
    def address(self) -> int:
        return self.start + self.skip

    def check(self) -> None:  # noqa: B027
        """Raise if the export is gone, which only an import's can be."""

    @abstractmethod
    def is_cached(self) -> bool:
        """Whether some O_SYNC mapping is a cache, which loads and stores through `fd` bypass."""

    def fetch(self, start: int, end: int) -> None:
        """Bring home what such caches have stored to these pages, as any read does."""
        for at in range(start, end, _READ_STEP):
            self.home.read(min(_READ_STEP, end - at), self.skip + at)

    def write_back(self, start: int, end: int) -> None:
        """Take these pages from such caches, by an atomic that changes nothing in each."""
        for at in range(start, end, _LEAST_PAGE):
            self.home.fetch_add(self.skip + at, 0)

    def import_rights_table(self) -> RemoteSegment:
        ticket = self.device.fetch(self.eid, _addresses.rights_label(self.start))
        return self.device.import_segment(ticket)

    def close(self) -> None:
        # A keeper that is stopped in mid-copy holds on to the memory, which nobody else gets.
        with suppress(Timeout):
            self._resources.close()


class Export(Backing):
    kind = "export"

    def __init__(self, device: Device, size: int, addresses: _addresses.Addresses) -> None:
        with ExitStack() as stack:
            memory = stack.enter_context(device.alloc(size))
            super().__init__(device, device.eid, addresses.take(size), 0, size)
            self._segment = memory
            self.fd = memory._memory().fileno
            self.ticket = memory.grant()
            # Its pages are untouched, and so cost nothing, outside strict mode.
            table = stack.enter_context(
                device.register(mmap.mmap(-1, _rights_table.size_for(size)))
            )
            for label, ticket in (
                (_addresses.rights_label(self.start), table.grant()),
                (_addresses.memory_label(self.start), self.ticket),
            ):
                device.publish(label, ticket)
                stack.callback(device.publish, label, None)
            self._resources = stack.pop_all()

    def is_cached(self) -> bool:
        return self.device._native.is_cached(self._segment._memory())

    @cached_property
    def home(self) -> RemoteSegment:  # type: ignore[override]
        return self._resources.enter_context(self.device.import_segment(self.ticket))


class Import(Backing):
    kind = "import"

    def __init__(self, device: Device, address: int, size: int, deid: int) -> None:
        what = f"{size:#x} bytes at {address:#x}"
        try:
            with ExitStack() as stack:
                eid, fd = _locate_locally(address)
                if fd is not None:
                    stack.callback(os.close, fd)
                elif deid == 0:
                    raise _unknown(what, "no host on this machine exports them, and deid is 0")
                eid = eid or IPv6Address(deid).exploded
                found = _addresses.find_export(device, eid, address)
                if found is None:
                    raise _unknown(what, f"the device {IPv6Address(eid)} has no such export")
                start, ticket = found
                if address + size > start + ticket.size:
                    raise Refusal(errno.EINVAL, f"{what} pass the end of their export")
                super().__init__(device, eid, start, address - start, size)
                self.ticket = ticket
                self.home = stack.enter_context(device.import_segment(ticket))
                self.check()
                self.fd = fd if self.home.path == "direct" else None
                self._resources = stack.pop_all()
        except Error as error:
            raise _unknown(what, str(error)) from None

    def is_cached(self) -> bool:
        return self.home._is_diverted()

    def check(self) -> None:
        self.home.read(1, self.skip)


def _locate_locally(address: int) -> tuple[str | None, int | None]:
    """The EID and the memory of an export on this machine."""
    host = _addresses.host_of(address)
    if host is None or (keeper := keepers.find(_addresses.keeper_name(host))) is None:
        return None, None
    with keeper:
        answer = keeper.call({"op": "locate", "address": address})
    return (answer["eid"], answer["fds"][0]) if answer["fds"] else (None, None)


def _unknown(what: str, reason: str) -> Refusal:
    return Refusal(
        errno.ENODEV,
        f"cannot find {what}: {reason}. Pass the addr and deid that obmm_export filled in, while "
        "that export stands",
        loud=True,
    )
