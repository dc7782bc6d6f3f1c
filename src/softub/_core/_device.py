"""Devices."""

import operator
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from ipaddress import IPv6Address
from typing import Any, Literal

from softub._base import (
    Error,
    InvalidTicket,
    OutOfMemory,
    PathUnavailable,
    Resource,
    Timeout,
    available_memory,
    close_all,
    eid_text,
    is_flat,
    is_loopback,
    public,
)
from softub._core import _accelerator, _events, _native, _opcodes, _services, _waiting
from softub._core._buffers import Data
from softub._core._clock import Clock
from softub._core._completion_queue import CompletionQueue
from softub._core._events import Event
from softub._core._group import JettyGroup
from softub._core._injection import checked_rules
from softub._core._jetty import Jetty
from softub._core._key import Key, KeyFile, is_trusted, path_text
from softub._core._network import eid_address, eid_host, locate
from softub._core._opcodes import Mode
from softub._core._receive_queue import ReceiveQueue
from softub._core._remote import RemoteJetty, RemoteSegment
from softub._core._segment import Segment
from softub._core._ticket import Ticket, rights_of
from softub._core._trust import Trust, check_owner

_MAX_SEGMENT = 1 << 46
# Small segments share one check of free memory, which costs more than they do, up to these bytes.
_SHARED_CHECK = 1 << 20
_IMPORTS_AT_ONCE = 256


@public("softub")
def open(
    *,
    path: Literal["auto", "direct", "wire"] | None = None,
    address: str | None = None,
    key: KeyFile | None = None,
    trusted: bool | None = None,
    tcp: bool | None = None,
    faults: str | None = None,
    timeout: float | None = None,
    inject: str | None = None,
    capture: str | os.PathLike[str] | None = None,
    capture_limits: str | None = None,
    fabric: str | None = None,
    node: str | None = None,
    name: str | None = None,
    partition: str | None = None,
    max_registered: int | str | None = None,
    queue_depth: int | None = None,
    moderation: float | None = None,
    eid_cache: int | None = None,
) -> "Device":
    """Make a device in this process. There is nothing else to start.

    An argument left out is read from SOFTUB_PATH, SOFTUB_ADDRESS and so on.

    path: "auto" (the default) takes the direct path to peers of the same host and user, and the
        wire to others. "direct" and "wire" insist.
    address: where to listen, as HOST, HOST:PORT or HOST:LOW-HIGH, with an IPv6 host in brackets.
        The default is loopback. With no port, it takes one of SOFTUB_PORTS, or else any.
    key: a file from `softub keygen`. It then talks only to devices that have the same one, and
        every packet on the wire is encrypted and authenticated.
    trusted: with no key, lets it listen beyond loopback, where anyone can read and forge packets,
        and lets other users reach what needs no ticket, such as what it publishes.
    tcp: False keeps bulk data on the wire in UDP packets. So do `faults` and `capture`.
    faults: what goes wrong with the packets that this device sends, as in "loss=0.01,seed=1".
    timeout: the seconds of silence after which a peer is given up. The default is 300.
    inject: failures on demand, as for `Device.inject`.
    capture: a pcapng file, to which it adds all that it sends and receives. It takes the wire.
    capture_limits: that file's, as in "snaplen=128,count=1000,size=64MiB".
    fabric, node: a managed fabric that is running on this host, and the node to open it on.
    name, partition: there, the name by which it keeps its EID, and who it can talk to.
    max_registered: the most bytes that its segments may hold together.
    queue_depth: the depth of a Jetty that is given none. The default is 4096.
    moderation: the seconds for which completion events are held back, to come in batches.
    eid_cache: how many peers' addresses it remembers on a managed fabric. The default is 1024.
    """
    key = None if key is None else path_text(key)
    capture = None if capture is None else os.fspath(capture)
    device = Device(_native.Device.open(as_text(locals())))
    device._fabric = (os.environ.get("SOFTUB_FABRIC", "") if fabric is None else fabric).strip()
    device._trust = Trust(device._key, is_trusted(trusted))
    return device


