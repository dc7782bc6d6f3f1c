"""Jetties: queues of requests and receives, and their completions."""

import operator
import secrets
from typing import TYPE_CHECKING, Any, TypeVar

from softub import _native, _opcodes, _waiting
from softub._buffers import Data
from softub._completion import Completion
from softub._errors import Timeout
from softub._opcodes import ORDERS, Atomic, Order, as_offset, choose, encode_atomic, unsigned
from softub._remote import RemoteJetty, RemoteSegment, _Import
from softub._resource import Resource
from softub._ticket import Ticket

if TYPE_CHECKING:
    import asyncio

    from softub._device import Device

MAX_DEPTH = 32_768
MAX_SEND = 64 << 10
_MASKED_SIZES = (64, 128, 256, 512, 1024)

_R = TypeVar("_R", bound=_Import)


class Jetty(_native.Jetty):
    """A queue for requests and one for receives. Get one from `Device.create_jetty`.

    A post returns at once, and its buffer must be left alone until `poll` or `wait` has returned
    its Completion. Requests to one peer complete in the order they were posted.
    """

    __slots__ = ("_depth", "_device", "_mode", "_ticket", "_turn")

    def __init__(self, device: "Device", depth: int, mode: str, transport: str | None = None):
        if not 1 <= operator.index(depth) <= MAX_DEPTH:
            raise ValueError(f"depth must be from 1 to {MAX_DEPTH:,}, got {depth}")
        token = secrets.randbits(32)
        super().__init__(
            device._native,
            depth,
            choose("mode", _opcodes.MODES, mode),
            _opcodes.TRANSPORTS[transport or ("utp" if mode == "uno" else "rtp")],
            token,
        )
        self._device = device
        self._depth = depth
        self._mode = mode
        self._ticket = Ticket(kind="jetty", eid=device.eid, id=self._id, token_value=token)
        self._turn: tuple[asyncio.AbstractEventLoop, asyncio.Lock] | None = None

    def grant(self) -> Ticket:
        """The ticket with which others send to this Jetty, until it is closed."""
        self._wait(0, 0)  # raises if it is closed
        return self._ticket

    def post_write(
        self,
        remote: RemoteSegment,
        data: Data,
        offset: int = 0,
        *,
        wr_id: Any = None,
        immediate: tuple[RemoteJetty, int] | None = None,
        notify: tuple[RemoteSegment, int, int] | None = None,
        mask: int | None = None,
        order: Order = "so",
        fence: bool = False,
    ) -> None:
        """Write `data`, in at most one of three special forms.

        With `immediate=(jetty, value)`, it then completes a receive of that Jetty with `value`.
        With `notify=(segment, offset, value)`, it then stores `value` in 8 bytes there.
        With `mask`, it stores byte n only if bit n is set; `data` has 64, 128, ... or 1024 bytes.
        """
        _expect(RemoteSegment, remote, "remote")
        opcode, extra, other, other_offset = _opcodes.WRITE, 0, None, 0
        if (immediate is not None) + (notify is not None) + (mask is not None) > 1:
            raise ValueError("a write takes only one of immediate, notify and mask")
        if immediate is not None:
            if not isinstance(immediate, tuple) or len(immediate) != 2:
                raise TypeError("a write's immediate is (remote_jetty, value): some Jetty gets it")
            opcode = _opcodes.WRITE_IMMEDIATE
            other = _beside(remote, _expect(RemoteJetty, immediate[0], "the immediate's target"))
            extra = unsigned("the immediate", immediate[1], 8)
        elif notify is not None:
            if not isinstance(notify, tuple) or len(notify) != 3:
                raise TypeError("notify is (remote_segment, offset, value): where to store what")
            opcode = _opcodes.WRITE_NOTIFY
            other = _beside(remote, _expect(RemoteSegment, notify[0], "the notify word's target"))
            other_offset = as_offset(notify[1])
            extra = unsigned("the notify value", notify[2], 8)
        elif mask is not None:
            opcode, data = _opcodes.WRITE_MASKED, _masked(data, mask)
        marks = choose("order", ORDERS, order), bool(fence)
        self._post(
            remote, opcode, data, as_offset(offset), wr_id, *marks, 0, extra, other, other_offset
        )

    def post_read(
        self,
        remote: RemoteSegment,
        out: Data,
        offset: int = 0,
        *,
        wr_id: Any = None,
        order: Order = "so",
        fence: bool = False,
    ) -> None:
        """Fill `out` from the segment."""
        self._check_answerable(remote, "a read")
        marks = choose("order", ORDERS, order), bool(fence)
        self._post(remote, _opcodes.READ, out, as_offset(offset), wr_id, *marks)

    def post_atomic(
        self,
        remote: RemoteSegment,
        op: Atomic,
        offset: int,
        value: int,
        *,
        expected: int | None = None,
        width: int = 8,
        fetch: bool = True,
        wr_id: Any = None,
        order: Order = "so",
        fence: bool = False,
    ) -> None:
        """As `RemoteSegment.atomic`. The Completion's `value` is the old value, if `fetch`."""
        self._check_answerable(remote, "an atomic")
        offset = as_offset(offset)
        address = remote._ticket.address + offset
        opcode, function, operands = encode_atomic(op, address, value, expected, width, fetch)
        marks = choose("order", ORDERS, order), bool(fence)
        self._post(remote, opcode, operands, offset, wr_id, *marks, function)

    def post_send(
        self,
        remote: RemoteJetty,
        data: Data,
        *,
        wr_id: Any = None,
        immediate: int | None = None,
        order: Order = "so",
        fence: bool = False,
    ) -> None:
        """Send up to 64 KiB into the oldest receive of another Jetty, once it has posted one."""
        _expect(RemoteJetty, remote, "remote")
        message = _native.Buffer.borrow(data, False)
        if message.size > MAX_SEND:
            raise ValueError(
                f"a message has at most {MAX_SEND:,} bytes, and this one has {message.size:,}; "
                "write it to a segment with an immediate instead"
            )
        opcode = _opcodes.SEND if immediate is None else _opcodes.SEND_IMMEDIATE
        extra = 0 if immediate is None else unsigned("the immediate", immediate, 8)
        marks = choose("order", ORDERS, order), bool(fence)
        self._post(remote, opcode, message, 0, wr_id, *marks, 0, extra)

    def post_recv(self, out: Data, *, wr_id: Any = None) -> None:
        """Offer `out` for one message, or for one write's immediate."""
        self._post_receive(out, wr_id)

    def poll(self) -> list[Completion]:
        """Return the completions that are ready, without waiting."""
        return self._poll(2 * MAX_DEPTH)

    def wait(
        self, count: int = 1, timeout: float | None = _waiting.DEFAULT_WAIT
    ) -> list[Completion]:
        """Return the next `count` completions, or raise Timeout and leave them all in the queue."""
        done = self._wait(self._checked_count(count), _waiting.checked_timeout(timeout))
        if len(done) < count:
            raise self._late(count, timeout)
        return done

    async def wait_async(
        self, count: int = 1, timeout: float | None = _waiting.DEFAULT_WAIT
    ) -> list[Completion]:
        """As `wait`. Tasks that wait together are served in turn, and cancelling loses nothing."""
        import asyncio

        count = self._checked_count(count)
        # A lock belongs to the first loop that waits for it.
        loop = asyncio.get_running_loop()
        if self._turn is None or self._turn[0] is not loop:
            self._turn = loop, asyncio.Lock()
        try:
            async with asyncio.timeout(_waiting.checked_timeout(timeout)), self._turn[1]:
                return await _waiting.completions(self._device._native, self, count)
        except TimeoutError:
            raise self._late(count, timeout) from None

    def close(self) -> None:
        """Cancel what is outstanding. Its buffers are never touched again."""
        self._close()

    __enter__ = Resource.__enter__
    __exit__ = Resource.__exit__

    def _check_answerable(self, remote: RemoteSegment, what: str) -> None:
        _expect(RemoteSegment, remote, "remote")
        if self._mode == "uno":
            raise ValueError(f"nothing is answered in mode 'uno', so {what} needs another mode")

    def _checked_count(self, count: int) -> int:
        if not 0 <= operator.index(count) <= 2 * self._depth:
            raise ValueError(
                f"count must be from 0 to {2 * self._depth:,}, the most completions that a Jetty "
                f"of depth {self._depth:,} holds, got {count}"
            )
        return count

    def _late(self, count: int, timeout: float | None) -> Timeout:
        return Timeout(
            f"wait on Jetty {self._id}: fewer than {count} completions came in {timeout:g} s; "
            "poll() returns those that did, or wait again"
        )

    def __repr__(self) -> str:
        return f"<Jetty {self._id}, mode {self._mode!r}, depth {self._depth}>"


def _expect(kind: type[_R], value: object, name: str) -> _R:
    if not isinstance(value, kind):
        how = "import_segment" if kind is RemoteSegment else "import_jetty"
        raise TypeError(
            f"{name} must be a {kind.__name__}, from device.{how}(), got {type(value).__name__}"
        )
    return value


def _beside(remote: RemoteSegment, other: _Import) -> _Import:
    if other._ticket.eid != remote._ticket.eid:
        raise ValueError("an immediate or notify word must go to the device that the write goes to")
    return other


def _masked(data: Data, mask: int) -> bytes:
    """The payload of a Write_with_be: its mask, high byte first, and then its data."""
    view = _native.Buffer.borrow(data, False).view()
    if len(view) not in _MASKED_SIZES:
        sizes = ", ".join(map(str, _MASKED_SIZES))
        raise ValueError(f"a masked write has one of {sizes} bytes, got {len(view)}")
    return unsigned("the mask", mask, len(view) // 8).to_bytes(len(view) // 8, "big") + view
