"""What each node sees, and when."""

import random
import threading

import numpy as np
import pytest
from support.homes import pattern
from support.windows import MIB, PAGE, Mapper, as_array, mapped

import softub
from softub.memory import SharedWindow


def test_a_shared_window_is_the_homes_memory(home, connect):
    window = connect(home.grant(), "shared").map()
    window.buffer[5:7] = b"hi"
    home.poke(b"ho", PAGE)
    assert (window.kind, home.peek(2, 5), window.buffer[PAGE : PAGE + 2]) == (
        "shared",
        b"hi",
        b"ho",
    )
    assert set(window.counters().values()) == {0}


def test_a_cache_that_is_not_coherent_changes_only_at_flush_and_invalidate(
    home, connect, cache_kind
):
    window = mapped(connect(home.grant()), kind=cache_kind, coherent=False)
    assert not window.coherent
    expected = bytearray(pattern(MIB))
    assert window.buffer == expected
    window.buffer[5:7] = b"hi"
    home.poke(b"ho", 7)
    home.poke(b"far", 9 * PAGE)
    assert (home.peek(2, 5), window.buffer[7:9]) == (expected[5:7], expected[7:9])

    window.invalidate()
    assert (window.buffer[5:9], window.buffer[9 * PAGE :][:3]) == (b"hiho", b"far")
    assert home.peek(2, 5) == expected[5:7]
    window.flush()
    assert home.peek() == window.buffer
    assert window.counters()["bytes_written"] == 2


def test_two_nodes_keep_their_changes_to_alternate_bytes(home, spawn, connect, kind):
    other = spawn().make(Mapper, home.grant(), path="wire", timeout=30)
    window = mapped(connect(home.grant(), kind), kind=kind)
    expected = np.array(pattern(MIB))
    theirs = expected[:PAGE].copy()
    theirs[1::2] ^= 0xFF
    other.store(theirs.tobytes())
    as_array(window)[:PAGE:2] ^= 0xFF
    window.flush()
    other.flush()
    window.invalidate()
    expected[:PAGE] ^= 0xFF
    assert home.peek() == window.buffer == expected.tobytes()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("kind", "coherent"), [("paged", True), ("paged", False), ("explicit", False)]
)
def test_random_programs_match_a_model(new_home, connect, kind, coherent, seed):
    """Each byte belongs to the window or to the Home's own buffer."""
    rng, size, start = random.Random(seed), MIB + 12_345, 1001
    home = new_home(size + 2 * start)
    window = mapped(connect(home.grant(offset=start, nbytes=size)), kind=kind, coherent=coherent)
    whole = np.frombuffer(home.buffer, np.uint8)
    theirs, mine = whole[start:-start], as_array(window)
    stored, published = theirs.copy(), theirs.copy()
    is_mine = (np.random.default_rng(seed).random(size) < 0.7)[
        np.arange(size) // (1, 5, 3000)[seed]
    ]
    for _ in range(150):
        a = rng.choice([0, rng.randrange(size), size - rng.randrange(9000)])
        b = min(size, a + rng.choice([1, 9, 1500, 10_000, 300_000]))
        step, own = rng.randrange(4), is_mine[a:b]
        if step == 0:
            stored[a:b][own] += 1
            mine[a:b][own] += 1
        elif step == 1:
            published[a:b][~own] += 1
            theirs[a:b][~own] += 1
        elif step == 2:
            window.flush(a, b - a)
            published[a:b][own] = stored[a:b][own]
            assert np.array_equal(theirs[a:b], published[a:b])
            # A coherent window may send its other stores at any time.
            assert np.array_equal(theirs[~is_mine], published[~is_mine])
            assert coherent or np.array_equal(theirs, published)
        else:
            window.invalidate(a, b - a)
            assert np.array_equal(mine[a:b], np.where(own, stored[a:b], published[a:b]))
    window.close()
    assert np.array_equal(theirs, np.where(is_mine, stored, published))
    outside = pattern(len(whole))
    assert (whole[:start].data, whole[-start:].data) == (outside[:start], outside[-start:])


def test_no_store_is_lost_to_a_flush_or_invalidate_in_another_thread(home, connect, cache_kind):
    window = mapped(connect(home.grant()), kind=cache_kind)
    words, rounds, stop = as_array(window, np.uint64), 0, threading.Event()

    def add():
        nonlocal rounds
        while not stop.is_set():
            np.add(words, 1, out=words)
            rounds += 1

    thread = threading.Thread(target=add)
    thread.start()
    try:
        for _ in range(10):
            window.flush()
            window.invalidate()
    finally:
        stop.set()
        thread.join()
    window.flush()
    assert rounds > 0
    assert home.peek() == (np.frombuffer(pattern(MIB), np.uint64) + rounds).tobytes()


