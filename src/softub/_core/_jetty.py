"""Jetties: queues of requests and receives, and their completions."""

from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar, get_args

from softub._base import MAX_DEPTH, Opcode, Unsupported, headers, public
from softub._core import _native, _opcodes, _reductions, _waiting
from softub._core._buffers import Data
from softub._core._completion import Completion
from softub._core._completion_queue import CompletionQueue
from softub._core._group import JettyGroup
from softub._core._opcodes import ORDERS, Atomic, Order, as_offset, choose, encode_atomic, unsigned
from softub._core._receive_queue import ReceiveQueue
from softub._core._reductions import Reduction
from softub._core._remote import RemoteJetty, RemoteSegment, _Import
from softub._core._ticket import Ticket

if TYPE_CHECKING:
    from softub._core._device import Device

MAX_SEND: int = headers.MAX_SEND
_MAX_HINT = 255
_MAX_LEVEL = headers.VIRTUAL_LANES - 1
_MASKED_SIZES = (64, 128, 256, 512, 1024)

State: TypeAlias = Literal["reset", "ready", "suspended", "error"]
_STATE_NUMBERS = headers.jetty_states()
_STATES: dict[int, State] = {_STATE_NUMBERS[state]: state for state in get_args(State)}
_NEXT_CALLS = {"reset": "resume()", "suspended": "resume() or fail()", "error": "reset()"}

_R = TypeVar("_R", bound=_Import)
_Part = TypeVar("_Part", CompletionQueue, ReceiveQueue, JettyGroup)


