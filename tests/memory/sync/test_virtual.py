"""Virtual time, where a device that is cut off stands for a stopped process."""

import itertools
import random
from contextlib import suppress
from functools import partial

import pytest
from support.contenders import interleave

import softub
from softub._core._window._holds import Homes
from softub.memory import Barrier, Counter, Lock, SharedWindow


@pytest.mark.parametrize("seed", range(4))
def test_a_lock_excludes_in_any_interleaving(fabric, segment, user, monkeypatch, seed):
    fences = []

    def program(remote):
        lock = Lock(remote, 4096)
        for _ in range(8):
            with lock as held:
                remote.write(bytes([remote.read(1)[0] + 1]))
                fences.append(held.fence)

    interleave(fabric, monkeypatch, seed, [partial(program, user(n)) for n in range(4)])
    assert segment.buffer[0] == 32
    assert fences == list(range(1, 33))


@pytest.mark.parametrize("seed", range(6))
def test_ranges_stay_exclusive_while_users_stop_at_any_step(
    fabric, segment, user, monkeypatch, seed
):
    rng, lease = random.Random(seed), 1e-3
    remotes = [user(n) for n in range(4)]
    holding, stopped, stops, model = {}, set(), [], bytearray(64)

    def stop_or_resume(index):
        device = remotes[index]._device
        if index in stopped:
            stopped.remove(index)
            device.inject("event=port_active")
        elif rng.random() < 0.01 and holding.get(index) != "leaving":
            stopped.add(index)
            stops.append(index)
            device.inject("event=port_down")
            return 4 * lease
        return 0

    def program(index):
        shared = remotes[index].share(lease=lease)
        for _ in range(12):
            start = rng.randrange(32)
            right, span = rng.choice(["read", "write"]), range(start, start + rng.randint(1, 32))
            with suppress(softub.LockLost), shared.own(right, start, len(span)) as held:
                # From its check to its release it is not stopped, as a fence would see to.
                holding[index] = "leaving"
                held.check()
                for other in holding.values():
                    if other != "leaving" and "write" in (right, other[0]):
                        assert not set(span) & set(other[1])
                assert held.buffer == model[span.start : span.stop]
                holding[index, "range"] = right, span
                remotes[index].read(1)
                if right == "write":
                    held.buffer[:] = model[span.start : span.stop] = rng.randbytes(len(span))
                del holding[index, "range"]
            del holding[index]

    programs = [partial(program, n) for n in range(4)]
    interleave(fabric, monkeypatch, seed, programs, stop_or_resume)
    assert stops
    assert segment.buffer[:64] == model != bytes(64)


@pytest.mark.parametrize("seed", range(2))
def test_a_barrier_in_any_interleaving(fabric, user, monkeypatch, seed):
    log = []

    def program(remote):
        with Barrier(remote, parties=4) as barrier:
            for n in range(20):
                log.append(n)
                assert barrier.wait() == n

    interleave(fabric, monkeypatch, seed, [partial(program, user(n)) for n in range(4)])
    assert log == sorted(list(range(20)) * 4)


def test_waiters_are_served_in_order_and_the_living_are_not_robbed(fabric, user):
    claims = [Lock(user(n)).request() for n in range(4)]
    start = fabric.now
    with pytest.raises(softub.Timeout, match="1 holding and 2 waiting"):
        claims[3].wait(2)
    assert fabric.now - start == pytest.approx(2, abs=1e-3)
    for claim in claims:
        assert [c for c in reversed(claims[claims.index(claim) :]) if c.ready()] == [claim]
        assert not claim.previous_died
        claim.release()


@pytest.mark.parametrize(
    ("end", "leases"), [("event=port_down", (1, 1.5)), ("close", (0, 0.03))], ids=["silent", "dead"]
)
def test_the_silent_cost_one_lease_together_and_the_dead_next_to_nothing(fabric, user, end, leases):
    remotes = [user(n) for n in range(3)]
    claims = [Lock(remote, lease=1).request() for remote in remotes]
    lock = Lock(user())
    for remote in remotes:
        remote._device.close() if end == "close" else remote._device.inject(end)
    start = fabric.now
    with lock as held:
        assert leases[0] <= (fabric.now - start) / lock.lease < leases[1]
        assert held.previous_died
        assert held.fence > claims[0].fence


