"""The executor: many reads, writes and atomics in flight together, in one native call.

A `Plan` lists pieces, each at an offset of a numbered target. A step pairs a plan with the imports
that stand for its targets, and leaves out the pieces for any other target. So one plan serves each
replica of a region, and each path to a peer.
"""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from softub._base import Error, Timeout
from softub._core import _native
from softub._core._buffers import Data
from softub._core._completion import Completion
from softub._core._native import Plan

if TYPE_CHECKING:
    from softub._core._remote import RemoteSegment

MAX_PIECES = 1 << 21

# Each is an offset and the data to write there, or the buffer to fill from there.
Pieces: TypeAlias = Iterable[tuple[int, Data]]
Step: TypeAlias = tuple[Plan, Mapping[int, "RemoteSegment"]]


class Failure(NamedTuple):
    """What went wrong with one target of one step."""

    step: int
    target: int
    error: Error
    # The pieces that failed, which may have partly run, and those that were then not started.
    pieces: Plan


def plan_of(opcode: int, pieces: Pieces) -> Plan:
    return Plan.of_pairs(opcode, pieces, MAX_PIECES)


def execute(
    steps: Sequence[Step],
    *,
    ordered: bool = True,
    deadline: float = math.inf,
    max_silence: float = math.inf,
) -> list[Failure]:
    """Run the steps together. However this ends, no piece has any effect afterwards.

    A piece that its ticket does not allow raises AccessDenied before any starts.

    ordered: the pieces for each peer take effect in turn, which keeps them to one channel.
    deadline: the `time.monotonic()` at which to raise Timeout. In virtual time, what is left until
        then counts as virtual seconds. It moves back if this process is stopped.
    max_silence: the pieces for a peer that makes no progress for this many seconds fail with
        Timeout. The peer is not given up, and the others' pieces go on.
    """
    failures = _native.execute(steps, ordered, deadline - time.monotonic(), max_silence)
    if failures is None:
        raise Timeout("the requests did not finish in time, and may have partly run")
    return [Failure(step, target, take_error(c), pieces) for step, target, c, pieces in failures]


def refuse_overlap(plan: Plan, imports: Mapping[int, "RemoteSegment"]) -> None:
    """The check that `execute` makes of each step, for a plan that will run in several calls."""
    _native.refuse_overlap(plan, imports)


def execute_on(remote: "RemoteSegment", opcode: int, pieces: Pieces) -> None:
    """Run pieces on one segment, and raise the first failure."""
    if failure := _native.execute_pairs(remote, opcode, pieces, MAX_PIECES):
        completion, failed = failure
        note = f"Failed pieces: {len(failed):,}, starting with number {failed[0]:,}."
        raise take_error(completion, note)


def take_error(completion: Completion, note: str = "") -> Error:
    # Left in place, it would make a cycle with its traceback that keeps buffers and devices alive.
    error, completion.error = cast("Error", completion.error), None
    if note:
        error.add_note(note)
    return error
