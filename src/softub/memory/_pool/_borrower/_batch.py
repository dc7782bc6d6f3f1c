"""Running a plan on a region's stripes, and dropping the copies that fail.

Except for `run`, the caller keeps the stripes from moving.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy as shallow_copy
from typing import TypeAlias

from softub._base import AccessDenied, Closed, Error, PeerLost, Timeout
from softub._core import Failure, Plan, RemoteSegment, execute, opcodes, plan_of, refuse_overlap
from softub.memory._pool._borrower._client import RegionClient
from softub.memory._pool._peers._calls import MAX_SILENCE
from softub.memory._pool._records._state import Replica

# How much of two copies is compared at a time.
_CHUNK = 1 << 20

# By the stripe's index.
_Copies: TypeAlias = dict[int, dict[Replica, RemoteSegment]]


def run(client: RegionClient, plan: Plan, indexes: Sequence[int]) -> None:
    """Run the pieces for these stripes, of a region with one copy."""
    client.enter(indexes)
    try:
        client.check_answering(indexes)
        write(client, plan, indexes)
    finally:
        client.leave(indexes)


def write(client: RegionClient, plan: Plan, indexes: Sequence[int]) -> None:
    """Run the pieces on every copy at once."""
    copies: _Copies = {}
    # The first copy of each stripe, and the second of each that has one.
    ranks: list[dict[int, RemoteSegment]] = [{}, {}]
    for index in indexes:
        copies[index] = client.stripes[index].copies
        for rank, copy in enumerate(copies[index].values()):
            ranks[rank][index] = copy
    first, second = ranks
    steps = [(plan, first), (plan, second)] if second else [(plan, first)]
    if failures := execute(steps, max_silence=client.max_silence or client.patience.seconds):
        _fail_over(client, copies, failures)


def read(client: RegionClient, plan: Plan, indexes: Sequence[int]) -> dict[int, Replica]:
    """Run the pieces on the first copy of each stripe that answers, and return those."""
    left = {index: client.stripes[index].copies for index in indexes}
    sources: dict[int, Replica] = {}
    failed: dict[int, dict[Replica, Error]] = {}
    while left:
        imports, has_choice = {}, False
        for index, copies in left.items():
            sources[index] = next(iter(copies))
            for replica in copies if len(copies) > 1 else ():
                if replica.lender not in client.health.silent:
                    sources[index], has_choice = replica, True
                    break
            imports[index] = copies[sources[index]]
        tried, left = left, {}
        limit = MAX_SILENCE if has_choice else client.patience.seconds
        for _, index, error, _ in execute([(plan, imports)], max_silence=limit):
            source, others = sources.pop(index), dict(tried[index])
            if isinstance(error, Timeout):
                silence = client.health.note_silence(client.lenders[source.lender])
                if not has_choice:
                    raise silence
            else:
                failed.setdefault(index, {})[source] = _checked(error)
                del others[source]
            if others:
                left[index] = others
    for index, errors in failed.items():
        client.fail_over(index, errors, {sources[index]} if index in sources else set())
    return sources


def check_overlap(client: RegionClient, plan: Plan, indexes: Sequence[int]) -> None:
    """For a plan that runs stripe by stripe, and could overwrite its buffer before its turn."""
    imports = {n: copy for n in indexes for copy in [*client.stripes[n].copies.values()]}
    with suppress(Closed):  # a stripe that has just moved is still checked in its turn
        refuse_overlap(plan, imports)


def are_alike(client: RegionClient, index: int, start: int, end: int) -> bool:
    """Whether a stripe's copies both answer, with the same bytes in a range of the region."""
    copies = client.stripes[index].copies
    for offset, nbytes in _chunks(client, index, start, end) if len(copies) > 1 else ():
        (first, second), failures = _read_both(copies, offset, nbytes, MAX_SILENCE)
        if failures or first != second:
            return False
    return True


def resync(client: RegionClient, index: int, start: int, end: int) -> None:
    """Give a stripe's second copy the bytes of its first, in a range of the region."""
    limit = client.patience.seconds
    for offset, nbytes in _chunks(client, index, start, end):
        # Until they are seen alike, since a window may be evicting there.
        while len(copies := client.stripes[index].copies) > 1:
            (first, second), failures = _read_both(copies, offset, nbytes, limit)
            if not failures:
                if first == second:
                    break
                plan = plan_of(opcodes.WRITE, [(offset, first)])
                failures = execute(
                    [(plan, {}), (plan, {0: [*copies.values()][1]})], max_silence=limit
                )
            _fail_over(client, {index: copies}, [f._replace(target=index) for f in failures])


def _chunks(client: RegionClient, index: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    stripe = client.stripes[index]
    start, end = max(start - stripe.offset, 0), min(end - stripe.offset, stripe.nbytes)
    return ((offset, min(_CHUNK, end - offset)) for offset in range(start, end, _CHUNK))


def _read_both(
    copies: dict[Replica, RemoteSegment], offset: int, nbytes: int, max_silence: float
) -> tuple[list[bytearray], list[Failure]]:
    buffers = [bytearray(nbytes) for _ in copies]
    plans = (plan_of(opcodes.READ, [(offset, buffer)]) for buffer in buffers)
    steps = [(plan, {0: copy}) for plan, copy in zip(plans, copies.values(), strict=True)]
    return buffers, execute(steps, max_silence=max_silence)


def _checked(error: Error) -> Error:
    """Raise it, unless it shows a fault of its copy."""
    if not isinstance(error, PeerLost | AccessDenied):
        # A copy, since frames that hold the original would make a cycle with its traceback.
        raise shallow_copy(error)
    return error


def _fail_over(client: RegionClient, copies: _Copies, failures: list[Failure]) -> None:
    """Every stripe is handled, since a copy that missed a write must not stay listed.

    The number of a step says which copy failed.
    """
    failed: dict[int, dict[Replica, Error]] = {}
    for rank, index, error, _ in failures:
        replica = [*copies[index]][rank]
        if isinstance(error, Timeout):
            raise client.health.note_silence(client.lenders[replica.lender])
        failed.setdefault(index, {})[replica] = _checked(error)
    raised = []
    for index, errors in failed.items():
        try:
            client.fail_over(index, errors, copies[index].keys() - errors.keys())
        except Error as error:
            raised.append(error)
    try:
        if raised:
            raise raised[0]
    finally:
        # Their tracebacks have this frame, and that cycle would keep the caller's buffers alive.
        raised.clear()
