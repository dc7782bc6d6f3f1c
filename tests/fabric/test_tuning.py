"""The settings that operators tune, and the counters that show them. test_links has credit."""

import select

import pytest
from support.managed import assert_bytes_move

import softub.sim


def test_registered_memory_has_a_cap():
    with softub.sim.start("star:hosts=2,max_registered=3MiB") as fabric:
        device = fabric.open("host0")
        first, _ = device.alloc(2 << 20), device.register(bytearray(1 << 20))
        with pytest.raises(softub.LimitReached, match="3145728 that max_registered allows"):
            device.alloc(1)
        first.close()
        first.close()
        device.alloc(5)
        counters = device.counters()
        assert (counters["registered_bytes"], counters["registrations_refused"]) == (
            (1 << 20) + 5,
            1,
        )
        assert fabric.open("host0", max_registered="4MiB").alloc(4 << 20).size == 4 << 20


def test_queue_depth_is_that_of_a_jetty_given_none():
    with softub.sim.start("star:hosts=2,queue_depth=3") as fabric:
        user, home = fabric.open("host0"), fabric.open("host1")
        remote, jetty = user.import_segment(home.alloc(8).grant()), user.create_jetty()
        for _ in range(3):
            jetty.post_write(remote, b"x")
        with pytest.raises(softub.LimitReached, match="depth of 3"):
            jetty.post_write(remote, b"x")
        assert user.counters()["queue_full"] == 1


def events_for_a_steady_stream(moderation):
    with softub.sim.start(f"star:hosts=2,moderation={moderation}") as fabric:
        user, home = fabric.open("host0"), fabric.open("host1")
        queue = user.create_completion_queue()
        remote, jetty = (
            user.import_segment(home.alloc(8).grant()),
            user.create_jetty(completions=queue),
        )
        queue.arm()
        collected = 0
        for posted in range(300):
            if posted < 256:
                jetty.post_write(remote, b"x")
            fabric.sleep(2e-6)
            if select.select([queue], [], [], 0)[0]:
                collected += len(queue.poll())
                queue.arm()
        assert collected == 256
        return user.counters()["completion_events"]


def test_moderation_gathers_completions_into_fewer_events():
    assert events_for_a_steady_stream("0") == 256
    assert events_for_a_steady_stream("64us") == 8


@pytest.mark.parametrize(("entries", "misses"), [(3, 0), (2, 30)])
def test_a_small_eid_cache_misses_and_costs_time(entries, misses):
    with softub.sim.start(f"star:hosts=4,eid_cache={entries}") as fabric:
        user, homes = fabric.open("host0"), [fabric.open(f"host{n}") for n in (1, 2, 3)]
        remotes = [user.import_segment(home.alloc(8).grant()) for home in homes]
        before, began = user.counters(), fabric.now
        assert [remote.fetch_add(0, 1) for remote in remotes * 10] == sorted([*range(10)] * 3)
        after = user.counters()
        assert after["eid_cache_misses"] - before["eid_cache_misses"] == misses
        assert after["eid_cache_hits"] - before["eid_cache_hits"] == 30 - misses
        assert (fabric.now - began > 30 * 2e-6) == (misses > 0)


def test_a_cache_of_one_entry_starves_no_jetty():
    with softub.sim.start("star:hosts=4,eid_cache=1") as fabric:
        user, homes = fabric.open("host0"), [fabric.open(f"host{n}") for n in (1, 2, 3)]
        remotes = [user.import_segment(home.alloc(8).grant()) for home in homes]
        jetties = [user.create_jetty() for _ in range(3)]
        for turn in range(20):
            for n, jetty in enumerate(jetties):
                jetty.post_atomic(remotes[(n + turn) % 3], "add", 0, 1)
        assert all(done.ok for jetty in jetties for done in jetty.wait(20))
        assert_bytes_move(user, homes[0])
