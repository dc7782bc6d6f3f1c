"""Completions, and the error that a failed one carries."""

import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from softub._base import (
    AccessDenied,
    Error,
    Flushed,
    KeyMismatch,
    LockLost,
    Loss,
    Opcode,
    PathUnavailable,
    PeerLost,
    ReceiverNotReady,
    RequestFailed,
    Timeout,
    eid_text,
    headers,
    is_flat,
    is_loopback,
    public,
    split_address,
)
from softub._core import _key, _native
from softub._core._accelerator import is_tagged
from softub._core._network import UNROUTABLE, source_toward

if TYPE_CHECKING:
    from softub._core._remote import _Import


# Native code makes them, by copying the slots of a blank one.
@public("softub")
@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Completion:
    """How a posted request or receive ended."""

    wr_id: Any = None
    """What it was posted with."""
    nbytes: int = 0
    """The bytes that it moved."""
    jetty_id: int = 0
    """The Jetty that it was posted to, or that the message came to."""
    ok: bool = True
    status: str = "success"
    """URMA's name for the outcome, as injection rules spell it."""
    error: Error | None = None
    """What the blocking form would have raised."""
    value: int | None = None
    """The old value, after an atomic."""
    immediate: int | None = None
    """The sender's immediate, after a receive."""
    _opcode: int = Opcode.WRITE
    _sender: bytes | None = None
    # Whether it failed only because the peer had closed or forgotten the channel.
    _channel_lost: bool = False

    @property
    def sender(self) -> tuple[str, int] | None:
        """After a receive, the EID of the sender's device and the id of its Jetty."""
        if self._sender is None:
            return None
        high, low, jetty_id = struct.unpack("3Q", self._sender)
        return eid_text(high << 64 | low), jetty_id

    @property
    def operation(self) -> Literal["write", "read", "atomic", "send", "recv", "marker"]:
        if self._opcode == headers.MARKER:
            return "marker"
        if self._opcode & headers.RECEIVED:
            return "recv"
        if self._opcode <= Opcode.SEND_IMMEDIATE:
            return "send"
        if Opcode.COMPARE_SWAP <= self._opcode <= Opcode.FETCH_XOR:
            return "atomic"
        return "read" if self._opcode == Opcode.READ else "write"

    def __repr__(self) -> str:
        outcome = f"nbytes={self.nbytes}" if self.ok else f"error={self.error!r}"
        return f"<Completion of {self.operation} wr_id={self.wr_id!r} {outcome}>"


_STATUSES = headers.status_names()
# What a status means when nothing more is known, as when it was injected.
_MEANINGS: dict[str, tuple[type[Error], str]] = {
    "unsupported_opcode": (
        RequestFailed,
        "this device does not support the operation; "
        "TP bypass has only plain reads, plain and masked writes and atomics, between 16-bit CNAs",
    ),
    "loc_len": (
        RequestFailed,
        "it is too long for this device, or does not fit in the one packet that its mode allows; "
        "over TP bypass, a masked write must start at a multiple of 64",
    ),
    "loc_operation": (RequestFailed, "this device could not carry it out"),
    "loc_access": (
        RequestFailed,
        "this device could not access the local buffer; if that is on a GPU, the GPU has failed",
    ),
    "rem_resp_len": (RequestFailed, "the peer's response had the wrong length"),
    "rem_unsupported_req": (RequestFailed, "the peer does not support the request"),
    "rem_operation": (RequestFailed, "the peer could not carry it out"),
    "rem_access_abort": (AccessDenied, "the access was refused or aborted"),
    "ack_timeout": (PeerLost, "the peer is lost: no acknowledgement came"),
    "rnr_retry_cnt_exc": (ReceiverNotReady, "no receive was ready in time"),
    "wr_flush": (
        Flushed,
        "the Jetty had failed or been reset, and it may have partly run; reset() and resume() "
        "the Jetty",
    ),
    "wr_suspend_done": (
        Flushed,
        "the Jetty is suspended, and what had started has completed; flush() returns the rest, "
        "and resume() runs it",
    ),
    "wr_flush_err_done": (
        Flushed,
        "the Jetty has failed, and what had started has completed; flush() returns the rest, "
        "and reset() and resume() make it usable",
    ),
    "wr_unhandled": (Flushed, "it never started; post it again once the Jetty is ready"),
    "loc_data_poison": (RequestFailed, "the local memory holds poisoned data"),
    "rem_data_poison": (
        RequestFailed,
        "the peer's memory holds poisoned data, as when a window that could store there is lost "
        "before it writes back; overwrite it, or call heal() to accept what the Home has",
    ),
}