@public("softub")
class Jetty(_native.Jetty):
    """A queue for requests and one for receives. Get one from `Device.create_jetty`.

    A post returns at once, and its buffer must be left alone until `poll` or `wait` has returned
    its Completion. Requests to one peer complete in the order they were posted.

    A request with `signalled=False` has a Completion only if it fails. Otherwise it keeps its
    buffer and its place in the queue until that of a later request to the same peer is collected.
    """

    __slots__ = ("_completions", "_depth", "_device", "_group", "_mode", "_receives", "_ticket")

    def __init__(
        self,
        device: "Device",
        depth: int,
        mode: str,
        transport: str | None = None,
        *,
        service_level: int = 0,
        suspend_on_error: bool = False,
        completions: CompletionQueue | None = None,
        receives: ReceiveQueue | None = None,
        group: JettyGroup | None = None,
        retry_for_ever: bool = False,
    ) -> None:
        """With `retry_for_ever`, a send waits for a receive for as long as the peer answers."""
        _opcodes.checked_range("depth", depth, 1, MAX_DEPTH)
        _check_part("completions", completions, CompletionQueue, device)
        _check_part("receives", receives, ReceiveQueue, device)
        _check_part("group", group, JettyGroup, device)
        if group is not None:
            group._check_open()
        self._receives = receives or ReceiveQueue(device, depth, shared=False)
        self._completions = completions or CompletionQueue(device, depth + self._receives._depth)
        token = self._receives._token_for(group)
        super().__init__(
            device._native,
            depth,
            choose("mode", _opcodes.MODES, mode),
            _opcodes.transport_for(mode, transport),
            service_level=_opcodes.checked_range("service_level", service_level, 0, _MAX_LEVEL),
            suspend_on_error=bool(suspend_on_error),
            completions=self._completions,
            receives=self._receives,
            token=token,
            group=None if group is None else group.id,
            retry_for_ever=retry_for_ever,
        )
        self._device = device
        self._depth = depth
        self._mode = mode
        self._group = group  # which lasts as long as it has members
        self._ticket = Ticket(kind="jetty", eid=device.eid, id=self._id, token_value=token)
        if completions is None:
            self._completions._name = f"Jetty {self._id}"
        for shared in (completions, receives):
            if shared is not None:
                shared._jetties.add(self)

    @property
    def id(self) -> int:
        """What completions, events and injection rules call it."""
        return self._id

    @property
    def state(self) -> State:
        return _STATES[self._state]

    def grant(self) -> Ticket:
        """The ticket with which others send to this Jetty, until it is closed."""
        _ = self._state  # raises if it is closed
        return self._ticket

    def bind(self, peer: RemoteJetty | None) -> None:
        """Pair it with `peer` (RC), or with None unbind it.

        It then reaches only `peer` and that device's segments, and only `peer` can send to it.
        """
        if peer is not None and _expect(RemoteJetty, peer, "peer")._device is not self._device:
            raise ValueError("that ticket was imported on another device than this Jetty's")
        self._bind(peer)

    def post_write(
        self,
        remote: RemoteSegment,
        data: Data,
        offset: int = 0,
        *,
        wr_id: Any = None,
        immediate: tuple[RemoteJetty, int] | None = None,
        notify: tuple[RemoteSegment, int, int] | None = None,
        add: tuple[RemoteSegment, int, int] | None = None,
        mask: int | None = None,
        reduce: Reduction | None = None,
        dtype: str | None = None,
        order: Order = "so",
        fence: bool = False,
        signalled: bool = True,
        solicited: bool = False,
        hint: int = 0,
    ) -> None:
        """Write `data`, in at most one of four special forms.

        With `immediate=(jetty, value)`, it then completes a receive of that Jetty with `value`;
        `solicited` and `hint` are then as for `post_send`.
        With `notify=(segment, offset, value)`, it then stores `value` in 8 bytes there.
        With `add=(segment, offset, value)`, it then adds `value` to 8 bytes there, atomically.
        With `mask`, it stores byte n only if bit n is set; `data` has 64, 128, ... or 1024 bytes.

        `reduce` and `dtype` are as for `RemoteSegment.write_reduce`, and go with `notify` or `add`.
        """
        _expect(RemoteSegment, remote, "remote")
        opcode, extra, other, other_offset = _opcodes.WRITE, 0, None, 0
        if (immediate is None) + (notify is None) + (add is None) + (mask is None) < 3:
            raise ValueError("a write takes only one of immediate, notify, add and mask")
        reduction = self._reduction(remote, reduce, data, dtype)
        if reduction and (immediate is not None or mask is not None):
            raise ValueError("a write with reduce takes no immediate or mask; use notify or add")
        if immediate is None and (solicited or hint):
            raise ValueError(
                "solicited and hint concern a receive, so the write needs an immediate"
            )
        if immediate is not None:
            if not isinstance(immediate, tuple) or len(immediate) != 2:
                raise TypeError("a write's immediate is (remote_jetty, value): some Jetty gets it")
            opcode = Opcode.WRITE_IMMEDIATE
            other = _on_peer(remote, _expect(RemoteJetty, immediate[0], "the immediate's target"))
            extra = unsigned("the immediate", immediate[1], 8)
        elif notify is not None:
            if not isinstance(notify, tuple) or len(notify) != 3:
                raise TypeError("notify is (remote_segment, offset, value): where to store what")
            opcode = Opcode.WRITE_NOTIFY
            other = _on_peer(remote, _expect(RemoteSegment, notify[0], "the notify word's target"))
            other_offset = as_offset(notify[1])
            extra = unsigned("the notify value", notify[2], 8)
        elif add is not None:
            self._check_answerable(remote, "a write with add")
            opcode = Opcode.WRITE_ADD
            other, other_offset, extra = _counter(remote, add)
        elif mask is not None:
            opcode, data = Opcode.WRITE_MASKED, _masked(data, mask)
        marks = choose("order", ORDERS, order), bool(fence), bool(signalled)
        self._post(
            remote,
            opcode,
            data,
            as_offset(offset),
            wr_id,
            *marks,
            reduction,
            extra,
            other,
            other_offset,
            bool(solicited),
            _opcodes.checked_range("hint", hint, 0, _MAX_HINT),
        )

    def post_read(
        self,
        remote: RemoteSegment,
        out: Data,
        offset: int = 0,
        *,
        wr_id: Any = None,
        reduce: Reduction | None = None,
        dtype: str | None = None,
        order: Order = "so",
        fence: bool = False,
        signalled: bool = True,
    ) -> None:
        """Fill `out` from the segment, or with `reduce` do as `RemoteSegment.read_reduce`."""
        self._check_answerable(remote, "a read")
        reduction = self._reduction(remote, reduce, out, dtype)
        marks = choose("order", ORDERS, order), bool(fence), bool(signalled)
        self._post(remote, _opcodes.READ, out, as_offset(offset), wr_id, *marks, reduction)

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
        signalled: bool = True,
    ) -> None:
        """As `RemoteSegment.atomic`. The Completion's `value` is the old value, if `fetch`."""
        self._check_answerable(remote, "an atomic")
        opcode, operands, offset, function = encode_atomic(
            op, remote._ticket.address, offset, value, expected, width, fetch
        )
        marks = choose("order", ORDERS, order), bool(fence), bool(signalled)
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
        signalled: bool = True,
        solicited: bool = False,
        hint: int = 0,
    ) -> None:
        """Send up to 64 KiB into the oldest receive of another Jetty, once it has posted one.

        `solicited` wakes a receiver that armed for that alone. `hint` picks a member of a group.
        """
        _expect(RemoteJetty, remote, "remote")
        message: _native.Buffer | list[_native.Buffer]
        if isinstance(data, list):
            message = [_native.Buffer.borrow(p, False, lasting=True, anywhere=True) for p in data]
            size = sum(piece.size for piece in message)
        else:
            message = _native.Buffer.borrow(data, False, lasting=True, anywhere=True)
            size = message.size
        if size > MAX_SEND:
            raise ValueError(
                f"a message has at most {MAX_SEND:,} bytes, and this one has {size:,}; "
                "write it to a segment with an immediate instead"
            )
        opcode = Opcode.SEND if immediate is None else Opcode.SEND_IMMEDIATE
        extra = 0 if immediate is None else unsigned("the immediate", immediate, 8)
        marks = choose("order", ORDERS, order), bool(fence), bool(signalled)
        hint = _opcodes.checked_range("hint", hint, 0, _MAX_HINT)
        self._post(
            remote, opcode, message, 0, wr_id, *marks, 0, extra, None, 0, bool(solicited), hint
        )

    def post_recv(self, out: Data, *, wr_id: Any = None) -> None:
        """Offer `out` for one message, or for one write's immediate."""
        self._receives._post(out, wr_id)

    def poll(self) -> list[Completion]:
        """Return the completions that are ready in its completion queue, without waiting."""
        return self._completions._poll()

    def wait(self, count: int = 1, timeout: _waiting.Wait = ...) -> list[Completion]:
        """Return the next `count` completions, or raise Timeout and leave them all in the queue."""
        # CompletionQueue.wait repeated, since one more call would add a tenth to a short request.
        queue = self._completions
        timeout = queue._default_wait if timeout is ... else _waiting.checked_timeout(timeout)
        done = queue._wait(queue._checked_count(count), timeout)
        if len(done) < count:
            raise queue._timeout_error(count, timeout)
        return done

    async def wait_async(self, count: int = 1, timeout: _waiting.Wait = ...) -> list[Completion]:
        """As `wait`. Tasks that wait together are served in turn, and cancelling loses nothing."""
        return await self._completions.wait_async(count, timeout)

    def fileno(self) -> int:
        """See `CompletionQueue.fileno`."""
        return self._completions.fileno()

    def arm(self, count: int = 1, *, within: float | None = None, solicited: bool = False) -> None:
        """See `CompletionQueue.arm`."""
        self._completions.arm(count, within=within, solicited=solicited)

    def suspend(self) -> None:
        """Start no more requests. Those that have started complete, and then a marker does."""
        self._move("suspend", "suspended")

    def resume(self) -> None:
        """Make a suspended or reset Jetty ready, and start the requests that it holds."""
        self._move("resume", "ready")

    def fail(self) -> None:
        """Cut started requests short, complete a marker, and refuse messages from now on."""
        self._move("fail", "error")

    def reset(self) -> None:
        """Forget every request and its Completion. Receives stay posted. `resume` comes next."""
        self._move("reset", "reset")

    def flush(self) -> list[Completion]:
        """Take out the requests that never started. There are none until the marker completes."""
        return self._flush()

    def close(self) -> None:
        """Cancel what is outstanding. Its buffers are never touched again."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_answerable(self, remote: RemoteSegment, what: str) -> None:
        _expect(RemoteSegment, remote, "remote")
        if self._mode == "uno":
            raise ValueError(f"nothing is answered in mode 'uno', so {what} needs another mode")

    def _reduction(
        self, remote: RemoteSegment, op: Reduction | None, data: Data, dtype: str | None
    ) -> int:
        if op is None:
            if dtype is not None:
                raise ValueError("dtype concerns a reduction, so the request needs reduce=")
            return 0
        self._check_answerable(remote, "a reduction")
        return _reductions.for_request(op, data, dtype)

    def _move(self, action: str, state: State) -> None:
        if not self._set_state(_STATE_NUMBERS[state]):
            raise ValueError(
                f"cannot {action} Jetty {self._id} in state {self.state!r}; "
                f"{_NEXT_CALLS[self.state]} it first"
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


def _check_part(name: str, part: _Part | None, kind: type[_Part], device: "Device") -> None:
    if part is None:
        return
    if not isinstance(part, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(part).__name__}")
    if part._device is not device:
        raise ValueError(f"that {kind.__name__} belongs to another device")


def _on_peer(remote: RemoteSegment, other: _Import) -> _Import:
    if other._ticket.eid != remote._ticket.eid:
        raise ValueError("an immediate, notify or add must go to the device that the write goes to")
    return other


def _counter(
    remote: RemoteSegment, add: tuple[RemoteSegment, int, int]
) -> tuple[_Import, int, int]:
    if not isinstance(add, tuple) or len(add) != 3:
        raise TypeError("add is (remote_segment, offset, value): where to add what")
    segment = _on_peer(remote, _expect(RemoteSegment, add[0], "the counter's segment"))
    _, operands, offset, _ = encode_atomic("add", segment._ticket.address, *add[1:], None, 8)
    return segment, offset, int.from_bytes(operands, "little")


def _masked(data: Data, mask: int) -> bytes:
    """The payload of a Write_with_be: its mask, high byte first, and then its data."""
    memory = _native.Buffer.borrow(data, False, anywhere=True)
    if memory.on_accelerator:
        raise Unsupported("a masked write cannot be done from GPU memory; use host memory for it")
    view = memory.view()
    if len(view) not in _MASKED_SIZES:
        sizes = ", ".join(map(str, _MASKED_SIZES))
        raise ValueError(f"a masked write has one of {sizes} bytes, got {len(view)}")
    return unsigned("the mask", mask, len(view) // 8).to_bytes(len(view) // 8, "big") + view