def as_text(settings: Mapping[str, object]) -> dict[str, str]:
    """The settings that are not None, formatted like their environment variables."""
    return {
        name: str(value).encode("utf-8", "backslashreplace").decode()
        for name, value in settings.items()
        if value is not None
    }


@public("softub")
class Device(Resource):
    """A UB controller. Any thread may use it, and it serves its peers while none does."""

    def __init__(self, native: _native.Device, clock: Clock | None = None) -> None:
        self._native = native
        self._clock = clock or Clock()
        self._eid = eid_text(native.eid)
        self._key = Key(native.key)
        self._trust = Trust(self._key, trusted=False)
        # The name of its live managed fabric, if any.
        self._fabric = ""
        # The Fabric that opened it in virtual time, where a fabric has no name.
        self._opened_by: Callable[[], Any] = lambda: None
        # The memory of each open segment, and the segment behind each TokenID. Segments go by a
        # key, since a reference to one would be a cycle that keeps a dropped device running.
        self._lent: dict[object, _native.Buffer] = {}
        self._granted_by: dict[int, object] = {}
        self._seen_free = 0
        self._imports: weakref.WeakSet[RemoteSegment | RemoteJetty] = weakref.WeakSet()
        self._jetties: weakref.WeakSet[Jetty] = weakref.WeakSet()
        self._queues: weakref.WeakSet[CompletionQueue | ReceiveQueue] = weakref.WeakSet()
        # Windows, models and claims, which still send packets as they close.
        self._close_first: weakref.WeakSet[Resource] = weakref.WeakSet()
        # Idle Jetties for blocking calls. Each call takes one, and puts it back.
        self._spare_jetties: list[_native.Jetty] = []
        self._spare_bypass_jetties: list[_native.Jetty] = []
        self._finalizer = weakref.finalize(self, _shut_down, native, self._lent)

    @property
    def eid(self) -> str:
        return self._eid

    @property
    def address(self) -> str:
        """Where it listens, as HOST:PORT. On a managed fabric, its CNA in hexadecimal."""
        eid = self._native.eid
        return eid_address(eid) if is_flat(eid) else f"{self._native.cna:#08x}"

    @property
    def timeout(self) -> float:
        return self._native.timeout

    def alloc(self, size: int, access: str = "rwa", *, device: object = "cpu") -> Segment:
        """Make a segment of zeroed memory, which users on this host map and copy into directly.

        device: a GPU to allocate it on, such as "cuda:0".
        """
        rights_of(access)
        if operator.index(size) <= 0:
            raise ValueError(f"size must be positive, got {size}")
        self._native.check_open()
        if (number := _accelerator.accelerator_number(device)) is not None:
            return Segment(
                self, _native.allocate_on_accelerator(number, min(size, _MAX_SEGMENT)), access
            )
        if size > self._seen_free:
            room = available_memory()
            room = _MAX_SEGMENT if room is None else room
            if size > room:
                raise OutOfMemory(
                    f"cannot allocate {size:,} bytes: only {room:,} are available to this process; "
                    "ask for less, or close other segments"
                )
            self._seen_free = min(room, _SHARED_CHECK)
        self._seen_free -= max(size, 4096)  # it takes a page at least
        return Segment(self, _native.Buffer.allocate(size), access)

    def register(self, buffer: Data, access: str = "rwa") -> Segment:
        """Make a segment of existing memory, which must be writable unless `access` is "r".

        If that is a GPU's, it first waits for the work on the caller's stream.
        """
        self._native.check_open()
        writable = rights_of(access) != rights_of("r")
        memory = _native.Buffer.borrow(buffer, writable, lasting=True, anywhere=True)
        if memory.size == 0:
            raise ValueError("cannot register an empty buffer")
        if memory.is_cached:
            raise ValueError(
                "cannot register a cached window, whose pages are only copies; pass on a ticket "
                "from its Home, or register a copy of the bytes"
            )
        if memory.on_accelerator:
            _accelerator.wait_for_stream(memory.device, memory.stream)
        return Segment(self, memory, access)

    def import_segment(
        self, ticket: Ticket | str, *, timeout: float | None = None
    ) -> RemoteSegment:
        """Connect to a segment's Home. The Home checks the ticket at each use, not here."""
        remote = RemoteSegment(self, self._usable(ticket, "segment"), timeout)
        self._imports.add(remote)
        return remote

    def import_jetty(self, ticket: Ticket | str, *, timeout: float | None = None) -> RemoteJetty:
        """Connect to the device of a Jetty, from the ticket that `Jetty.grant` gave."""
        remote = RemoteJetty(self, self._usable(ticket, "jetty"), timeout)
        self._imports.add(remote)
        return remote

    def create_jetty(
        self,
        *,
        depth: int | None = None,
        mode: Mode = "rol",
        transport: Literal["rtp", "ctp", "utp", "bypass"] | None = None,
        service_level: int = 0,
        suspend_on_error: bool = False,
        completions: CompletionQueue | None = None,
        receives: ReceiveQueue | None = None,
        group: JettyGroup | None = None,
    ) -> Jetty:
        """Make a Jetty that holds `depth` uncollected requests, and as many receives.

        `mode` says who keeps requests in order: the transport ("rol"), the target ("rot"), this
        device ("roi"), or nobody ("uno": one unacknowledged packet each). With
        `suspend_on_error`, a failed request suspends it. `completions` and `receives` take the
        place of queues of its own, and `group` is one for it to join.

        `service_level` (0 to 15) is its class of service or DSCP. On a managed fabric, `transport`
        may be "ctp", which resends nothing, or "bypass", for loads, stores and atomics. The
        default is "rtp", or "utp" in mode "uno".
        """
        jetty = Jetty(
            self,
            self._native.queue_depth if depth is None else depth,
            mode,
            transport,
            service_level=service_level,
            suspend_on_error=suspend_on_error,
            completions=completions,
            receives=receives,
            group=group,
        )
        self._jetties.add(jetty)
        return jetty

    def create_completion_queue(self) -> CompletionQueue:
        """Make a queue for Jetties to share, so that one call waits for them all."""
        queue = CompletionQueue(self)
        self._queues.add(queue)
        return queue

    def create_receive_queue(self, *, depth: int | None = None) -> ReceiveQueue:
        """Make a queue of `depth` uncollected receives, for Jetties to share."""
        queue = ReceiveQueue(self, self._native.queue_depth if depth is None else depth)
        self._queues.add(queue)
        return queue

    def create_jetty_group(self, *, by: Literal["turn", "hint"] = "turn") -> JettyGroup:
        """Make an empty group, whose members get its messages in turn or by the sender's hint."""
        return JettyGroup(self, by)

    def events(self, timeout: float | None = 0) -> list[Event]:
        """Return the asynchronous events so far, waiting up to `timeout` seconds for the first."""
        taken = self._native.take_events(_waiting.checked_timeout(timeout))
        return [Event(_events.TYPES[kind], about or None) for kind, about in taken]

    def fileno(self) -> int:
        """A descriptor that is readable while `events` has something. Do not read it."""
        return self._native.events_fileno()

    def ping(self, eid: str, *, size: int = 0, timeout: float | None = None) -> float:
        """Have the device `eid` echo `size` bytes, and return the seconds that it took."""
        return _services.ping(self, eid, size, timeout)

    def publish(self, label: str, ticket: Ticket | str | None) -> None:
        """Give `ticket` to any trusted device that asks for `label`. None stops."""
        text = "" if ticket is None else str(parse_ticket(ticket))
        self._native.publish(_services.checked_label(label), text)

    def fetch(self, eid: str, label: str, *, timeout: float | None = None) -> Ticket:
        """Ask the device `eid` for the ticket that it has published as `label`."""
        return _services.fetch(self, eid, label, timeout)

    def inject(self, rules: str) -> None:
        """Add failures on demand, as in "status=ack_timeout,after=100;event=port_down".

        "none" removes the rules that are waiting.
        """
        self._native.inject(checked_rules(rules))

    def counters(self) -> dict[str, int]:
        """Totals since the device was opened."""
        return self._native.counters()

    def close(self) -> None:
        """Close the device and everything made from it."""
        # First, while they can still be flushed. To see their errors, close them directly.
        with suppress(KeyError):
            while True:
                resource = self._close_first.pop()
                try:
                    resource.close()
                except Error as error:
                    resource._report_closing(error)
        released = _shut_down(self._native, self._lent)
        first = self._finalizer.detach() is not None
        for children in (self._imports, self._jetties, self._queues):
            close_all(children)
        self._spare_jetties.clear()
        self._spare_bypass_jetties.clear()
        if first and not released:
            raise Timeout(
                "close: a process on this host is stopped in mid-copy, or still has a view of GPU "
                "memory. The device is closed, but its memory stays alive until this process ends"
            )

    def _usable(self, ticket: Ticket | str, kind: str) -> Ticket:
        ticket = parse_ticket(ticket)
        if ticket.kind != kind:
            raise InvalidTicket(f"that ticket is for a {ticket.kind}; use import_{ticket.kind}()")
        eid = int(IPv6Address(ticket.eid))
        if is_flat(eid) != is_flat(self._native.eid):
            raise PathUnavailable(
                f"import of a {kind} on {eid_address(eid)}: of that device and this one, only "
                f"{'this' if is_flat(eid) else 'that'} one is on a managed fabric; open both on it"
            )
        only_here = is_flat(eid) and is_loopback(eid_host(self._native.eid))
        if only_here and not _native.is_on_this_host(eid):
            raise PathUnavailable(
                f"import of a {kind} on {eid_host(eid) or 'an IPv6 host'}: this device listens on "
                "loopback, so it cannot reach other hosts; open it with address=<this host's "
                "address>, key=FILE"
            )
        return ticket

    def _import_segments(
        self, tickets: Sequence[Ticket], timeout: float
    ) -> Iterator[RemoteSegment]:
        """`import_segment` for each of one Home's tickets, with no round trip for each."""
        yield (first := self.import_segment(tickets[0], timeout=timeout))
        for start in range(1, len(tickets), _IMPORTS_AT_ONCE):
            imports = first._beside(tickets[start : start + _IMPORTS_AT_ONCE], timeout)
            self._imports.update(imports)
            yield from imports

    def _import_again(self, ticket: Ticket) -> RemoteJetty:
        """`import_jetty` with no round trip, for a device that has just answered."""
        return RemoteJetty(self, ticket, None, connect=False)

    def _check_trusts(self, eid: str) -> None:
        """Raise unless the device `eid` is this user's, or this one has a key or is trusted."""
        number = locate(str(eid))
        check_owner(self._native.owner_of(number), f"the device at {eid_address(number)}")

    def _private_jetty(
        self, transport: str = "rtp", injectable: bool = True, depth: int = 1
    ) -> _native.Jetty:
        # ROL keeps to one channel. Where there are several, ROI spreads a long request over them.
        mode = "rol" if transport == "rtp" and self._native.channels == 1 else "roi"
        modes = _opcodes.MODES[mode], _opcodes.TRANSPORTS[transport]
        return _native.Jetty(self._native, depth, *modes, injectable=injectable)

    def __repr__(self) -> str:
        return f"<Device at {self.address}>"


def parse_ticket(ticket: Ticket | str) -> Ticket:
    if isinstance(ticket, Segment | Jetty | JettyGroup):
        raise TypeError(f"expected a Ticket, got {type(ticket).__name__}; call its grant()")
    return Ticket.parse(str(ticket) if isinstance(ticket, Ticket) else ticket)


def _shut_down(native: _native.Device, lent: dict[object, _native.Buffer]) -> bool:
    released = native.close()
    if not released:
        # Not even the interpreter's exit may hand this memory to anything else.
        _native.keep_for_ever(list(lent.values()))
    lent.clear()
    return released


_native.install_shortcuts(RemoteSegment, Jetty)