_START_AGAIN = "get a new ticket once it is running again"
_LOSSES = {
    Loss.NONE: "no acknowledgement came; check that it is running, and try again",
    Loss.SILENT: (
        "it did not answer for {timeout:g} s; check that it is running and that UDP reaches it"
    ),
    Loss.UNREACHABLE: (
        f"nothing listens at its address, so it has exited or closed its device; {_START_AGAIN}"
    ),
    Loss.CLOSED: f"it closed its device; {_START_AGAIN}",
    Loss.UNKNOWN_DEVICE: (
        "another device has its address now, so it has been restarted; get a new ticket from it"
    ),
    Loss.VERSION: "it speaks another version of channel set-up; run the same softub at both ends",
    Loss.FULL: "it or this device has as many channels as it can hold; try again with fewer peers",
    Loss.EXITED: f"it has exited or closed its device; {_START_AGAIN}",
    Loss.NOT_IN_FABRIC: f"it has left the fabric or moved, or is on another fabric; {_START_AGAIN}",
    Loss.WRONG_PARTITION: (
        "it is in another partition, which `softub doctor` names; open both with one partition="
    ),
    Loss.NOT_ALLOWED: (
        "its access list does not admit this device; `softub doctor` says what to allow"
    ),
    Loss.FABRIC_GONE: "this device's fabric has stopped; start it again, and open a new device",
}
_ENDINGS = (Loss.UNREACHABLE, Loss.CLOSED, Loss.UNKNOWN_DEVICE, Loss.EXITED)
_SILENT_ON_FABRIC = (
    "it did not answer for {timeout:g} s; check that a path to it is up, that it is in this "
    "device's partition, and that its access list admits this device. `softub doctor` tells which"
)
_CHANNEL_LOST = "it no longer knows this channel, after a restart or a long silence; try again"


def _cause(
    completion: Completion, loss: int, remote: "_Import", offset: int, length: int
) -> tuple[type[Error], str]:
    status = completion.status
    if status == "ack_timeout" and loss in _key.KEY_MISMATCHES:
        return KeyMismatch, f"the peer {_key.KEY_MISMATCHES[loss]}"
    if status == "ack_timeout" and loss == Loss.OVERDUE:
        return Timeout, "the peer is not answering, and this call waits no longer"
    if status == "ack_timeout" and loss == Loss.PORT_DOWN:
        return PeerLost, ("this device's port is down; try again after its 'port_active' event")
    if status == "ack_timeout" and loss == Loss.NO_DIRECT_PATH:
        return PathUnavailable, (
            f"path='direct' cannot be had, because {remote._settle()[1]}; open the device with "
            "path='auto'"
        )
    if status == "ack_timeout" and loss in UNROUTABLE:
        return PathUnavailable, UNROUTABLE[loss]
    if status == "ack_timeout":
        managed = not is_flat(remote._device._native.eid)
        why = _LOSSES.get(loss, _CHANNEL_LOST)
        if managed and loss == Loss.SILENT:
            why = _SILENT_ON_FABRIC
        why = why.format(timeout=remote._device.timeout)
        if not (managed or remote._connected):
            why += _hint(loss, remote._device.address, remote._peer)
        elif not managed and loss == Loss.SILENT and _may_not_fit(length, remote._peer):
            why += ". If only long requests fail, the path's MTU is under 1,280 bytes"
        return PeerLost, f"the peer is lost: {why}"
    if status == "rem_access_abort" and loss == Loss.BARRED:
        return LockLost, (
            "this device has lost a lock or claim on that memory, after being stopped or cut off "
            "for its lease; release it, take it again, and redo the work"
        )
    if status == "rem_access_abort":
        return AccessDenied, _denial(completion, remote, offset, length)
    if status == "rnr_retry_cnt_exc" and completion.operation == "atomic":
        return ReceiverNotReady, (
            "processes on the Home's host are stopped in the middle of atomics on that segment; "
            "resume or end them"
        )
    if status == "rnr_retry_cnt_exc":
        return ReceiverNotReady, (
            f"the peer posted no receive for {remote._device.timeout:g} s; it must call post_recv()"
        )
    if (
        status == "rem_operation"
        and remote._ticket.kind == "segment"
        and is_tagged(remote._ticket.address)
    ):
        return RequestFailed, "the Home's GPU has failed, as its stderr says; restart that process"
    if status == "rem_unsupported_req" and completion.operation == "send":
        return RequestFailed, "the receive that it met is too short; post longer ones"
    return _MEANINGS[status]