def test_one_who_only_tries_now_and_then_still_passes_the_dead(fabric, user):
    remote, lock = user(), Lock(user(1))
    held = Lock(remote).acquire()
    remote._device.inject("event=port_down")
    for _ in range(4):
        with pytest.raises(softub.Timeout):
            lock.acquire(0)
        fabric.sleep(lock.lease)
    assert lock.acquire(0).previous_died
    remote._device.inject("event=port_active")
    with pytest.raises(softub.LockLost):
        held.release()
    held.release()
    lock.release()


def test_a_waiter_that_was_taken_for_dead_queues_again(user):
    remote = user()
    first, second, third = (Lock(each).request() for each in (user(1), remote, user(2)))
    remote._device.inject("event=port_down")
    first.release()
    assert not third.wait().previous_died
    remote._device.inject("event=port_active")
    assert not second.ready()
    third.release()
    assert second.wait().fence > third.fence


def test_a_writer_is_not_starved_by_readers(user):
    reader, writer, late, elsewhere = (user(n).share() for n in range(4))
    first, queued = reader.own("read", 0, 8), writer.own("write", 4, 8)
    behind = late.own("read", 8, 1)
    assert [first.ready(), queued.ready(), behind.ready()] == [True, False, False]
    assert elsewhere.own("write", 12, 8).ready()
    first.release()
    with queued:
        queued.buffer[4] = 7
    assert behind.wait().buffer[0] == 7


def test_news_of_a_death_lasts_until_a_writer_has_had_the_whole_range(user):
    remote, shared = user(), user(1).share()
    claim = remote.share().own_all([("write", 10, 10), ("read", 50, 10)])
    assert claim.ready()
    remote._device.close()
    with suppress(KeyError), shared.own("write"):
        raise KeyError
    steps = [
        ("write", 20, 40),
        ("read", 0, 99),
        ("write", 15, 9),
        ("write", 10, 10),
        ("read", 0, 99),
    ]
    told = []
    for step in steps:
        with shared.own(*step) as held:
            told.append(held.abandoned)
    assert told == [[], *[[(10, 10)]] * 3, []]


def test_a_claim_has_from_1_to_32_ranges(user):
    with user().share() as shared:
        for ranges in ([], itertools.repeat(("read", 0, 1))):
            with pytest.raises(ValueError, match="from 1 to 32 ranges"):
                shared.own_all(ranges)
        assert shared.own_all([("read", n, 1) for n in range(32)]).ready()


def test_a_queue_that_the_dead_have_filled_makes_room(user, monkeypatch):
    monkeypatch.setattr(SharedWindow, "RESERVED", 32 + 4 * 56)
    remote, shared = user(), user(1).share()
    claim = remote.share().own_all([("write", n, 1) for n in range(4)])
    assert claim.ready()
    with pytest.raises(softub.Timeout, match="all 4 places"), shared.own("read", 9, 1, timeout=0.2):
        pass
    remote._device.close()
    with shared.own("read", 0, 1) as held:
        assert held.abandoned == [(0, shared.size)]


def test_members_that_die_fail_leave_or_never_come(user):
    remotes = [user(n) for n in range(5)]
    a, b, dies, fails, leaves = (Barrier(remote, parties=6) for remote in remotes)
    for member in (b, dies, fails, leaves):
        member.arrive()
    with pytest.raises(softub.Timeout, match="rank 5 did not come"):
        a.wait(0.5)
    a.drop(5)
    remotes[2]._device.close()
    leaves.close()
    with suppress(KeyError), fails:
        raise KeyError
    for missing in ((5,), (2, 3)):
        b.arrive()
        for member in (a, b):
            with pytest.raises(softub.MemberLost) as lost:
                member.wait()
            assert lost.value.ranks == missing
    b.arrive()
    assert a.wait() == b.wait() == 2
    with pytest.raises(softub.LimitReached, match="rank 2 has been taken"):
        Barrier(remotes[0], parties=6, rank=2)


