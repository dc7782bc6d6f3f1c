"""Ranks that die, stall, leave or disagree, and bad arguments."""

import functools
import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from support import ranks as support
from support.managed import CLOS

import softub
import softub.sim
from softub.collectives import Group, Mismatch, _pairs


def still_works(group):
    group.all_reduce(data := np.ones(10_001))
    assert (data == group.size).all()


def disagree(group):
    """The last rank is the odd one out."""
    odd, size = int(group.rank == group.size - 1), group.size
    data = np.ones(30_000 * size, "i4")
    splits = [30_000] * size
    uneven = [30_000 + odd, 30_000 - odd, *splits[2:]]
    out = np.ones_like(data)
    for words, call in [
        ("119,996 bytes", lambda: group.all_reduce(data[: 30_000 - odd])),
        (r"\(0 bytes", lambda: group.all_reduce(data[:0] if odd else data)),
        ("float32", lambda: group.all_reduce(data.view("f4") if odd else data)),
        ("'max'", lambda: group.all_reduce(data, "max" if odd else "sum")),
        ("root=1", lambda: group.broadcast(data, odd)),
        ("barrier", lambda: group.barrier() if odd else group.reduce(data, 0)),
        (
            "which expects",
            lambda: group.all_to_all(out, data + 1, out_splits=splits, data_splits=uneven),
        ),
    ]:
        with pytest.raises(Mismatch, match=words):
            call()
        assert (data == 1).all()
        assert (out == 1).all()
    if group.rank < 2:
        with pytest.raises(Mismatch, match="received into"):
            group.recv(out[1:], 0) if group.rank else group.send(data + 1, 1)
        assert (out == 1).all()
    still_works(group)


@pytest.mark.parametrize("size", [2, 5])
def test_ranks_that_disagree_all_get_an_error(ranks, path, size):
    ranks(size).join({"path": path}).run(disagree)


def reduce_until_failure(group, victim):
    data = np.ones(1 << 20, "i4")
    if group.rank == victim:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGKILL)).start()
    try:
        while True:
            group.all_reduce(data, "max")
    except softub.PeerLost as error:
        with pytest.raises(softub.PeerLost, match="group has ended"):
            group.barrier()
        return str(error)


@pytest.mark.parametrize("algorithm", ["ring", "dimensions"])
def test_a_rank_killed_in_mid_call_makes_the_others_raise(ranks, path, algorithm):
    group = ranks(4, victim=3).join({"path": path}, algorithm=algorithm, timeout=None)
    group.start(reduce_until_failure, 3)
    for process in group.processes[:3]:
        assert "rank 3 is lost" in process.result()


@pytest.mark.parametrize("call", ["send", "recv"])
def test_a_killed_rank_ends_a_send_or_receive(ranks, path, call):
    group = ranks(2, victim=1).join({"path": path}, timeout=None)
    group.start(getattr(Group, call), np.ones(10_000), 1, on=[0])
    group.processes[1].kill()
    with pytest.raises(softub.PeerLost, match="rank 1 is lost"):
        group.processes[0].result()


def impatient_barrier(group):
    if group.rank == 0:
        group.timeout = 0.2
    group.barrier()


def test_a_stalled_rank_times_everyone_out(ranks, path):
    group = ranks(3).join({"path": path}, timeout=None)
    group.start(impatient_barrier, on=[0, 1])
    for rank in (0, 1):
        with pytest.raises(softub.Timeout, match=r"rank 2 kept rank 0 waiting for 0\.2 s"):
            group.processes[rank].result()
    group.start(Group.barrier, on=[2])
    with pytest.raises(softub.Timeout, match="rank 2 kept"):
        group.processes[2].result()


def come_late(group):
    if group.rank == 1:
        time.sleep(3)
        group.recv(bytearray(1), 0)
    elif group.rank == 0:
        group.send(b"x", 1)
    still_works(group)


@pytest.mark.slow
def test_a_rank_may_compute_for_longer_than_the_device_waits(ranks, path):
    ranks(3).join({"path": path, "timeout": 2}).run(come_late)


def test_leaving_is_noticed(ranks, path):
    group = ranks(2).join({"path": path}, timeout=None)
    group.start(Group.barrier, on=[0])
    group.start(Group.close, on=[1])
    group.processes[1].result()
    with pytest.raises(softub.PeerLost, match="rank 1 has closed the group"):
        group.processes[0].result()


def finish_and_leave(group):
    group.broadcast(data := np.full(100_001, group.rank), 0)
    support.device().close()
    assert not data.any()


