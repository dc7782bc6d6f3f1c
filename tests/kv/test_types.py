"""A hit has the element type and shape that were put."""

import array
from itertools import pairwise

import numpy as np
import pytest

from softub.kv import KVCache

DATA = bytes(range(96))


def typed(dtype, *shape):
    return lambda memory: np.frombuffer(memory, dtype).reshape(shape or -1)


def parts(whole, *cuts):
    return lambda memory: np.split(whole(memory), cuts) if cuts else list(whole(memory))


def plain(*cuts):
    ends = [0, *cuts, len(DATA)]
    return lambda memory: [memoryview(memory)[a:b] for a, b in pairwise(ends)]


def cast(code):
    return lambda memory: memoryview(memory).cast(code)


HALVES = typed("f2", 2, 4, 6)

ALIKE = [
    (HALVES, HALVES),
    (HALVES, parts(HALVES)),
    (HALVES, lambda memory: [HALVES(memory)]),
    (parts(HALVES, 1), parts(HALVES, 1)),
    (HALVES, plain()),
    (parts(typed("f4"), 5), plain(7, 50)),
    (typed("u1"), parts(typed("u1"), 1, 30)),
    (typed("f4"), cast("f")),
]
UNLIKE = [
    (HALVES, typed("i2", 2, 4, 6)),
    (HALVES, typed(">f2", 2, 4, 6)),
    (HALVES, typed("f2", 2, 6, 4)),
    (HALVES, typed("f2")),
    (HALVES, typed("u1")),
    (parts(HALVES), parts(typed("f2", 2, 6, 4))),
    (parts(typed("f4"), 5), parts(typed("f4"), 19)),
    (typed("u1", 4, 24), typed("u1", 24, 4)),
    (typed("f4"), cast("i")),
]


@pytest.fixture
def cache(pool):
    pool.lend("4MiB")
    with KVCache(pool, "test", size="16KiB", block_bytes=len(DATA)) as cache:
        yield cache


def hits(cache, key, view):
    memory = bytearray(len(DATA))
    (hit,) = cache.get([key], [view(memory)])
    assert not hit or memory == DATA
    return hit


@pytest.mark.parametrize(("pairs", "match"), [(ALIKE, True), (UNLIKE, False)])
def test_what_matches_what(cache, pairs, match):
    for number, (first, second) in enumerate([*pairs, *(pair[::-1] for pair in pairs)]):
        assert cache.put([str(number)], [first(DATA)]) == [True]
        assert hits(cache, str(number), second) is match, number
        assert hits(cache, str(number), first), number
    counts = cache.counters()
    assert (counts["mismatched"], counts["overwritten"]) == (0 if match else 2 * len(pairs), 0)


def test_a_mismatch_is_explained_once_and_spares_the_rest_of_its_call(cache, caplog):
    cache.put(["a", "b"], [HALVES(DATA), array.array("h", DATA)])
    for _ in range(2):
        assert cache.get(["a", "b"], np.empty((2, 48), np.int16)) == [False, True]
    assert caplog.text.count("another element type or shape") == 1


def test_tensors_match_arrays_of_their_type(cache):
    torch = pytest.importorskip("torch")

    def tensor(dtype):
        return lambda memory: torch.frombuffer(memory, dtype=dtype).view(2, 4, 6)

    cache.put(["a"], [HALVES(DATA)])
    assert hits(cache, "a", tensor(torch.float16))
    assert not hits(cache, "a", tensor(torch.bfloat16))
