"""Real processes, on both paths."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.contenders import BARRIER, LOCK, TOTAL, Contender
from support.work import at_most_calls

import softub
from softub.memory import Barrier, Counter, Lock

LEASE = 0.3


def everyone(proxies, method, *args):
    for proxy in proxies:
        proxy.start(method, *args)
    return [proxy.process.result() for proxy in proxies]


def test_a_lock_guards_an_increment_that_is_not_atomic(spawn, home, path):
    users = [spawn().make(Contender, home.grant(), path) for _ in range(3)]
    seen = sorted(pair for each in everyone(users, "count", 50) for pair in each)
    assert home.word(TOTAL) == 150
    assert [total for total, _ in seen] == list(range(150))
    assert [fence for _, fence in seen] == sorted({fence for _, fence in seen})


@pytest.mark.slow
def test_a_stopped_holder_loses_the_lock_and_finds_out(spawn, home, path, remote):
    holder = spawn().make(Contender, home.grant(), path, LEASE)
    holder.acquire()
    holder.process.stop()
    with Lock(remote, LOCK) as held:
        assert held.previous_died
        holder.process.resume()
        with pytest.raises(softub.LockLost, match="took it for dead"):
            holder.check()
        holder.release()
        with pytest.raises(softub.Timeout):
            Lock(remote, LOCK).acquire(0.05)
    assert holder.acquire() > held.fence


@pytest.mark.slow
def test_a_holder_that_keeps_the_gil_is_not_robbed_and_its_waiter_rests(spawn, home, path, remote):
    holder = spawn().make(Contender, home.grant(), path, 0.5)
    holder.acquire()
    holder.start("keep_the_gil", 1.5)
    # A waiter that did not sleep between its reads would make 20 to 100 times its 8,000 calls.
    with at_most_calls(40_000), pytest.raises(softub.Timeout, match="1 holding"):
        Lock(remote, LOCK).acquire(1.5)
    holder.process.result()
    holder.release()


@pytest.mark.slow
def test_a_barrier_serves_many_rounds(spawn, home, path):
    users = [spawn().make(Contender, home.grant(), path) for _ in range(3)]
    everyone(users, "join", 3, None)
    everyone(users, "meet", 150, 3)


@pytest.mark.slow
def test_a_barrier_goes_on_without_killed_and_stopped_members(spawn, home, path, remote):
    users = [spawn().make(Contender, home.grant(), path) for _ in range(3)]
    for rank, user in enumerate(users):
        user.join(4, rank, 0.5)
    killed, stopped, living = users
    with Barrier(remote, BARRIER, parties=4) as barrier:
        barrier.arrive()
        assert everyone(users, "wait") == [barrier.wait()] * 3 == [0] * 3
        killed.process.kill()
        stopped.process.stop()
        living.start("wait")
        for wait in (barrier.wait, living.process.result):
            with pytest.raises(softub.MemberLost) as lost:
                wait()
            assert lost.value.ranks == (0, 1)
        stopped.process.resume()
        with pytest.raises(softub.LockLost):
            stopped.wait()
        living.start("wait")
        assert barrier.wait() == living.process.result() == 2


def test_readers_share_and_writers_exclude(spawn, home, path, remote):
    other = spawn().make(Contender, home.grant(), path, kind="paged")
    with remote.share(kind="paged") as shared:
        assert other.own("read", 0, 100) == bytes(100)
        with shared.own("read", 50, 100, timeout=0) as held:
            assert (held.buffer, held.buffer.readonly) == (bytes(100), True)
        with pytest.raises(softub.Timeout), shared.own("write", 99, 1, timeout=0.02):
            pass
        with shared.own("write", 100, 3, timeout=0) as held:
            held.buffer[:] = b"abc"
        other.release()
        other.own("write", 0, 100, b"x")
        with pytest.raises(softub.Timeout), shared.own("read", 99, 4, timeout=0.02):
            pass
        other.release()
        with shared.own("read", 99, 4) as held:
            assert held.buffer == b"xabc"
        assert other.own("read", 99, 4) == b"xabc"


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"kind": "explicit"}], ids=str)
def test_transfers_between_overlapping_ranges(spawn, home, path, options):
    users = [spawn().make(Contender, home.grant(), path, **options) for _ in range(3)]
    for seed, user in enumerate(users, 1):
        user.start("transfer", 20, seed)
    for user in users:
        user.process.result()
    accounts = np.frombuffer(home.peek(12_000), np.int64)
    assert (accounts.sum(), accounts.any(), home.word(12_000)) == (0, True, 60)


@pytest.mark.slow
def test_a_stopped_writers_cached_stores_never_land(spawn, home, path, remote):
    writer = spawn().make(Contender, home.grant(), path, LEASE, kind="paged")
    writer.own("write", 10, 20, b"s")
    writer.process.stop()
    with remote.share(kind="paged") as shared, shared.own("write", 0, 20) as held:
        assert held.abandoned == [(10, 20)]
        held.buffer[:] = b"n" * 20
    writer.process.resume()
    with pytest.raises(softub.LockLost):
        writer.release()
    assert writer.own("read", 0, 30) == home.peek(30) == b"n" * 20 + bytes(10)


@pytest.mark.parametrize("kind", ["paged", "explicit"])
def test_threads_may_share_the_objects(remote, kind):
    lock, counter, tally = Lock(remote, LOCK), Counter(remote, 64), [0]

    def work(shared):
        for _ in range(25):
            with lock:
                seen = tally[0]
                counter.add()
                tally[0] = seen + 1
            with shared.own("write", 0, 1) as held:
                held.buffer[0] += 1
            with shared.own("read", 0, 1) as held:
                assert held.buffer[0] != 0

    with remote.share(kind=kind) as shared, ThreadPoolExecutor(3) as threads:
        list(threads.map(work, [shared] * 3))
    assert tally[0] == counter.value == remote.read(1)[0] == 75


def test_a_lost_home_ends_a_wait(home, remote):
    held = Lock(remote).acquire()
    waiting = Lock(remote).request()
    home.process.kill()
    for call in (waiting.wait, held.release):
        with pytest.raises(softub.PeerLost):
            call()
