"""Real processes that are stopped and killed. A wait of `SOON` is far shorter than the lease."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from support import namespaces
from support.contenders import BARRIER, LOCK, Contender
from support.homes import Home
from support.keys import KeyFile
from support.managed import CLOS
from support.processes import wait_until
from support.relay import Relay
from support.windows import assert_bus_error, mapped

import softub
import softub.fabric
from softub.memory import Barrier, Counter, Lock

LEASE, SOON = 0.3, 30
STALE = b"too late"


@pytest.fixture(params=["direct", "wire", "direct-keyed", "wire-keyed"])
def way(request, tmp_path):
    path, _, keyed = request.param.partition("-")
    return path, str(KeyFile(tmp_path / "fabric.key")) if keyed else None


@pytest.fixture
def home(request, spawn, way):
    return spawn().make(Home, getattr(request, "param", "alloc"), key=way[1])


@pytest.fixture
def ticket(home):
    """All users have the same one."""
    return home.grant()


@pytest.fixture
def remote(ticket, way):
    with softub.open(path=way[0], key=way[1]) as device:
        yield device.import_segment(ticket)


@pytest.fixture
def contender(spawn, ticket, way):
    return lambda lease=None, **options: spawn().make(
        StaleWriter, ticket, way[0], lease, way[1], **options
    )


class StaleWriter(Contender):
    def attempt(self, how):
        remote = self.remote
        match how:
            case "write":
                remote.write(STALE)
            case "long write":
                remote.write(STALE * 40_000)
            case "write_many":
                remote.write_many([(0, STALE), (4096, STALE)])
            case "atomic":
                remote.fetch_add(0, 1)
            case "reduce":
                remote.write_reduce(STALE, dtype="int64")
            case "new import":
                self.device.import_segment(remote._ticket).write(STALE)
            case "posted":
                with self.device.create_jetty() as jetty:
                    jetty.post_write(remote, STALE)
                    raise jetty.wait(1)[0].error
            case "flush":
                with remote.map(kind="explicit") as window, window.own("write", 0, 8):
                    window.buffer[:8] = STALE
            case "coherent window":
                remote.map(kind="paged")
            case "eviction":
                with mapped(remote, kind="paged", max_resident=1 << 18, coherent=False) as window:
                    for offset in range(0, LOCK, 4096):
                        window.buffer[offset] = 1

    def store(self, data):
        self.claim.buffer[:] = data

    def map_and_store(self, data):
        self.window = self.remote.map(0, 4096, kind="paged")
        self.window.buffer[: len(data)] = data

    def leave_work_unfinished(self):
        self.window = self.remote.map(kind="explicit")
        self.window.prefetch(0, 8, write=True)
        self.window.buffer[:8] = STALE
        self.jetty = self.device.create_jetty()
        self.jetty.suspend()
        self.jetty.wait(1)
        self.jetty.post_write(self.remote, STALE, 8)

    def finish_work(self):
        self.jetty.resume()
        assert isinstance(self.jetty.wait(1)[0].error, softub.LockLost)
        self.window.close()

    def write_until_refused(self, nbytes):
        data = b"s" * nbytes
        with suppress(softub.LockLost), self.lock:
            while True:
                self.remote.write(data, 1 << 20)

    def flush_claim(self):
        self.shared.window.flush()


def rob(holder, remote):
    holder.process.stop()
    with Lock(remote, LOCK) as held:
        assert held.previous_died
    holder.process.resume()


@pytest.mark.parametrize("end", ["kill", "close"])
def test_the_dead_are_passed_over_long_before_their_lease(contender, remote, end):
    holder, waiter = contender(), contender()
    fence = holder.acquire()
    waiter.request()
    holder.own("write", 0, 8)
    waiter.join(2, 0)
    for each in (holder, waiter):
        each.process.kill() if end == "kill" else each.close()

    lock = Lock(remote, LOCK, timeout=SOON)
    assert lock.lease == 300
    with lock as held:
        assert held.previous_died
        assert held.fence > fence
    with lock as held:
        assert not held.previous_died
    with remote.share() as shared, shared.own("read", timeout=SOON) as held:
        assert held.abandoned == [(0, 8)]
    with Barrier(remote, BARRIER, parties=2) as barrier, pytest.raises(softub.MemberLost):
        barrier.wait(SOON)


def test_a_claim_that_was_dropped_or_whose_thread_ended_costs_no_lease(remote):
    lock = Lock(remote, LOCK)
    thread = threading.Thread(target=lock.acquire)
    thread.start()
    thread.join()
    assert Lock(remote, LOCK).acquire(SOON).previous_died
    with lock.acquire(SOON) as held:
        assert held.previous_died
        remote.write(b"not barred")


@pytest.mark.slow
def test_a_pause_costs_time_and_nothing_else(contender, home, remote):
    holder, waiter = contender(), contender()
    fence = holder.acquire()
    waiter.request()
    waiter.join(2, 0)
    lock, barrier = Lock(remote, LOCK), Barrier(remote, BARRIER, parties=2)
    last = lock.request()
    with ThreadPoolExecutor(3) as threads:
        waits = [threads.submit(last.wait), threads.submit(barrier.wait)]
        for each in (holder, waiter, home):
            each.process.stop()
            time.sleep(0.5)
        added = threads.submit(Counter(remote, 64).add, 5)
        time.sleep(1)
        for each in (home, waiter, holder):
            each.process.resume()
        holder.write(b"in time")
        holder.release()
        assert waiter.wait_for_claim() == fence + 1
        waiter.release()
        assert waiter.wait() == waits[1].result() == 0
        assert (waits[0].result().fence, last.previous_died) == (fence + 2, False)
        assert (added.result(), home.word(64), home.peek(7)) == (0, 5, b"in time")


@pytest.mark.slow
def test_a_paused_home_takes_nobody_s_lock(spawn, home, ticket, way, remote):
    holder = spawn().make(Contender, ticket, "wire", 0.5, way[1])
    holder.acquire()
    waiting = Lock(remote, LOCK).request()
    home.process.stop()
    timer = threading.Timer(2.5, home.process.resume)
    timer.start()
    while timer.is_alive():
        assert not waiting.ready()
        time.sleep(0.01)
    holder.release()
    assert not waiting.wait().previous_died


@pytest.mark.slow
@pytest.mark.parametrize("way", [("wire", None)], ids=["wire"])
def test_a_timeout_is_kept_while_the_home_is_stopped(contender, home, remote):
    holder = contender()
    holder.acquire()
    waiting, lock = Lock(remote, LOCK).request(), Lock(remote, LOCK)
    counter, barrier = Counter(remote), Barrier(remote, BARRIER, parties=2)
    holder.join(2, 1)
    home.process.stop()
    for wait in (waiting.wait, lock.acquire, barrier.wait, lambda t: counter.wait_for(1, t)):
        with pytest.raises(softub.Timeout, match="is silent"):
            wait(0.1)
    home.process.resume()
    holder.release()
    with waiting:
        assert not waiting.previous_died
    with lock.acquire(SOON) as held:
        assert not held.previous_died
    holder.start("wait")
    assert barrier.wait() == holder.process.result() == 0


@pytest.mark.slow
@pytest.mark.parametrize("home", ["alloc", "register"], indirect=True)
def test_the_home_refuses_a_holder_that_has_lost_its_lock(contender, home, remote):
    holder = contender(LEASE)
    fence = holder.acquire()
    rob(holder, remote)
    ways = ["write", "long write", "write_many", "atomic", "reduce", "new import", "posted"]
    for how in (*ways, "flush", "coherent window"):
        with pytest.raises(softub.LockLost, match="lost a lock"):
            holder.attempt(how)
    # Being told is not enough: its block may go on.
    with pytest.raises(softub.LockLost):
        holder.check()
    with pytest.raises(softub.LockLost):
        holder.write(STALE)
    assert home.peek(LOCK) == bytes(LOCK)

    holder.release()
    assert holder.acquire() > fence
    holder.write(b"in time")
    holder.release()
    assert home.peek(7) == b"in time"


@pytest.mark.slow
def test_a_store_that_needs_a_refused_eviction_gets_sigbus(contender, home, remote):
    holder = contender(LEASE)
    holder.acquire()
    rob(holder, remote)
    assert_bus_error(holder, "attempt", "eviction")
    assert home.peek(LOCK) == bytes(LOCK)


@pytest.mark.slow
def test_what_was_begun_under_a_lost_lock_does_not_land_after_its_release(contender, home, remote):
    holder = contender(LEASE)
    holder.acquire()
    holder.leave_work_unfinished()
    rob(holder, remote)
    with pytest.raises(softub.LockLost):
        holder.release()
    with pytest.raises(softub.LockLost):
        holder.finish_work()
    assert home.peek(16) == bytes(16)


@pytest.mark.slow
def test_a_holder_with_a_coherent_window_keeps_its_lock_and_its_stores(contender, remote):
    holder = contender(LEASE)
    holder.acquire()
    holder.map_and_store(STALE)
    with holder.process.stopped(), pytest.raises(softub.Timeout, match="cannot be fenced"):
        Lock(remote, LOCK).acquire(timeout=4 * LEASE)
    assert remote.read(8) == STALE


@pytest.mark.slow
def test_a_shared_window_goes_on_after_its_flush_was_refused(contender, home, remote):
    writer = contender(LEASE, kind="paged")
    writer.own("write", 0, 4, b"s")
    writer.process.stop()
    with remote.share(kind="paged") as shared, shared.own("write", 0, 4) as held:
        held.buffer[:] = b"next"
    writer.process.resume()
    for call in (writer.flush_claim, writer.release):
        with pytest.raises(softub.LockLost):
            call()
    assert writer.own("write", 2, 4, b"w") == b"wwww"
    writer.release()
    assert home.peek(6) == b"newwww"


@pytest.mark.slow
@pytest.mark.parametrize("way", [("direct", None)], ids=["direct"])
@pytest.mark.parametrize("end", ["release", "kill"])
def test_nobody_takes_over_from_a_holder_that_has_the_memory_mapped(contender, home, remote, end):
    writer = contender(LEASE, kind="shared")
    writer.own("write", 0, 8)
    writer.process.stop()
    with remote.share() as shared:
        waiting = shared.own("write", 0, 8)
        with pytest.raises(softub.Timeout, match="cannot be fenced"):
            waiting.wait(4 * LEASE)
        writer.process.resume()
        writer.store(STALE)
        with pytest.raises(softub.Timeout, match="cannot be fenced"):
            waiting.wait(LEASE)
        if end == "kill":
            writer.process.kill()
        else:
            with pytest.raises(softub.LockLost):
                writer.release()
        with waiting.wait(SOON):
            assert waiting.abandoned == [(0, 8)]
            waiting.buffer[:] = b"repaired"
    assert home.peek(8) == b"repaired"
    if end == "release":
        assert writer.own("read", 0, 8) == b"repaired"


@pytest.mark.slow
def test_nobody_takes_over_from_a_holder_that_is_stopped_in_mid_copy(spawn):
    def is_stopped_in_mid_copy():
        holder.start("write_until_refused", size)
        wait_until(lambda: data[-1] == ord("s"))
        holder.process.stop()
        with closing(Lock(remote, LOCK).request()) as waiting:
            with suppress(softub.Timeout):
                waiting.wait(4 * LEASE)
            if had_to_wait := not waiting.ready():
                holder.process.resume()
            waiting.wait(SOON)
            data[:] = bytes(size)
            holder.process.resume()
            holder.process.result()
        assert data == bytes(size)
        return had_to_wait

    size = 16 << 20
    with softub.open() as device:
        segment = device.alloc(size + (1 << 20))
        data, remote = segment.buffer[1 << 20 :], device.import_segment(segment.grant())
        holder = spawn().make(StaleWriter, segment.grant(), "direct", LEASE)
        wait_until(is_stopped_in_mid_copy)


@pytest.mark.slow
def test_a_killed_holder_s_packet_does_not_land_after_the_takeover():
    script = """if True:
        import os, sys, softub.memory
        remote = softub.open(address=sys.argv[1], path="wire").import_segment(sys.argv[2])
        held = softub.memory.Lock(remote, 4096).acquire()
        remote.write(b"too late")
    """
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with Relay() as relay:
        relay.change = lambda side, datagram: [] if STALE in datagram else [datagram]
        home = relay.on(0, Home, address=relay.address(0), path="wire")
        relay.callback(home.close)
        command = [sys.executable, "-c", script, relay.address(1), str(home.grant())]
        with relay.on(1, subprocess.Popen, command) as holder:
            wait_until(lambda: relay.shows(STALE))
            holder.kill()
        # The relay hides the refusals of a closed port, so a successor shows that it has gone.
        with relay.on(1, softub.open, address=relay.address(1), path="wire") as device:
            remote = device.import_segment(home.grant())
            with Lock(remote, 4096, timeout=SOON) as held:
                assert held.previous_died
                relay.send_from(1, [each for each in relay.sent_by(1) if STALE in each][-1])
                assert remote.read(8) == bytes(8)


class OnFabric(Contender):
    def __init__(self, ticket, fabric, lease):
        self.device = softub.open(fabric=fabric, node="host0", name="holder")
        self.remote = self.device.import_segment(ticket)
        self.lock = Lock(self.remote, LOCK, lease=lease)

    def store_uncached(self):
        self.remote.uncached.write(STALE)


@pytest.mark.slow
def test_on_a_live_fabric(spawn):
    with softub.fabric.start(CLOS) as fabric:
        segment = fabric.open("host3").alloc(1 << 20)
        remote = fabric.open("host1").import_segment(ticket := segment.grant())
        holder = spawn().make(OnFabric, ticket, fabric.name, None)
        holder.acquire()
        holder.process.kill()
        with Lock(remote, LOCK, timeout=SOON) as held:
            assert held.previous_died

        segment.buffer[:] = bytes(1 << 20)
        # It has the EID of the one that was fenced.
        holder = spawn().make(OnFabric, ticket, fabric.name, 1)
        holder.acquire()
        holder.write(b"in time!")
        rob(holder, remote)
        with pytest.raises(softub.LockLost):
            holder.write(STALE)
        with pytest.raises(softub.AccessDenied):
            holder.store_uncached()
        assert segment.buffer[:8] == b"in time!"