def _denial(completion: Completion, remote: "_Import", offset: int, length: int) -> str:
    ticket = remote._ticket
    if ticket.kind == "jetty":
        return (
            "the Jetty is closed or the ticket's token is wrong, or the Jetty has failed or is "
            "bound to another; get a new ticket"
        )
    if offset < 0 or offset + length > ticket.size:
        return f"that is outside the {ticket.size:,} bytes that the ticket covers"
    if (right := completion.operation[0]) not in ticket.access:
        return f"the ticket allows only {ticket.access!r}; ask the Home for one with {right!r}"
    other = {
        Opcode.WRITE_IMMEDIATE: ", or the Jetty for the immediate is closed or bound to another",
        Opcode.WRITE_NOTIFY: ", or the notify word's ticket does not allow writing there",
        Opcode.WRITE_ADD: ", or the counter's ticket does not allow atomics there",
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
    completion.status = _STATUSES[status]
    completion._channel_lost = loss in (Loss.IDLE, Loss.UNKNOWN_CHANNEL)
    if remote is None:
        kind, cause = _MEANINGS[completion.status]
        if completion.status == "loc_len":
            cause = "the message is longer than that; post longer receives"
        what = f"recv into {length:,} bytes"
        if completion.operation == "marker":
            what = f"marker of Jetty {completion.jetty_id}"
        completion.error = kind(f"{what}: {cause}")
        return
    kind, cause = _cause(completion, loss, remote, offset, length)
    what = f"{completion.operation} of {length:,} bytes"
    if remote._ticket.kind == "segment":
        what += f" at offset {offset:,}"
    if not remote._connected:
        what = f"import of a {remote._ticket.kind}"
    completion.error = kind(f"{what} on {remote._peer}: {cause}")
    if isinstance(completion.error, PeerLost) and loss in _ENDINGS:
        completion.error._has_ended = True


_native.set_blank_completion(Completion(), _explain)


def _may_not_fit(length: int, peer_address: str) -> bool:
    """IPv4 promises only 576 bytes, and headers take up to 168 of those."""
    return length > 408 and not is_loopback(split_address(peer_address)[0])


def _hint(loss: int, own_address: str, peer_address: str) -> str:
    """What in the network could have kept a peer from ever being reached."""
    (own, _), (peer, port) = split_address(own_address), split_address(peer_address)
    if is_loopback(peer):
        elsewhere = ". If it is on another host, it listens on loopback there: give it address="
        return "" if is_loopback(own) else elsewhere
    if loss == Loss.SILENT and not source_toward(peer):
        return f". This host has no route to {peer}. A peer behind NAT must make contact first"
    if loss in (Loss.SILENT, Loss.UNREACHABLE):
        return f". If it is running, a firewall or NAT is in the way: admit UDP and TCP port {port}"
    return ""