def test_a_counter(user):
    mine, theirs = Counter(user(), 8), Counter(user(1), 8)
    assert [mine.add(-2), theirs.add(5), mine.value, mine.wait_for(3, 0)] == [0, -2, 3, 3]
    with pytest.raises(softub.Timeout, match="to reach 4, and it is at 3"):
        theirs.wait_for(4)


def test_mistakes_are_refused(segment, user):
    remote = user()
    segment.buffer[8192] = 1
    lock, shared = Lock(remote, lease=1), remote.share()
    Barrier(remote, 4096, parties=2)
    for mistake, why in [
        (lambda: Lock(remote, 4), "multiple of 8"),
        (lambda: Lock(remote, remote.size - 8), "needs 4,096 bytes"),
        (lambda: Lock(remote, 8192), "hold something else"),
        (lambda: Lock(remote, 4096), "another kind"),
        (lambda: Lock(remote, lease=2), "has a lease of 1 s"),
        (lambda: Lock(remote, lease=float("nan")), "lease must be"),
        (lambda: lock.acquire(-1), "timeout must be"),
        (lock.release, "no claim"),
        (lambda: Barrier(remote, 4096, parties=3), "for 2 parties"),
        (lambda: shared.own("none"), "read or write"),
        (lambda: shared.own("read", shared.size, 1), "that are shared"),
    ]:
        with pytest.raises(ValueError, match=why):
            mistake()
    with pytest.raises(TypeError, match="imports a ticket"):
        Lock(segment)
    with lock, pytest.raises(ValueError, match="could deadlock"):
        lock.acquire()
    with shared.own("read", 0, 1), pytest.raises(ValueError, match="own_all"):
        shared.own("read", 1, 1)


def test_a_range_that_a_slots_last_user_overwrites_late_still_excludes(segment, user):
    shared, other = user().share(), user(1).share()
    with other.own("write", 500, 8):
        first_range = slice(shared.size + 40, shared.size + 64)
        stale = bytes(segment.buffer[first_range])
    with shared.own("write", 0, 8):
        assert segment.buffer[first_range] != stale
        segment.buffer[first_range] = stale
        assert not other.own("read", 0, 8).ready()


def cut_off_and_robbed(remote, thief):
    remote._device.inject("event=port_down")
    with Lock(thief) as held:
        assert held.previous_died
    remote._device.inject("event=port_active")


@pytest.mark.parametrize("transport", ["rtp", "ctp", "bypass"])
def test_a_lost_holder_is_refused_on_every_transport(segment, user, transport):
    remote = user()
    jetty = remote._device.create_jetty(transport=transport)
    held = Lock(remote).acquire()
    cut_off_and_robbed(remote, user(1))
    jetty.post_write(remote, b"too late", 8192)
    assert not jetty.wait(1)[0].ok
    assert segment.buffer[8192:8200] == bytes(8)
    with pytest.raises(softub.LockLost):
        held.release()
    jetty.post_write(remote, b"in time!", 8192)
    assert jetty.wait(1)[0].ok
    assert segment.buffer[8192:8200] == b"in time!"


def test_a_bar_spares_other_memory_and_the_holder_s_other_locks(segment, user):
    remote, thief = user(), user(1)
    elsewhere = remote._device.import_segment(segment._device.alloc(8).grant())
    lost, kept = Lock(remote).acquire(), Lock(remote, 4096, lease=10).acquire()
    member = Barrier(remote, 8192, parties=1, lease=10)
    cut_off_and_robbed(remote, thief)
    elsewhere.write(b"no bar")
    kept.release()
    assert member.wait() == 0
    assert not Lock(thief, 4096).acquire(0).previous_died
    with pytest.raises(softub.LockLost):
        Counter(remote, 16384).add()
    with pytest.raises(softub.LockLost, match="has lost a lock"), lost:
        remote.write(b"too late", 16384)
    assert Counter(remote, 16384).add() == 0


