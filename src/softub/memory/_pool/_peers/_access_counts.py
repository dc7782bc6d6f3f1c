"""Access counts. Lenders keep them, since a borrower on the direct path is not seen by its Home."""

import operator
from collections import Counter
from collections.abc import Sequence

from softub.memory._pool._peers._calls import RpcEndpoint
from softub.memory._pool._peers._health import HealthCheck
from softub.memory._pool._records._state import PAGE, LenderRecord, RegionRecord, State

# As many as are sure to fit in a message.
MAX_PAGES = 1000


def report(
    health: HealthCheck,
    lender: LenderRecord,
    counts: Sequence[tuple[str, int, int]],
    max_silence: float | None = None,
) -> None:
    """Add to the counts of pages, each given as a replica, a page of its region, and a number."""
    for start in range(0, len(counts), MAX_PAGES):
        health.notify(lender, "touched", max_silence, counts=counts[start : start + MAX_PAGES])


def hottest(
    rpc: RpcEndpoint, state: State, region: RegionRecord, count: int
) -> list[tuple[int, int]]:
    if not 1 <= operator.index(count) <= MAX_PAGES:
        raise ValueError(f"count must be from 1 to {MAX_PAGES:,}, got {count}")
    touches: Counter[int] = Counter()
    for lender in state.live_lenders(region):
        answer = rpc.call(state.lenders[lender].peer, "hottest", region=region.id, count=count)
        touches.update({page * PAGE: number for page, number in answer["pages"]})
    return sorted(touches.items(), key=lambda each: (-each[1], each[0]))[:count]
