"""Two copies that agree, whoever races, raises, stops or dies."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from support.pools import MIB, Borrower, kill, listing, paused
from support.processes import wait_until

import softub
from softub._core import execute
from softub.memory import Counter, Lock
from softub.memory._pool._borrower import _batch

pytestmark = pytest.mark.slow

BLOCK, BLOCKS = 16 << 10, 120
OLD, NEW = b"old" * 1000, b"new" * 1000


@pytest.fixture
def pool(make_pool):
    """Its lender "a" has the first copy, and "b" the second."""
    pool = make_pool()
    pool.lend("9MiB", "a")
    pool.lend("8MiB", "b")
    return pool


def copies_of(region):
    stripes = (stripe.copies.values() for stripe in region._client.stripes)
    return [b"".join(c.read(c.size) for c in each) for each in zip(*stripes, strict=True)]


def race(region, gate, racers, value, how):
    """Write each block just when the other racers do."""
    data, turn = bytes([value]) * BLOCK, Counter(gate)
    with (
        region.map(max_resident=256 << 10, coherent=False)
        if how in ("flush", "evict")
        else nullcontext() as window
    ):
        for block in range(BLOCKS):
            at = block * BLOCK
            turn.add()
            turn.wait_for(racers * (block + 1))
            if how == "write":
                region.write(data, at)
            elif how == "many":
                region.write_many([(at + n, data[:1024]) for n in range(0, BLOCK, 1024)][::-1])
            elif how == "atomic":
                region.atomic("swap", at, value)
            else:
                window.buffer[at : at + BLOCK] = data
                if how == "flush":
                    window.flush()


class Racer(Borrower):
    def race(self, *arguments):
        race(self.pool.open("shared"), self.pool.open("gate"), *arguments)


WAYS = ["write", "many", "flush", "evict", "atomic"]


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_racing_processes_leave_one_winner_on_both_copies(pool, spawn, path):
    region = pool.alloc(BLOCKS * BLOCK, "shared", copies=2)
    pool.alloc(8, "gate")
    racers = [spawn().make(Racer, {"path": path}) for _ in WAYS]
    for value, (racer, how) in enumerate(zip(racers, WAYS, strict=True), 1):
        racer.start("race", len(WAYS), value, how)
    for racer in racers:
        racer.process.result()
    before = region.read(region.size)
    assert all(before[8::BLOCK])
    kill(pool, "a")
    assert region.read(region.size) == before


@pytest.mark.parametrize("name", ["shared", None])
def test_racing_threads_leave_one_winner_on_both_copies(pool, make_pool, name):
    wired = make_pool(path="wire")
    region, gate = wired.alloc(BLOCKS * BLOCK, name, copies=2), pool.alloc(8)
    ways = [*WAYS, "write"]
    with ThreadPoolExecutor(len(ways)) as threads:
        list(threads.map(lambda n: race(region, gate, len(ways), n + 1, ways[n]), range(len(ways))))
    first, second = copies_of(region)
    assert first == second
    assert all(first[8::BLOCK])


def write_halfway(region, rank, then):
    """Write NEW, but call `then` once only one copy has it."""
    whole = _batch.write

    def halfway(client, plan, indexes):
        _batch.write = whole
        execute([(plan, {i: [*client.stripes[i].copies.values()][rank] for i in indexes})])
        then()
        whole(client, plan, indexes)

    _batch.write = halfway
    region.write(NEW, 8)


class HalfWriter(Borrower):
    def write_halfway(self, rank, number):
        write_halfway(self.region, rank, lambda: os.kill(os.getpid(), number))

    def evict_to(self, rank):
        """As if it had got this far with an eviction."""
        [*self.region._client.stripes[0].copies.values()][rank].write(NEW, 8)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("rank", [0, 1])
def test_what_is_read_after_a_writer_died_halfway_stays(pool, spawn, rank):
    pool.alloc(MIB, "shared", copies=2).write(OLD, 8)
    reader, writer = pool.open("shared", "r"), spawn().make(HalfWriter)
    writer.open("shared")
    with pytest.raises(AssertionError, match="died: -9"):
        writer.write_halfway(rank, signal.SIGKILL)
    seen = reader.read(len(NEW), 8)
    assert seen == (NEW, OLD)[rank]
    kill(pool, "a")
    assert reader.read(len(NEW), 8) == seen


@pytest.mark.parametrize("name", ["shared", None])
@pytest.mark.parametrize("rank", [0, 1])
def test_what_is_read_after_a_write_raised_halfway_stays(pool, name, rank):
    region = pool.alloc(MIB, name, copies=2)
    # More often than a handle has slots.
    for _ in range(5):
        region.write(OLD, 8)
        with pytest.raises(KeyboardInterrupt):
            write_halfway(region, rank, interrupt)
    seen = region.read(len(NEW), 8)
    assert seen == (NEW, OLD)[rank]
    kill(pool, "a")
    assert region.read(len(NEW), 8) == seen


@pytest.mark.parametrize("name", ["shared", None])
def test_copies_that_a_write_left_different_do_not_move_so(pool, name):
    region = pool.alloc(MIB, name, copies=2)
    with pytest.raises(KeyboardInterrupt):
        write_halfway(region, 0, interrupt)
    for old, new in ("ac", "bd"):
        pool.lend("1MiB", new)
        pool.drain(old)
    first, second = copies_of(region)
    assert first == second


def test_a_stopped_writer_holds_up_only_its_own_bytes(pool, spawn):
    region = pool.alloc(MIB, "shared", copies=2)
    writer = spawn().make(HalfWriter)
    writer.open("shared")
    writer.start("write_halfway", 0, signal.SIGSTOP)
    wait_until(lambda: NEW in copies_of(region)[0])
    region.write(OLD, 8 + len(NEW))
    assert region.read(len(OLD), 8 + len(NEW)) == OLD
    with ThreadPoolExecutor(2) as threads:
        read, write = threads.submit(region.read, 3, 8), threads.submit(region.write, b"!", 11)
        time.sleep(0.5)
        assert not any(call.done() for call in (read, write))
        writer.process.resume()
    assert read.result() == b"new"
    assert [copy[8:14] for copy in copies_of(region)] == [b"new!ew"] * 2


def test_a_writer_that_is_stopped_past_its_lease_is_fenced_and_its_write_settled(pool, spawn):
    region = pool.alloc(MIB, "shared", copies=2)
    writer = spawn().make(HalfWriter, lease=0.5)
    writer.open("shared")
    writer.start("write_halfway", 1, signal.SIGSTOP)
    wait_until(lambda: NEW in copies_of(region)[1])
    region.write(b"mine", 8)
    writer.process.resume()
    with pytest.raises(softub.memory.LeaseExpired):
        writer.process.result()
    assert copies_of(region) == [(bytes(8) + b"mine").ljust(MIB, b"\0")] * 2


def test_the_lenders_settle_the_evictions_of_a_window_whose_process_died(pool, spawn):
    region = pool.alloc(MIB, "shared", copies=2)
    writer = spawn().make(HalfWriter)
    writer.open("shared")
    writer.on_pool("lend", "1MiB", "c")
    writer.map(max_resident=MIB, coherent=False)
    pool.drain("b")
    writer.evict_to(0)
    writer.process.kill()
    wait_until(lambda: NEW in copies_of(region)[1])


@pytest.mark.parametrize("how", ["write", "flush", "atomic"])
def test_a_handle_that_was_not_told_of_a_drop_reads_no_old_bytes(pool, make_pool, how):
    writer = make_pool(path="wire", timeout=0.5).alloc(MIB, "shared", copies=2)
    # A stopped lender goes on serving the direct path.
    reader, mapper = (make_pool(path="direct").open("shared", "r") for _ in range(2))
    reader._refresh = mapper._refresh = lambda: None
    theirs, mine = mapper.map(coherent=False), writer.map(coherent=False)
    mine.buffer[:3] = b"new"
    assert theirs.buffer[:3] == reader.read(3) == bytes(3)
    with paused(pool, "a"):
        if how == "write":
            writer.write(b"new")
        elif how == "flush":
            mine.flush()
        else:
            writer.atomic("swap", 0, int.from_bytes(b"new", "little"))
        assert reader.read(3) == b"new"
        theirs.invalidate()
        assert theirs.buffer[:3] == b"new"


@pytest.mark.parametrize("name", ["shared", None])
@pytest.mark.parametrize("silent", "ab")
def test_a_read_does_without_a_silent_copy_and_drops_nothing(pool, make_pool, name, silent):
    region = make_pool(path="wire").alloc(MIB, name, copies=2)
    region.write(NEW)
    with paused(pool, silent):
        assert region.read(len(NEW)) == region.read(len(NEW)) == NEW
    assert listing(pool, region.id)["lenders"] == {"a": MIB, "b": MIB}


def test_a_read_does_not_trust_a_dropped_copy_while_the_other_is_silent(pool, make_pool):
    writer = make_pool(path="wire", timeout=0.5).alloc(MIB, "shared", copies=2)
    reader = make_pool(path="direct").open("shared")
    reader._refresh = lambda: None
    _, survivor = reader._client.stripes[0].copies
    with paused(pool, "a"):
        writer.write(b"new")
        with paused(pool, "b"):
            reader._client.health.note_silence(reader._client.lenders[survivor.lender])
            assert reader.read(3) == b"new"


@pytest.mark.parametrize("silent", "ab")
def test_a_region_opens_and_is_read_while_one_lender_is_silent(pool, silent):
    with pool.alloc(MIB, "shared", copies=2) as region:
        region.write(OLD)
    with ThreadPoolExecutor(1) as thread, paused(pool, silent):
        pool.open("shared").close()
        region = pool.open("shared")
        assert region.read(len(OLD)) == OLD
        write = thread.submit(region.write, NEW)
        time.sleep(0.2)
        assert not write.done()
    write.result()
    assert [copy[: len(NEW)] for copy in copies_of(region)] == [NEW] * 2
    pool.lend("1MiB", "c")
    pool.drain(silent)


@pytest.mark.parametrize(("name", "copies"), [(None, 1), (None, 2), ("shared", 2)])
def test_a_lock_keeps_its_timeout_while_a_lender_is_silent(pool, make_pool, name, copies):
    region = make_pool(path="wire").alloc(MIB, name, copies=copies)
    lock = Lock(region, lease=1)
    with paused(pool, "a"), pytest.raises(softub.Timeout, match="is silent"):
        lock.acquire(0.1)
    with lock:
        assert listing(pool, region.id)["state"] == "ready"


def test_writes_that_gave_up_on_a_silent_lender_do_not_keep_it_from_being_dropped(pool, make_pool):
    region = make_pool(path="wire", timeout=2).alloc(MIB, "shared", copies=2)
    with paused(pool, "a"), ThreadPoolExecutor(4) as threads:

        def give_up(offset):
            with region._impatient(0.1), pytest.raises(softub.Timeout):
                region.write(OLD, offset)

        list(threads.map(give_up, range(0, 4 * BLOCK, BLOCK)))
        region.write(NEW)
        assert listing(pool, "shared")["lenders"] == {"b": MIB}
    assert region.read(len(NEW)) == NEW
