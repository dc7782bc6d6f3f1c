"""Bytes whose latest stores were lost with a window."""

import struct

from softub._base import AccessDenied, Opcode, headers
from softub._core._executor import take_error
from softub._core._remote import RemoteSegment

# A CoherenceQuestion: the request, and a range of the Home's memory.
_QUESTION = struct.Struct("<3Q40x")


def heal(remote: RemoteSegment, offset: int, nbytes: int) -> None:
    if not 0 <= offset <= offset + nbytes <= remote.size or "w" not in remote.access:
        raise AccessDenied(
            f"heal of {nbytes:,} bytes at offset {offset:,} on {remote._peer}: the ticket must "
            f"allow writes there, and has {remote.access!r} for {remote.size:,} bytes"
        )
    if nbytes == 0:
        return
    question = _QUESTION.pack(headers.HEAL_REQUEST, remote._ticket.address + offset, nbytes)
    jetty = remote._device._private_jetty(injectable=False)
    try:
        ask = headers.ASK_FUNCTION
        jetty._post(remote, Opcode.ATOMIC_LOAD, question, 0, None, 0, False, True, ask)
        (done,) = jetty._collector._wait(1, None)
    finally:
        jetty._close()
    # A Home that does not know the question has no poison.
    if done.error is not None and done.status != "rem_unsupported_req":
        raise take_error(done)
