"""Bytes whose latest stores were lost with a window."""

import struct

from softub._base import AccessDenied, headers
from softub._core._executor import take_error
from softub._core._remote import RemoteSegment
from softub._core._segment import Segment
from softub._core._window._questions import await_answer, post_question

# A CoherenceQuestion: the request, and a range of the Home's memory.
_QUESTION = struct.Struct("<3Q40x")


def has_stores(segment: Segment) -> bool:
    """Whether a coherent window may have stores that the segment's own buffer lacks."""
    return segment._device._native.has_stores(segment._memory().address, segment.size)


def poisoned(segment: Segment) -> list[tuple[int, int]]:
    """The offset and size of each run."""
    return segment._device._native.poisoned(segment._memory().address, segment.size)


def poison(segment: Segment, offset: int, nbytes: int) -> None:
    """For a copy of poisoned bytes, which no window has mapped yet."""
    if not 0 <= offset < offset + nbytes <= segment.size:
        raise ValueError(f"cannot poison {nbytes:,} bytes at offset {offset:,} of {segment.size:,}")
    segment._device._native.poison(segment._memory().address + offset, nbytes)


def heal(remote: RemoteSegment, offset: int, nbytes: int) -> None:
    if not 0 <= offset <= offset + nbytes <= remote.size or "w" not in remote.access:
        raise AccessDenied(
            f"heal of {nbytes:,} bytes at offset {offset:,} on {remote._peer}: the ticket must "
            f"allow writes there, and has {remote.access!r} for {remote.size:,} bytes"
        )
    if nbytes == 0:
        return
    question = _QUESTION.pack(headers.HEAL_REQUEST, remote._ticket.address + offset, nbytes)
    done = await_answer(post_question(remote, question))
    # A Home that does not know the question has no poison.
    if done.error is not None and done.status != "rem_unsupported_req":
        raise take_error(done)