def test_a_rank_may_leave_as_soon_as_its_call_returns(ranks):
    group = ranks(3)
    for seed in range(3):
        group.join({"faults": f"loss=0.05,reorder=0.1,seed={seed}"}).run(finish_and_leave)


def two_barriers(group):
    """The first may pass, since the rank that gave up had reached it."""
    group.barrier()
    group.barrier()


def interrupted_barrier(group):
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(KeyboardInterrupt):
        group.barrier()


def test_an_interrupt_ends_the_group(ranks):
    group = ranks(2).join()
    group.start(interrupted_barrier, on=[0])
    group.processes[0].result()
    group.start(two_barriers, on=[1])
    with pytest.raises(softub.PeerLost, match="rank 0 was stopped by KeyboardInterrupt"):
        group.processes[1].result()


def send_again(group, count):
    data = np.zeros(count)
    if group.rank == 0:
        usual, group.timeout = group.timeout, 0.05
        for stale in (data + 1, np.ones(count + 1)):
            with pytest.raises(softub.Timeout):
                group.send(stale, 1)
        group.timeout = usual
    group.barrier()
    if group.rank == 0:
        group.send(data + 2, 1)
    else:
        group.recv(data, 0)
        assert (data == 2).all()


@pytest.mark.parametrize("count", [1, 9000])
def test_a_send_that_timed_out_is_never_received_and_can_be_made_again(ranks, path, count):
    ranks(2).join({"path": path}).run(send_again, count)


def race_with_timeouts(group, count):
    """The numbers of the messages that this rank has sent, or received, without an error."""
    data, passed, pauses = np.zeros(count, int), [], random.Random(group.rank)
    usual = group.timeout
    if group.rank == 0:
        for number in range(1, 301):
            group.timeout = usual if number % 100 == 0 else number % 2 * pauses.uniform(0, 0.002)
            with suppress(softub.Timeout):
                group.send(data + number, 1)
                passed.append(number)
    while group.rank == 1 and 300 not in passed:
        time.sleep(pauses.uniform(0, 0.002))
        group.timeout = pauses.uniform(0, 0.001)
        with suppress(softub.Timeout):
            group.recv(data, 0)
            passed += set(data.tolist())
    return passed


@pytest.mark.parametrize("count", [1, 9000])
def test_exactly_the_sends_that_succeed_are_received(ranks, path, count):
    sent, received = ranks(2).join({"path": path}).run(race_with_timeouts, count)
    assert sent == received
    assert 3 <= len(sent) < 300


def give_up_often(group, nbytes):
    data = np.zeros(nbytes, "u1")
    if group.rank == 0:
        most, _pairs.MAX_ABANDONED = _pairs.MAX_ABANDONED, 3
        usual, group.timeout = group.timeout, 0.001
        for kind in [softub.Timeout] * 3 + [softub.LimitReached]:
            with pytest.raises(kind, match="rank 1"):
                group.send(data, 1)
        group.timeout = usual
    group.barrier()
    if group.rank == 1:
        usual, group.timeout = group.timeout, 0.2
        with pytest.raises(softub.Timeout):
            group.recv(data, 0)
        group.timeout = usual
    group.barrier()
    if group.rank == 0:
        group.send(data, 1, tag=1)
        _pairs.MAX_ABANDONED = most
    else:
        group.recv(data, 0, tag=1)


@pytest.mark.parametrize("nbytes", [1, 9000])
def test_sends_that_timed_out_cannot_pile_up(ranks, path, nbytes):
    ranks(2).join({"path": path}).run(give_up_often, nbytes)


def flood_a_late_rank(group):
    """More than the receiver's ring holds."""
    parts = [np.full(1000 if tag % 50 == 0 else 64, tag * (group.rank == 0)) for tag in range(3000)]
    if group.rank == 0:
        sends = [group._start_send(part, 1, tag) for tag, part in enumerate(parts)]
        for send in sends:
            group._complete(send)
    else:
        time.sleep(1.5 * support.device().timeout)
        for tag in reversed(range(len(parts))):
            group.recv(parts[tag], 0, tag=tag)
            assert (parts[tag] == tag).all()


@pytest.mark.slow
def test_a_receiver_that_is_later_than_the_grace_only_holds_its_sender_back(ranks, path):
    ranks(2).join({"path": path, "timeout": 2}).run(flood_a_late_rank)


