"""The store and what is built on it, against Mooncake's store and Redis."""

import shutil
from collections.abc import Iterator
from itertools import product

from benchmarks.contenders.stores import Setting, contender
from benchmarks.model import GB_PER_SECOND, MIB, MICROSECONDS, Row, Work
from benchmarks.stores import BLOCK

_STORES = (
    "One batch call at a time from Python, with keys of 64 characters and heap buffers, to a "
    "lender in another process. A miss is a lookup of new keys. The store also holds that many "
    "objects of 64 B, and what a sample puts is removed after it. Two hosts are network namespaces "
    "joined by a veth pair at an MTU of 1500, and only softub encrypts. Mooncake has its master on "
    "the lender's host, and registered buffers. Redis has no persistence, hiredis, one `MSET` or "
    "`MGET` for a batch, and on one host a Unix socket. All have their bytes checked."
)
_BUSY = "The same, while another Python thread of the client spins."
_KV = "The same through `KVCache`, whose other objects are of 16 KiB too."
_LOOKALIKE = "The same, with Mooncake's own program run under `softub run --mooncake`."

_SMALL = [
    (f"{op} of {count} x 16 KiB", Work(op, count * BLOCK, count))
    for op in ("put", "hit", "miss")
    for count in (1, 64)
]
_LARGE = [(f"{op} of 8 x 2 MiB", Work(op, 16 * MIB, 8)) for op in ("put", "hit")]
_PUT, _HIT = _SMALL[1], _SMALL[3]
_HAS_REDIS = shutil.which("redis-server") is not None


def _rows(
    setting: Setting, what: str, work: Work, library: str = "softub", how: str = _STORES
) -> Iterator[Row]:
    place = "two hosts" if setting.two_hosts else "one host"
    name = f"store: {place}, {setting.objects:,} objects, {what}"
    large = work.size // work.objects > BLOCK
    targets: dict[str, float | None] = {"mooncake": 4, "redis": None if large else 2}
    if setting.busy:
        targets = {"mooncake": 1, "redis": None}
    elif setting.two_hosts:
        targets = {"mooncake": 1.5, "redis": 1}
    ours, unit = contender("softub", library, setting), GB_PER_SECOND if large else MICROSECONDS
    for title, peer in ("Mooncake Store", "mooncake"), ("Redis", "redis"):
        if peer == "mooncake" or (_HAS_REDIS and library == "softub"):
            yield Row(name, work, ours, contender(title, peer, setting), unit, targets[peer], how)


def _all() -> Iterator[Row]:
    for objects in 100, 1_000_000:
        for two_hosts, (what, work) in product((False, True), _SMALL + _LARGE):
            yield from _rows(Setting(two_hosts, objects), what, work)
        if objects == 100:
            far = Setting(True, objects)
            busy = Setting(True, objects, busy=True)
            yield from _rows(busy, f"{_PUT[0]}, busy interpreter", _PUT[1], how=_BUSY)
            yield from _rows(far, f"KVCache, {_PUT[0]}", _PUT[1], "kv", _KV)
            yield from _rows(far, f"mooncake.store, {_HIT[0]}", _HIT[1], "lookalike", _LOOKALIKE)


ROWS = tuple(_all())
