"""Many reads or writes in one call."""

import gc
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.homes import pattern
from support.pools import MIB, kill, lenders, listing
from support.processes import MAX_WAIT, stop, wait_until

import softub
from softub.memory import LeaseExpired


def scattered(size, count, seed):
    """Ranges that overlap, with one across each boundary between MiB."""
    draw = random.Random(seed)
    starts = [*range(MIB - 3, size - 3, MIB), *(draw.randrange(size - 999) for _ in range(count))]
    return [(start, draw.randbytes(draw.randrange(999))) for start in starts]


def read_back(region, pieces):
    outs = [(offset, bytearray(len(data))) for offset, data in pieces]
    region.read_many(iter(outs))
    return outs


def test_a_batch_does_what_its_pieces_would_in_turn_on_every_copy(pool, make_pool):
    for name in "abc":
        pool.lend("2MiB", name)
    pool.alloc("3MiB", "cache", copies=2)
    model = bytearray(3 * MIB)
    regions = [make_pool(path=path, timeout=1).open("cache") for path in ("wire", "direct")]
    for seed, region in enumerate(regions):
        pieces = scattered(3 * MIB, 1500, seed)
        region.write_many(iter(pieces))
        for offset, data in pieces:
            model[offset : offset + len(data)] = data
        assert region.read(3 * MIB) == model
        assert read_back(region, pieces) == [(at, model[at : at + len(d)]) for at, d in pieces]

    region.write_many([])
    with pytest.raises(softub.AccessDenied, match="outside"):
        region.write_many([(0, pattern(MIB, 1)), (3 * MIB, b"x")])
    with pytest.raises(TypeError, match="read-only"):
        region.read_many([(0, b"x")])

    kill(pool, "a")
    assert read_back(region, [(0, model)]) == [(0, model)]
    assert listing(pool, "cache")["state"] == "degraded"
    pool.delete("cache")
    for late in (region.write_many, region.read_many):
        with pytest.raises(LeaseExpired):
            late([(0, bytearray(1))])


@pytest.mark.slow
def test_a_batch_drops_a_silent_copy_and_raises_when_none_is_left(make_pool):
    pool = make_pool(path="wire", timeout=0.5)
    for name in "ab":
        pool.lend("2MiB", name)
    region = pool.alloc("2MiB", copies=2)
    pids = {name: each["pid"] for name, each in lenders(pool).items()}
    pieces = [(offset, os.urandom(64)) for offset in range(0, 2 * MIB, 256)]
    stop(pids["a"])
    region.write_many(pieces)
    assert listing(pool, region.id)["lenders"] == {"b": 2 * MIB}
    assert read_back(region, pieces) == pieces
    os.kill(pids["a"], signal.SIGKILL)
    kill(pool, "b")
    with pytest.raises(softub.PeerLost, match="lender 'b' is lost"):
        read_back(region, pieces)


def test_the_pieces_of_a_batch_are_all_posted_before_any_is_answered(make_pool):
    pool = make_pool(path="wire", timeout=2 * MAX_WAIT)
    pool.lend("1MiB", "a")
    region, lender = pool.alloc("1MiB"), lenders(pool)["a"]["pid"]
    pieces = [(offset, os.urandom(8)) for offset in range(0, MIB, 1024)]
    outs = [(offset, bytearray(8)) for offset, _ in pieces]

    def run_with_the_lender_stopped(call, batch):
        before = pool.device.counters()["requests"]
        with ThreadPoolExecutor(1) as thread:
            stop(lender)
            try:
                running = thread.submit(call, batch)
                wait_until(lambda: pool.device.counters()["requests"] >= before + len(batch))
            finally:
                os.kill(lender, signal.SIGCONT)
            running.result()

    run_with_the_lender_stopped(region.write_many, pieces)
    run_with_the_lender_stopped(region.read_many, outs)
    assert outs == pieces


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("call", ["write", "read_into"])
def test_a_call_that_meets_a_dead_lender_keeps_no_reference_to_its_buffer(pool, copies, call):
    for name in "ab"[:copies]:
        pool.lend("1MiB", name)
    region = pool.alloc("1MiB", copies=copies)
    gc.disable()
    try:
        for name in "ab"[:copies]:
            kill(pool, name)
            buffer = bytearray(4096)
            with suppress(softub.PeerLost):
                getattr(region, call)(buffer)
            buffer.clear()  # which raises BufferError while anything has a view of it
            assert sys.getrefcount(buffer) == 2
    finally:
        gc.enable()
    with pytest.raises(softub.PeerLost):
        region.read(1)
