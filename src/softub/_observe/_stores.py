"""What a pool's stores say of themselves."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from softub import memory, store
from softub._observe._reading import Series, started

MAX_STORES = 64
_AT_ONCE = 16
_SIZES = ("size", "capacity", "used", "pinned")
_COUNTS = ("objects", "hits", "stored", "evicted")


def described_stores(pool: "memory.Pool", names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Those that still exist. Several are asked at once, since each waits for a silent lender."""

    def describe(name: str) -> dict[str, Any] | None:
        with suppress(store.StoreNotFound), store.Store(name, pool) as opened:
            return opened.describe()
        return None

    for start in range(0, len(names), _AT_ONCE):
        asked = [started(describe, name) for name in names[start : start + _AT_ONCE]]
        yield from filter(None, map(Future.result, asked))


def store_series(pool: "memory.Pool") -> Iterator[Series]:
    names = sorted(store.Store.names(pool))
    yield "pool", {"pool": pool.name}, {"stores": len(names)}
    for found in described_stores(pool, names[:MAX_STORES]):
        labels = {"pool": pool.name, "store": found["name"]}
        states = Counter(shard["state"] for shard in found["shards"])
        for state in "ready", "silent":
            yield "store", labels | {"state": state}, {"shards": states[state]}
        totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for shard in found["shards"]:
            if shard["state"] == "ready":
                totals[shard["lender"]].update({f"{name}_bytes": shard[name] for name in _SIZES})
                totals[shard["lender"]].update({name: shard[name] for name in _COUNTS})
        for lender, values in totals.items():
            yield "store", labels | {"lender": lender}, values