def test_a_bar_ends_when_a_lost_claim_is_dropped(fabric, user):
    remote = user()
    held = Lock(remote).acquire()
    cut_off_and_robbed(remote, user(1))
    fabric.sleep(10)
    with pytest.raises(softub.LockLost):
        remote.write(b"too late", 8192)
    del held
    fabric.sleep(remote._device.timeout)
    remote.write(b"in time", 8192)


def test_a_bar_that_comes_after_the_release_does_nothing(user):
    remote, slow = user(), Lock(user(1))
    held = Lock(remote).acquire()
    holder = slow._queue._holder_of(*slow._queue.scan())
    cut_off_and_robbed(remote, user(2))
    with pytest.raises(softub.LockLost):
        held.release()
    assert slow._queue.table.homes.bar(holder)
    assert not remote.compare_swap(8192, 0, 1)


@pytest.mark.parametrize("restart", ["before", "after"])
def test_a_successor_with_the_same_eid_neither_holds_the_lock_nor_is_barred(
    fabric, segment, user, restart
):
    def start():
        return fabric.open("host0", name="worker").import_segment(segment.grant())

    remote = start()
    held = Lock(remote, lease=100).acquire()
    remote._device.close()
    successor = start() if restart == "before" else None
    assert Lock(user(1)).acquire(1).fence > held.fence
    (successor or start()).write(b"successor", 8192)


def test_one_that_dies_as_it_joins_the_queue_costs_no_lease(user, monkeypatch):
    def die(*_):
        remote._device.close()
        raise softub.Closed

    remote = user()
    lock = Lock(remote, lease=100)
    with monkeypatch.context() as patch:
        patch.setattr(softub.RemoteSegment, "fetch_add", die)
        with pytest.raises(softub.Closed):
            lock.acquire()
    waiting = Lock(user(1)).request()
    assert not waiting.ready()
    assert not waiting.wait(1).previous_died


def test_one_that_stops_as_it_joins_the_queue_does_not_hide_the_next_holder_s_death(
    segment, user, monkeypatch
):
    def stop_until_another_holds(remote, *arguments):
        monkeypatch.undo()
        held.append(Lock(other).acquire(1))
        return remote.fetch_add(*arguments)

    lock, other, held = Lock(user(), lease=100), user(1), []
    monkeypatch.setattr(softub.RemoteSegment, "fetch_add", stop_until_another_holds)
    late = lock.request()
    other._device.close()
    with late.wait(1):
        assert (late.previous_died, late.fence > held[0].fence) == (True, True)
    assert segment.buffer[32:64] == bytes(32)


def test_those_that_die_as_they_join_do_not_fill_the_queue(segment, user):
    lock = Lock(user())
    segment.buffer[24:32] = (127).to_bytes(8, "little")
    for slot in range(127):
        choosing = 1 << 63 | slot << 16
        segment.buffer[32 + 8 * slot :][:8] = choosing.to_bytes(8, "little")
    assert not lock.acquire(1).previous_died


def test_default_waits_outlast_the_lease(user):
    remote, other = user(), user(1)
    held = Lock(remote, lease=40).acquire()
    member = Barrier(remote, 4096, parties=2, lease=40)
    remote._device.inject("event=port_down")
    assert Lock(other).acquire().fence > held.fence
    with pytest.raises(softub.MemberLost) as lost:
        Barrier(other, 4096, parties=2).wait()
    assert lost.value.ranks == (member.rank,)


def test_a_queue_that_softub_0_1_has_grown_to_its_end_still_excludes(segment, user):
    segment.buffer[24:32] = (508).to_bytes(8, "little")
    first, second = (Lock(user(n)).request() for n in range(2))
    assert (first.ready(), second.ready()) == (True, False)
    first.release()
    assert not second.wait().previous_died


def test_a_ticket_without_the_right_to_atomics_cannot_bar(segment, user):
    remote = user()
    lock = Lock(remote)
    with lock:
        reader = user(1)._device.import_segment(segment.grant("rw"))
        assert not Homes(reader, 0, 8).bar(lock._queue._holder_of(*lock._queue.scan()))
        remote.write(b"not barred", 8192)
