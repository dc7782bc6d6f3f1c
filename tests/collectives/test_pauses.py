"""Ranks that are stopped, and then resumed or killed."""

import random
import time

import numpy as np
import pytest

import softub
from softub.collectives import Group

pytestmark = pytest.mark.slow

kept = {}


def work_for(group, seconds):
    """Every kind of call, with values of its own in each round."""
    rank, size, deadline = group.rank, group.size, time.monotonic() + seconds
    going, turn = np.ones(1, bool), 0
    while going:
        turn += 1
        for count in (1, 300_000):
            group.all_reduce(data := np.full(count, turn + rank))
            assert (data == turn * size + sum(range(size))).all()
            if rank > 0:
                group.recv(data, rank - 1)
                assert (data == -turn).all()
            if rank < size - 1:
                group.send(np.full(count, -turn), rank + 1)
        group.all_reduce(going := np.array([time.monotonic() < deadline]), "and")
    group.close()
    return turn


def test_pauses_at_any_moment_cost_only_time(ranks, path):
    group, draw = ranks(3).join({"path": path}), random.Random(1)
    group.start(work_for, 6)
    # The last of each rank's outlasts a stamp.
    for pause in (0.01, 0.01, 0.2, 1.5):
        for process in group.processes:
            time.sleep(draw.uniform(0, 0.03))
            process.stop()
            time.sleep(pause)
            process.resume()
    assert len({process.result() for process in group.processes}) == 1


CALLS = {
    "all_reduce": lambda group, data: group.all_reduce(data),
    "send": lambda group, data: group.recv(data, 0) if group.rank else group.send(data, 1),
    "recv": lambda group, data: group.send(data, 0) if group.rank else group.recv(data, 1),
}


def call(group, name):
    CALLS[name](group, np.ones(10_000))


@pytest.mark.parametrize("name", CALLS)
def test_a_rank_does_not_count_its_own_pause(ranks, path, name):
    group = ranks(2).join({"path": path})
    group.run(setattr, "timeout", 1.5)
    group.start(call, name, on=[0])
    time.sleep(0.2)
    group.processes[0].stop()
    time.sleep(1.6)
    group.processes[0].resume()
    time.sleep(0.2)
    group.start(call, name, on=[1])
    for process in group.processes:
        process.result()


@pytest.mark.parametrize("name", CALLS)
def test_a_rank_that_is_killed_in_its_pause_is_lost(ranks, path, name):
    group = ranks(2, victim=1).join({"path": path, "timeout": 3600}, timeout=None)
    group.processes[1].stop()
    group.start(call, name, on=[0])
    time.sleep(0.5)
    group.processes[1].kill()
    with pytest.raises(softub.PeerLost, match="rank 1 is lost"):
        group.processes[0].result()


WAITS = {
    "barrier": Group.barrier,
    "all_reduce": lambda group: group.all_reduce(np.ones(1 << 20)),
}


def wait_in(group, name):
    WAITS[name](group)


@pytest.mark.parametrize(("name", "paused"), [("barrier", 1), ("all_reduce", 2)])
def test_a_paused_rank_does_not_hide_that_another_has_died(ranks, path, name, paused):
    victim = 3 - paused
    group = ranks(3, victim=victim).join({"path": path, "timeout": 3600}, timeout=None)
    group.processes[paused].stop()
    try:
        group.start(wait_in, name, on=[0, victim])
        time.sleep(0.1)
        group.processes[victim].kill()
        with pytest.raises(softub.PeerLost, match=f"rank {victim} is lost"):
            group.processes[0].result()
    finally:
        group.processes[paused].resume()


def repeat_until_failure(group, name):
    """Return the type of the error, and mark the buffer."""
    data = np.ones(4 << 20)
    group.timeout = 0.5
    try:
        while True:
            CALLS[name](group, data)
    except softub.Error as error:
        data[:] = -1
        kept["data"] = data
        return type(error)


def untouched(group):
    return bool((kept["data"] == -1).all())


@pytest.mark.parametrize("name", CALLS)
def test_a_timeout_and_closing_do_not_wait_for_the_grace_and_nothing_lands_later(ranks, path, name):
    group = ranks(2).join({"path": path, "timeout": 3600})
    first, second = group.processes
    group.start(repeat_until_failure, name)
    time.sleep(0.4)
    # It is most often in mid-copy.
    second.stop()
    assert first.result() is softub.Timeout
    if name != "recv":
        group.start(Group.close, on=[0])
        first.result()
    second.resume()
    assert second.result() in (softub.Timeout, softub.PeerLost)
    assert group.run(untouched) == [True, True]
