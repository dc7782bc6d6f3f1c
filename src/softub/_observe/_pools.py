"""A pool's metrics. No label holds a region, and tenants past a limit share one series."""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from softub import memory
from softub._coord import keepers
from softub._core import control
from softub._observe._reading import Reading, Series
from softub._observe._stores import store_series

MAX_TENANTS = 1024
# No tenant can have this name.
_OTHERS = "(others)"
_LENDER_STATES = ("lending", "draining", "silent", "lost")
_REGION_STATES = ("making", "ready", "moving", "degraded", "lost")
# Enough to find a lender silent, and less than the 10 s for which Prometheus waits.
_TIMEOUT = 6.0


class PoolWatcher:
    """It watches the pool that `softub pool list` would, once one is named or has a lender here."""

    def __init__(self, name: str | None, store: str | None) -> None:
        self._name = name or os.environ.get("SOFTUB_POOL")
        self._store = store or os.environ.get("SOFTUB_POOL_STORE")
        self._pool: memory.Pool | None = None
        self._opening = threading.Lock()
        self._own = Reading(self._read, "the pool has no metrics")
        self._stores = Reading(lambda: store_series(self._opened()), "the stores have no metrics")

    def series(self) -> list[Series]:
        lenders_here = keepers.address_of("lender-")[1:]
        if not (self._pool or self._name or self._store or control.listeners(lenders_here)):
            return []
        deadline = time.monotonic() + _TIMEOUT
        self._own.start()
        self._stores.start()
        if found := self._own.result(deadline):
            return found + self._stores.result(deadline)
        return [("pool", {"pool": self._name or "default"}, {"up": 0})]

    def _opened(self) -> "memory.Pool":
        with self._opening:
            self._pool = self._pool or memory.Pool(name=self._name, store=self._store)
            return self._pool

    def _read(self) -> Iterator[Series]:
        pool = self._opened()
        return _series(pool.describe(), pool._counters())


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