def test_a_group_that_reuses_a_name_cannot_disturb_the_first(tmp_path):
    store = support.FolderStore(tmp_path)
    with softub.open() as device, ThreadPoolExecutor(2) as pool:
        groups = list(pool.map(lambda rank: Group(device, rank, 2, store), range(2)))
        with pytest.raises(softub.Timeout):
            Group(device, 0, 2, store, timeout=0.05)
        # Rank 1 looks at its inbox before the real rank 0 next writes there.
        assert not (early := groups[1]._start("barrier")).wait(0.05)
        groups[0].barrier()
        assert early.wait()
        assert early.error is None
        list(pool.map(still_works, groups))
        assert groups[0].timeout > device.timeout


@pytest.mark.parametrize(("version", "words"), [(2, "an older"), (99, "a newer")])
def test_ranks_of_different_versions_refuse_each_other(tmp_path, version, words):
    store, key = support.FolderStore(tmp_path), "softub/collectives/world/1"
    with softub.open() as device:
        store.set(key, device._key.seal(key, json.dumps({"version": version})).encode())
        with pytest.raises(Mismatch, match=f"rank 1 has {words} version of softub"):
            Group(device, 0, 2, store)
        assert device.counters()["registered_bytes"] == 0


def close_under_waiters(group):
    group.timeout = 0.05
    with pytest.raises(softub.Timeout):
        group.recv(bytearray(1), 1)
    group.timeout = None
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(group.recv, bytearray(1), 1, tag=tag) for tag in range(2)]
        started = [group._start("barrier") for _ in range(2)]
        calls.append(pool.submit(group.barrier))
        time.sleep(0.05)
        group.close()
        assert [type(call.exception()) for call in calls] == [softub.Closed] * 3
        assert [each.wait() and type(each.error) for each in started] == [softub.Closed] * 2
    assert support.device().counters()["registered_bytes"] == 0


def test_closing_wakes_other_threads(ranks):
    group = ranks(2).join()
    group.start(close_under_waiters, on=[0])
    group.processes[0].result()


def test_bad_arguments(tmp_path):
    store, data = support.FolderStore(tmp_path), np.ones((4, 4), "i4")
    with softub.open() as device, Group(device, 0, 1, store) as group:
        for kind, words, call in [
            (ValueError, "size must be", lambda: Group(device, 0, 0, store)),
            (ValueError, "rank must be", lambda: Group(device, 2, 2, store)),
            (ValueError, "shape must be", lambda: Group(device, 0, 2, store, shape=(2, 2))),
            (ValueError, "algorithm must", lambda: Group(device, 0, 1, store, algorithm="tree")),
            (Mismatch, "its size is 1", lambda: Group(device, 1, 2, store)),
            (ValueError, "op must be", lambda: group.all_reduce(data, "mean")),
            (TypeError, "for numbers", lambda: group.all_reduce(data > 0, "average")),
            (TypeError, "pass an array", lambda: group.all_reduce(bytearray(8))),
            (ValueError, "C order", lambda: group.all_reduce(data.T)),
            (ValueError, "C order", lambda: group.reduce(data.T, 0)),
            (ValueError, "C order", lambda: group.broadcast(data[::2], 0)),
            (ValueError, "C order", lambda: group.send(data.T, 0)),
            (ValueError, "C order", lambda: group.recv(data.T, 0)),
            *[
                (ValueError, "C order", functools.partial(call, *pair, *root))
                for pair in ((data.T, data + 1), (data + 1, data.T))
                for call, *root in (
                    [group.all_gather],
                    [group.reduce_scatter],
                    [group.all_to_all],
                    [group.gather, 0],
                    [group.scatter, 0],
                )
            ],
            (TypeError, "read-only", lambda: group.all_gather(b"ab", b"ab")),
            (TypeError, "expected a buffer", lambda: group.all_reduce([1, 2])),
            (ValueError, "root must be", lambda: group.broadcast(data, 1)),
            (ValueError, "out must hold", lambda: group.all_gather(data[1:], data)),
            (ValueError, "add up to 4", lambda: group.all_to_all(data + 1, data, data_splits=[3])),
            (ValueError, "in place", lambda: group.all_to_all(data, data)),
            (ValueError, "itself", lambda: group.send(data, 0)),
        ]:
            with pytest.raises(kind, match=words):
                call()
        still_works(group)
    with softub.sim.start(CLOS) as fabric, pytest.raises(ValueError, match="virtual time"):
        Group(fabric.open("host0"), 0, 1, store)
