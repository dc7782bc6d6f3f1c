"""softub at ten times the usual size, against itself at the usual size."""

from collections.abc import Iterator

from benchmarks.contenders import pool
from benchmarks.contenders.softub_growth import contender
from benchmarks.model import MEBIBYTES, MICROSECONDS, MILLISECONDS, Row, Work

_GIB = 1 << 30
# A cost that grew in proportion would give 0.1.
_FLAT = 0.67
_SIZES = (
    ("jetties", "10,000 Jetties", 10_000, "1,000", 1_000),
    ("segments", "10,000 segments", 10_000, "1,000", 1_000),
    ("peers", "64 peers", 64, "6", 6),
    ("size", "a 10 GiB segment", 10 * _GIB, "1 GiB", _GIB),
)
_WRITES = (
    "`post_write` of 8 bytes and then `wait`, from Python, taking the Jetties, segments or peers "
    "in turn, or 10,000 pages of the segment. The Homes are devices of one other process, where "
    "the bytes are checked."
)
_MEMORY = (
    "What the initiator's resident memory grows by when each Jetty has written to each peer. "
    "Growth with their product would give a ratio of 0.01."
)
_SET_UP = (
    "The first `softub.open` of a process; or the median of `import_segment` and a first write, "
    "over 64 Homes or of one 10 GiB segment."
)
_ALLOCS = (
    "`alloc` of 4 KiB and `close`, in a pool that has so many other regions and in one that has "
    "none. Both have eight lenders on this host, and their directory in SQLite."
)
_LENDERS = 8


def _rows(path: str) -> Iterator[Row]:
    for key, large_name, large, usual_name, usual in _SIZES:
        ours = contender("softub", path, **{key: large})
        peer = contender(f"softub with {usual_name}", path, **{key: usual})
        yield Row(f"{path}, {large_name}", Work("write"), ours, peer, MICROSECONDS, _FLAT, _WRITES)

    ours = contender("softub", path, jetties=10_000, peers=64)
    peer = contender("softub with 1,000 and 6", path, jetties=1_000, peers=6)
    title = f"{path}, memory of 10,000 Jetties and 64 peers"
    yield Row(title, Work("memory"), ours, peer, MEBIBYTES, 0.09, _MEMORY)

    for title, work, counts in (
        ("open", Work("open"), {}),
        ("import", Work("import"), {"peers": 64}),
        ("import of 10 GiB", Work("import"), {"size": 10 * _GIB}),
    ):
        ours = contender("softub", path, **counts)
        yield Row(f"{path}, {title}", work, ours, None, MILLISECONDS, 10, _SET_UP)


def _pool_rows() -> Iterator[Row]:
    empty = pool.contender("softub with none", 0, _LENDERS)
    for regions in 499, 50_000:
        title = f"pool, alloc and free beside {regions:,} regions"
        ours = pool.contender("softub", regions, _LENDERS)
        yield Row(title, Work("alloc"), ours, empty, MILLISECONDS, 0.5, _ALLOCS)


# The pools come last, since their lenders stay until the end.
ROWS = (*_rows("direct"), *_rows("wire"), *_pool_rows())