def test_ownership_takes_the_cache_actions_of_the_specification(home, connect, cache_kind):
    window = connect(home.grant()).map(coherent=False, kind=cache_kind)
    buffer = window.buffer
    window.prefetch()
    home.poke(b"new")
    with window.own("write"):
        assert buffer[:3] == b"new"
        buffer[:3] = b"one"
        with window.own("read", 0, PAGE):
            assert home.peek(3) == b"one"
            home.poke(b"kept", 8)
            assert buffer[8:12] == pattern(MIB)[8:12]
        buffer[:3] = b"two"
        with window.own("none", 0, PAGE):
            assert home.peek(3) == b"two"
        assert buffer[8:12] == b"kept"
        buffer[-3:] = b"end"
        assert home.peek(3, MIB - 3) != b"end"
    assert home.peek(3, MIB - 3) == b"end"
    assert window.counters()["resident"] == 0


def test_blocks_may_end_in_any_order_or_with_an_error(home, connect, kind):
    window = connect(home.grant(), kind).map(kind=kind)
    first, second = window.own("write", 0, 100), window.own("write", 50, 100)
    first.__enter__(), second.__enter__()
    window.buffer[:150] = b"x" * 150
    first.__exit__(None, None, None)
    assert home.peek(50) == b"x" * 50
    window.buffer[60] = 0
    assert not second.__exit__(KeyError, KeyError(), None)
    assert home.peek(150) == b"x" * 60 + b"\0" + b"x" * 89


@pytest.mark.parametrize("other", ["read", "write"])
def test_a_writers_block_publishes_even_if_another_goes_on(home, connect, cache_kind, other):
    window = connect(home.grant()).map(kind=cache_kind)
    mine, other_threads = window.own("write", 0, 4), window.own(other)
    mine.__enter__(), other_threads.__enter__()
    window.buffer[:4] = b"mine"
    mine.__exit__(None, None, None)
    assert home.peek(4) == b"mine"


def test_a_strict_window_reports_access_without_the_right(home, connect):
    window = connect(home.grant(), "shared").map(strict=True)
    buffer = window.buffer
    assert (window.kind, "strict" in window.reason) == ("paged", True)
    with window.own("write", 0, 8 * PAGE):
        buffer[: 8 * PAGE] = bytes(8 * PAGE)
        assert home.peek(8) != bytes(8)
    window.prefetch()
    assert buffer[8 * PAGE] == pattern(MIB)[8 * PAGE]
    with pytest.raises(softub.AccessDenied, match=r"load .* 32,768 and 36,864.* right to read"):
        window.flush()
    with pytest.raises(softub.AccessDenied, match=r"store .* right to write"), window.own("read"):
        buffer[0] = 1
    window.flush()
    assert home.peek(2) == b"\1\0"


def test_an_explicit_window_fetches_what_is_touched_too_early(home, connect):
    window = connect(home.grant()).map(kind="explicit")
    assert window.buffer[:8] == pattern(MIB)[:8]
    window.buffer[PAGE + 3], window.buffer[2 * PAGE] = 1, 0
    window.flush()
    expected = bytearray(pattern(MIB))
    expected[PAGE + 3], expected[2 * PAGE] = 1, 0
    assert home.peek() == expected

    strict = connect(home.grant()).map(kind="explicit", strict=True)
    assert strict.buffer[0] == expected[0]
    with pytest.raises(softub.AccessDenied, match="without the right to read"):
        strict.flush()


def test_caches_that_take_turns_leave_what_the_last_one_stored(home, connect):
    first, second = (connect(home.grant()).map(kind="explicit") for _ in range(2))
    # The first turn makes twins ahead of its stores, which the later ones must not rely on.
    half = MIB // 2
    turns = [(first, 0, 1.0), (second, half, 0.1), (first, half, 2.0), (second, half, 0.1)]
    for window, start, value in turns:
        as_array(window, np.float32)[start // 4 :][: half // 4] = value
        window.flush(start, half)
        assert home.peek(half, start) == np.full(half // 4, value, np.float32).tobytes()


def test_closing_under_a_hold_undoes_just_its_stores(home, connect, cache_kind):
    home.poke(bytes(SharedWindow.RESERVED), MIB - SharedWindow.RESERVED)
    shared = connect(home.grant()).share(kind=cache_kind)
    held = shared.own("write", 2, 2).wait()
    shared.window.buffer[:6] = b"abcdef"
    shared.window.close()
    assert home.peek(6) == b"ab" + pattern(MIB)[2:4] + b"ef"
    with pytest.raises(softub.Closed, match="dropped its unflushed stores"):
        held.release()
    with connect(home.grant()).share() as other, other.own("read") as held:
        assert held.abandoned == [(2, 2)]
