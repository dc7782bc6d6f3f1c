"""Completions, and the error that a failed one carries."""

from typing import TYPE_CHECKING, Any, Literal

from softub import _errors, _native, _opcodes

if TYPE_CHECKING:
    from softub._remote import _Import


class Completion:
    """How a posted request or receive ended."""

    wr_id: Any
    """What it was posted with."""
    nbytes: int
    """The bytes that it moved."""
    ok: bool = True
    error: _errors.Error | None = None
    """What the blocking form would have raised."""
    value: int | None = None
    """The old value, after an atomic."""
    immediate: int | None = None
    """The sender's immediate, after a receive."""
    _opcode: int

    @property
    def operation(self) -> Literal["write", "read", "atomic", "send", "recv"]:
        if self._opcode & _opcodes.RECEIVED:
            return "recv"
        if self._opcode <= _opcodes.SEND_IMMEDIATE:
            return "send"
        if _opcodes.COMPARE_SWAP <= self._opcode <= _opcodes.FETCH_XOR:
            return "atomic"
        return "read" if self._opcode == _opcodes.READ else "write"

    def __repr__(self) -> str:
        outcome = f"nbytes={self.nbytes}" if self.ok else f"error={self.error!r}"
        return f"<Completion of {self.operation} wr_id={self.wr_id!r} {outcome}>"


# By Status in native/protocol/transaction/request.hpp.
_LOCAL_LENGTH, _UNSUPPORTED, _ACCESS_DENIED, _PEER_LOST, _NOT_READY = 2, 6, 8, 9, 10

_START_AGAIN = "get a new ticket once it is running again"
# By Loss in native/protocol/transport/setup.hpp.
_LOSSES = {
    1: "it did not answer for {timeout:g} s; check that it is running and that UDP reaches it",
    2: f"nothing listens at its address, so it has exited or closed its device; {_START_AGAIN}",
    3: f"it closed its device; {_START_AGAIN}",
    6: "another device has its address now, so it has been restarted; get a new ticket from it",
    7: "it speaks another version of channel set-up; run the same softub at both ends",
    8: "it has as many channels as it can hold; try again when it has fewer peers",
    9: f"it has exited or closed its device; {_START_AGAIN}",
}
_FORGOTTEN = "it no longer knows this channel, after a restart or a long silence; try again"
_NO_DIRECT_PATH = 10


def _cause(
    completion: Completion, status: int, loss: int, remote: "_Import", offset: int, length: int
) -> tuple[type[_errors.Error], str]:
    if status == _PEER_LOST and loss == _NO_DIRECT_PATH:
        return _errors.PathUnavailable, (
            f"path='direct' cannot be had, because {remote._settle()[1]}; open the device with "
            "path='auto'"
        )
    if status == _PEER_LOST:
        why = _LOSSES.get(loss, _FORGOTTEN).format(timeout=remote._device.timeout)
        own = remote._device.address
        if not remote._connected and remote._peer.startswith("127.") and not own.startswith("127."):
            why += ". If it is on another host, it listens on loopback there: give it address="
        return _errors.PeerLost, f"the peer is lost: {why}"
    if status == _ACCESS_DENIED:
        return _errors.AccessDenied, _denial(completion, remote, offset, length)
    if status == _NOT_READY:
        return _errors.ReceiverNotReady, (
            f"the peer posted no receive for {remote._device.timeout:g} s; it must call post_recv()"
        )
    if status == _LOCAL_LENGTH:
        return _errors.RequestFailed, "it does not fit in the one packet that this mode allows"
    if status == _UNSUPPORTED and completion.operation == "send":
        return _errors.RequestFailed, "the receive that it met is too short; post longer ones"
    return _errors.RequestFailed, f"the peer could not carry it out (UB status {status})"


def _denial(completion: Completion, remote: "_Import", offset: int, length: int) -> str:
    ticket = remote._ticket
    if ticket.kind == "jetty":
        return "the Jetty is closed or the ticket's token is wrong; get a new ticket"
    if offset < 0 or offset + length > ticket.size:
        return f"that is outside the {ticket.size:,} bytes that the ticket covers"
    if (right := completion.operation[0]) not in ticket.access:
        return f"the ticket allows only {ticket.access!r}; ask the Home for one with {right!r}"
    other = {
        _opcodes.WRITE_IMMEDIATE: ", or the Jetty that gets the immediate refused it",
        _opcodes.WRITE_NOTIFY: ", or the notify word's ticket does not allow writing there",
    }.get(completion._opcode, "")
    return (
        f"the ticket was revoked, its segment is closed or its token is wrong{other}; "
        "ask the Home for a new one"
    )


def _explain(
    completion: Completion,
    status: int,
    loss: int,
    remote: "_Import | None",
    offset: int,
    length: int,
) -> None:
    completion.ok = False
    if remote is None:
        completion.error = _errors.RequestFailed(
            f"recv into {length:,} bytes: the message is longer than that; post longer receives"
        )
        return
    kind, cause = _cause(completion, status, loss, remote, offset, length)
    what = f"{completion.operation} of {length:,} bytes"
    if remote._ticket.kind == "segment":
        what += f" at offset {offset:,}"
    if not remote._connected:
        what = f"import of a {remote._ticket.kind}"
    completion.error = kind(f"{what} on {remote._peer}: {cause}")


_native.set_completion_type(Completion, _explain)
