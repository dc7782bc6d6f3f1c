"""Locks, counters, barriers and shared windows in a region."""

import pytest
from support.pools import MIB, Borrower, kill, lenders, listing
from support.processes import wait_until

import softub
from softub.memory import Barrier, Counter, LeaseExpired, Lock

pytestmark = pytest.mark.slow

# The lock lies across the boundary between two stripes.
LOCK, BARRIER, COUNTER, GUARDED = MIB - 2048, 8192, 0, 8


class Party(Borrower):
    def meet(self, parties):
        self.lock = Lock(self.region, LOCK)
        self.barrier = Barrier(self.region, BARRIER, parties=parties)

    def work(self, until):
        """Add to a plain word under the lock, until the counter says that it is enough."""
        rounds, stop = 0, Counter(self.region, COUNTER)
        self.barrier.wait()
        while stop.value < until:
            with self.lock:
                value = int.from_bytes(self.read(8, GUARDED), "little")
                self.write((value + 1).to_bytes(8, "little"), GUARDED)
            rounds += 1
        self.barrier.wait()
        return rounds

    def own(self, data):
        self.shared = self.share(lease=0.5)
        self.held = self.shared.own("write", 0, len(data)).wait()
        self.held.buffer[:] = data
        self.lock = Lock(self.region, LOCK, lease=0.5)
        self.lock.acquire()

    def acquire(self, lease=None, offset=LOCK):
        self.lock = Lock(self.region, offset, lease=lease)
        self.held = self.lock.acquire()

    def release(self):
        self.held.release()


@pytest.mark.parametrize("copies", [1, 2])
def test_a_lock_and_a_barrier_hold_while_their_region_moves(pool, spawn, copies):
    for name in "ab":
        pool.lend(copies * MIB, name)
    region = pool.alloc("2MiB", "words", copies=copies)
    parties = [spawn().make(Party, {"path": path}) for path in ("direct", "wire")]
    for party in parties:
        party.open("words")
        party.meet(2)
        party.start("work", 1)
    pool.lend("2MiB", "c")
    done = Counter(region, GUARDED)
    done.wait_for(10)
    pool.drain("a")
    done.wait_for(done.value + 10)
    assert Counter(region, COUNTER).add() == 0
    rounds = [party.process.result() for party in parties]
    assert done.value == sum(rounds)
    assert all(rounds)


def test_a_dead_holder_is_passed_over_after_a_lender_has_died_too(pool, spawn):
    for name in "abc":
        pool.lend("2MiB", name)
    region = pool.alloc("2MiB", "words", copies=2)
    holder = spawn().make(Party)
    holder.open("words")
    holder.own(b"half done")
    lock, shared = Lock(region, LOCK), region.share()
    kill(pool, "a")
    wait_until(lambda: listing(pool, "words")["lenders"] == {"b": 2 * MIB, "c": 2 * MIB})
    with pytest.raises(softub.Timeout):
        lock.acquire(0)

    holder.process.kill()
    with lock as held, shared.own("read", 0, 9) as seen:
        assert (held.previous_died, seen.abandoned) == (True, [(0, 9)])
    shared.close()
    pool.delete("words")
    with pytest.raises(LeaseExpired):
        lock.acquire()


def test_a_move_does_not_publish_the_stores_of_a_hold_that_was_lost(pool, spawn):
    pool.lend("2MiB", "a")
    region = pool.alloc("2MiB", "words")
    pool.lend("2MiB", "b")
    late = spawn().make(Party, {"path": "wire"})
    late.open("words")
    late.own(b"stale")
    late.process.stop()
    with region.share() as shared, shared.own("write", 0, 5) as held:
        held.buffer[:] = b"fresh"
    late.process.resume()

    with pytest.raises(softub.Timeout):
        pool.drain("a", timeout=0)
    wait_until(lambda: "a" not in (now := lenders(pool)) or now["a"]["problem"])
    with pytest.raises(softub.LockLost):
        late.release()
    wait_until(lambda: "a" not in lenders(pool))
    assert region.read(5) == b"fresh"


def test_a_living_holder_keeps_its_lock_for_many_leases(pool):
    def has_beaten_for_two_leases():
        seen.add(region.read(Lock.SIZE))
        return len(seen) > 16

    pool.lend("1MiB", "a")
    region, seen = pool.alloc("1MiB"), set()
    with Lock(region, lease=0.4):
        wait_until(has_beaten_for_two_leases)
        with pytest.raises(softub.Timeout):
            Lock(region).acquire(0)


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_killed_holder_and_member_are_passed_over_long_before_their_lease(pool, spawn, path):
    for name in "ab":
        pool.lend("1MiB", name)
    region = pool.alloc("2MiB", "words")
    party = spawn().make(Party, {"path": path})
    party.open("words")
    party.meet(2)
    party.acquire()
    lock, barrier = Lock(region, LOCK), Barrier(region, BARRIER, parties=2)
    assert lock.lease == 300
    party.process.kill()
    assert lock.acquire(30).previous_died
    with pytest.raises(softub.MemberLost):
        barrier.wait(30)


@pytest.mark.parametrize("path", ["direct", "wire"])
@pytest.mark.parametrize("copies", [1, 2])
def test_every_lender_refuses_a_holder_that_has_lost_its_lock(pool, spawn, path, copies):
    for name in "ab":
        pool.lend(copies * MIB, name)
    region = pool.alloc("2MiB", "words", copies=copies)
    late = spawn().make(Party, {"path": path})
    late.open("words")
    late.acquire(lease=0.3)
    late.process.stop()
    with Lock(region, LOCK) as held:
        assert held.previous_died
    late.process.resume()
    for offset in (0, 2 * MIB - 8):
        with pytest.raises(softub.LockLost):
            late.write(b"too late", offset)
        with pytest.raises(softub.LockLost):
            late.fetch_add(offset, 1)
        assert region.read(8, offset) == bytes(8)

    # A new lender would not know that it is barred.
    pool.lend("2MiB", "c")
    with pytest.raises(softub.Timeout):
        pool.drain("a", timeout=0)
    wait_until(lambda: "has been lost" in (lenders(pool)["a"]["problem"] or ""))
    with pytest.raises(softub.LockLost):
        late.release()
    late.acquire()
    late.write(b"in time", 2 * MIB - 8)
    late.release()
    wait_until(lambda: "a" not in lenders(pool))
    assert region.read(7, 2 * MIB - 8) == b"in time"
    assert sum(listing(pool, "words")["lenders"].values()) == copies * 2 * MIB


def test_a_holder_is_fenced_although_another_stripe_s_lender_has_died(pool, spawn):
    for name in "ab":
        pool.lend("1MiB", name)
    region = pool.alloc("2MiB", "words")
    holder = spawn().make(Party)
    holder.open("words")
    holder.acquire(offset=0)
    (last,) = region._client.stripes[1].copies
    kill(pool, region._client.directory.read().lenders[last.lender].name)
    holder.process.kill()
    assert Lock(region).acquire(30).previous_died
