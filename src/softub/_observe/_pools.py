"""A pool's metrics. No label holds a region, and tenants past a limit share one series."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from softub import memory
from softub._base import Error
from softub._coord import in_background, keepers
from softub._core import control

MAX_TENANTS = 1024
# No tenant can have this name.
_OTHERS = "(others)"
_LENDER_STATES = ("lending", "draining", "silent", "lost")
_REGION_STATES = ("making", "ready", "moving", "degraded", "lost")
# Enough to find a lender silent, and less than the 10 s for which Prometheus waits.
_TIMEOUT = 6.0

# A subject, its labels, and its values by name.
Series = tuple[str, Mapping[str, object], Mapping[str, float]]

_log = logging.getLogger("softub.pool")


class PoolWatcher:
    """It watches the pool that `softub pool list` would, once one is named or has a lender here."""

    def __init__(self, name: str | None, store: str | None) -> None:
        self._name = name or os.environ.get("SOFTUB_POOL")
        self._store = store or os.environ.get("SOFTUB_POOL_STORE")
        self._pool: memory.Pool | None = None
        self._reading: Future[list[Series]] | None = None
        self._problem = ""

    def series(self) -> list[Series]:
        lenders_here = keepers.address_of("lender-")[1:]
        if not (self._pool or self._name or self._store or control.listeners(lenders_here)):
            return []
        # On a thread, since a silent directory is waited for much longer than a scrape may be.
        if self._reading is None or self._reading.done():
            self._reading = Future()
            in_background(self._read, self._reading)
        try:
            found, self._problem = self._reading.result(_TIMEOUT), ""
        except (Error, ValueError, TimeoutError) as error:
            if (problem := str(error) or "its directory does not answer") != self._problem:
                _log.warning("the pool has no metrics: %s", problem)
            found = [("pool", {"pool": self._name or "default"}, {"up": 0})]
            self._problem = problem
        return found

    def _read(self, result: Future[list[Series]]) -> None:
        try:
            self._pool = self._pool or memory.Pool(name=self._name, store=self._store)
            result.set_result(list(_series(self._pool.describe(), self._pool._counters())))
        except Exception as error:
            result.set_exception(error)


def _series(found: dict[str, Any], counters: Mapping[str, Mapping[str, int]]) -> Iterator[Series]:
    pool = {"pool": found["name"]}
    yield "pool", pool, {"up": 1}
    lenders = Counter(each["state"] for each in found["lenders"])
    for state in _LENDER_STATES:
        yield "pool", pool | {"state": state}, {"lenders": lenders[state]}
    for state in _REGION_STATES:
        sizes = [each["size"] for each in found["regions"] if each["state"] == state]
        yield "pool", pool | {"state": state}, {"regions": len(sizes), "region_bytes": sum(sizes)}

    # Several that are lost may have one name.
    alike: defaultdict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for each in found["lenders"]:
        alike[each["name"], each["device"], each["state"]].update(
            size_bytes=each["size"], used_bytes=each["used"], problem=bool(each["problem"])
        )
    for (name, device, state), values in alike.items():
        yield "pool_lender", pool | {"lender": name, "device": device, "state": state}, values
    for name, counted in counters.items():
        yield "pool_lender", pool | {"lender": name}, counted

    tenants = sorted(found["tenants"], key=lambda each: -each["used"])
    for each in tenants[:MAX_TENANTS]:
        quota = {} if each["quota"] is None else {"quota_bytes": each["quota"]}
        yield "pool_tenant", pool | {"tenant": each["name"]}, {"used_bytes": each["used"]} | quota
    if rest := [each["used"] for each in tenants[MAX_TENANTS:]]:
        yield "pool_tenant", pool | {"tenant": _OTHERS}, {"used_bytes": sum(rest)}
