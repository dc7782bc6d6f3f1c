"""Running a plan on a region's stripes, and dropping the copies that fail."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeAlias

from softub._base import AccessDenied, Closed, Error, PeerLost, Timeout
from softub._core import Failure, Plan, RemoteSegment, execute, opcodes, refuse_overlap
from softub.memory._pool._client import RegionClient
from softub.memory._pool._state import Replica

# By the stripe's index.
_Copies: TypeAlias = dict[int, dict[Replica, RemoteSegment]]


def run(client: RegionClient, plan: Plan, indexes: Sequence[int]) -> None:
    """Run the pieces for these stripes: a read on the first copy that answers, the rest on all."""
    client.enter(indexes)
    try:
        client.check_answering(indexes)
        copies: _Copies = {}
        # The first copy of each stripe, and the second of each that has one.
        ranks: list[dict[int, RemoteSegment]] = [{}, {}]
        for index in indexes:
            copies[index] = client.stripes[index].copies
            for rank, copy in enumerate(copies[index].values()):
                ranks[rank][index] = copy
        first, second = ranks
        if not second:
            failures = execute([(plan, first)], max_silence=client.max_silence or math.inf)
        elif plan.opcode != opcodes.READ:
            failures = execute([(plan, first), (plan, second)])
        elif failures := execute([(plan, first)]):
            again = {each.target: second[each.target] for each in failures if each.target in second}
            # As step 1, since the number of a step says which copy failed.
            failures += execute([(plan, {}), (plan, again)])
        if failures:
            _fail_over(client, copies, failures)
    finally:
        client.leave(indexes)


def run_in_turn(client: RegionClient, plan: Plan, indexes: Sequence[int]) -> None:
    """Run the pieces for one stripe after those for the one before."""
    if len(indexes) > 1:
        # A buffer in a window on the region would be overwritten before its turn.
        stripes = client.stripes
        imports = {n: copy for n in indexes for copy in [*stripes[n].copies.values()]}
        with suppress(Closed):  # a stripe that has just moved is still checked in its turn
            refuse_overlap(plan, imports)
    for index in indexes:
        run(client, plan, [index])


def _fail_over(client: RegionClient, copies: _Copies, failures: list[Failure]) -> None:
    """Every stripe is handled, since a copy that missed a write must not stay listed."""
    failed: dict[int, dict[Replica, Error]] = {}
    for rank, index, error, _ in failures:
        replica = [*copies[index]][rank]
        if isinstance(error, Timeout):
            raise client.health.note_silence(client.lenders[replica.lender])
        if not isinstance(error, PeerLost | AccessDenied):
            raise error
        failed.setdefault(index, {})[replica] = error
    raised = []
    for index, errors in failed.items():
        try:
            client.fail_over(index, errors, copies[index].keys() - errors.keys())
        except Error as error:
            raised.append(error)
    if raised:
        raise raised[0]
