"""Running a plan on a region's stripes, and going on without the copies that fail."""

from collections.abc import Sequence
from typing import TypeAlias

from softub._base import AccessDenied, Error, PeerLost
from softub._core import Plan, RemoteSegment, execute, opcodes
from softub.memory._pool._hold import Hold
from softub.memory._pool._state import Piece

# Both by the stripe's index.
_Copies: TypeAlias = dict[int, dict[Piece, RemoteSegment]]
_Failed: TypeAlias = dict[int, dict[Piece, Error]]


def run(hold: Hold, plan: Plan, indexes: Sequence[int]) -> None:
    """Run the pieces for these stripes: a read on the first copy that answers, the rest on all."""
    with hold.using(indexes):
        hold.check()
        copies = {index: hold.stripes[index].copies for index in indexes}
        failed: _Failed = {}
        if plan.opcode == opcodes.READ:
            _run_on(plan, copies, [0], failed)
            if failed:
                _run_on(plan, {index: copies[index] for index in failed}, [1], failed)
        else:
            _run_on(plan, copies, range(hold.record.copies), failed)
        if failed:
            _give_up(hold, copies, failed)


def _run_on(plan: Plan, copies: _Copies, ranks: Sequence[int], failed: _Failed) -> None:
    """Use the first (0) or second (1) copy of each stripe, or both, and add those that fail."""
    steps = [
        (plan, {i: [*each.values()][rank] for i, each in copies.items() if rank < len(each)})
        for rank in ranks
    ]
    for step, index, error, _ in execute(steps):
        if not isinstance(error, PeerLost | AccessDenied):
            raise error
        failed.setdefault(index, {})[[*copies[index]][ranks[step]]] = error


def _give_up(hold: Hold, copies: _Copies, failed: _Failed) -> None:
    """Every stripe is handled, since a copy that missed a write must not stay listed."""
    refusals = []
    for index, errors in failed.items():
        try:
            hold.give_up(index, errors, copies[index].keys() - errors.keys())
        except Error as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
