"""Ranks that die, stall or never come."""

import os
import time
from datetime import timedelta
from unittest import mock

import pytest
from support import torch_ranks
from support.torch_ranks import Ranks, import_torch

import softub

torch = import_torch()
dist = torch.distributed

kept = {}


def prepare():
    from support.torch_training import DistributedDataParallel

    model = DistributedDataParallel(torch.nn.Linear(3, 3), process_group=dist.new_group())
    kept["model"], kept["loss"] = model, model(torch.ones(1, 3)).sum()
    kept["pairs"] = dist.new_group()
    if dist.get_rank() < 2:
        kept["pending"] = dist.irecv(torch.ones(1), 2, kept["pairs"])


def survive():
    with pytest.raises(softub.PeerLost, match="rank 2") as caught:
        dist.all_reduce(torch.ones(100_000))
    assert isinstance(caught.value, dist.DistBackendError)
    with pytest.raises(RuntimeError, match=r"PeerLost.*rank 2"):
        kept["loss"].backward()
    with pytest.raises(softub.PeerLost, match="rank 2"):
        kept["pending"].wait()
    with pytest.raises(softub.PeerLost):
        dist.barrier()


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_killed_rank_makes_the_others_raise(trio, spawn, tmp_path, path):
    survivors, victim = trio.first(2), spawn()
    ranks = Ranks([*survivors, victim])
    # Waiting this out would be a Timeout, and longer than the test may take.
    ranks.begin(str(tmp_path), 600, SOFTUB_PATH=path, SOFTUB_TIMEOUT="2")
    ranks.results()
    ranks.run(prepare)
    survivors.start(survive)
    time.sleep(0.2)
    victim.kill()
    try:
        survivors.results()
    finally:
        survivors.end()


def wait_in_vain():
    group = dist.new_group(timeout=timedelta(seconds=2))
    if dist.get_rank() < 2:
        with pytest.raises(softub.Timeout, match="rank"):
            dist.barrier(group)
    dist.barrier()


def test_a_rank_that_never_calls_is_a_timeout_in_that_group_only(world):
    world.run(wait_in_vain)


def abort_while_waiting():
    work = dist.irecv(torch.ones(1), (dist.get_rank() + 1) % 3)
    dist.barrier()
    dist.distributed_c10d._abort_process_group()
    with pytest.raises((softub.Closed, softub.PeerLost)):
        work.wait()


def test_abort_ends_what_is_pending(world):
    world.run(abort_while_waiting)


def test_ranks_that_never_join_are_named(trio, tmp_path):
    with pytest.raises(softub.Timeout, match=r"ranks \[1, 2\] have not joined after 0.2 s"):
        trio[0].call(torch_ranks._begin, str(tmp_path), 0, 3, 0.2, {})
    trio[0].call(forget_the_attempt)


def forget_the_attempt():
    dist.distributed_c10d._world.group_count = 0


def test_a_bad_setting_on_one_rank_is_told_to_all(trio, tmp_path):
    for rank, settings in enumerate([{}, {"SOFTUB_PATH": "scenic"}, {}]):
        trio[rank].start(torch_ranks._begin, str(tmp_path), rank, 3, 60, settings)
    for rank in range(3):
        with pytest.raises(softub.InvalidSetting, match="scenic") as caught:
            trio[rank].result()
        assert str(caught.value).startswith("on rank 1") == (rank != 1)
    trio.run(forget_the_attempt)


def with_own_timeouts():
    me, group = dist.get_rank(), dist.new_group()
    if me == 0:
        with pytest.raises(softub.Timeout, match="barrier: not done after"):
            group.barrier(timeout=timedelta(seconds=0.05)).wait()
    dist.barrier()
    if me != 0:
        dist.barrier(group)
    dist.barrier(group)

    group.set_timeout(timedelta(seconds=0.1))
    time.sleep(0.5 * (me == 0))
    group.barrier(timeout=timedelta(seconds=60)).wait()
    if me == 0:
        with pytest.raises(softub.Timeout, match=r"waiting for 0\.1 s"):
            dist.barrier(group)
    dist.barrier()


def test_a_call_may_have_a_shorter_or_a_longer_timeout_than_its_group(world):
    world.run(with_own_timeouts)


def refuse_accelerators():
    # No accelerator is needed for a tensor that has a device and no memory.
    class Elsewhere(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *arguments: NotImplemented)

    torch.utils.rename_privateuse1_backend("npu")
    for device in ("cuda:0", "npu:0"):
        with mock.patch("torch.cuda._lazy_init"):
            away = torch.Tensor._make_wrapper_subclass(Elsewhere, [3], device=device)
        for call in (
            dist.all_reduce,
            lambda tensor: dist.irecv(tensor),
            lambda tensor: dist.all_gather_single(torch.ones(3), tensor),
        ):
            with pytest.raises(TypeError, match=f"host memory only.* on {device}; use tensor.cpu"):
                call(away)


def test_a_cuda_or_npu_tensor_is_refused(spawn, tmp_path):
    (alone := spawn()).call(torch_ranks._begin, str(tmp_path), 0, 1, 60, {})
    alone.call(refuse_accelerators)


def overfill():
    from softub.collectives import _offload, _pairs
    from softub.torch import _work

    me, data, group = dist.get_rank(), torch.zeros(1), dist.new_group()
    works = []
    if me == 0:
        with mock.patch.object(_pairs, "MAX_PENDING", 3):
            for start, words in ((dist.isend, "3 sends have yet"), (dist.irecv, "3 receives are")):
                works += [start(data, 1, tag=tag) for tag in range(3)]
                with pytest.raises(softub.LimitReached, match=words):
                    start(data, 1, tag=3)
        # One with a timeout of its own waits in Python.
        for module, limit, options in (
            (_offload, "MAX_STARTED", {}),
            (_work, "MAX_WAITING", {"timeout": timedelta(seconds=60)}),
        ):
            with (
                mock.patch.object(module, limit, 4),
                pytest.raises(softub.LimitReached, match="4 are pending"),
            ):
                works.extend(group.barrier(**options) for _ in range(6))
    dist.broadcast(barriers := torch.tensor(len(works) - 6), 0)
    for _ in range(barriers.item() if me else 0):
        dist.barrier(group)
    for tag in range(3 if me == 1 else 0):
        dist.recv(data, 0, tag=tag)
        dist.send(data, 0, tag=tag)
    assert all(work.wait() for work in works)


def test_too_much_pending_work_is_refused_and_the_rest_is_done(world):
    world.run(overfill)


def time_out_then_go_on():
    me, pairs, group = dist.get_rank(), dist.new_group(), dist.new_group()
    pairs.set_timeout(timedelta(seconds=0.05))
    stale, late, summed = torch.ones(1), torch.zeros(1), torch.ones(1)
    if me == 0:
        early = dist.irecv(unhurried := torch.zeros(1), 1, pairs, tag=2)
        (options := dist.AllreduceOptions()).timeout = timedelta(seconds=0.05)
        for call in (
            lambda: dist.send(stale, 1, pairs),
            lambda: dist.recv(late, 1, pairs, tag=1),
            lambda: dist.irecv(late, 1, pairs, tag=1).get_future().wait(),
            lambda: group.allreduce([summed], options).wait(),
        ):
            with pytest.raises(RuntimeError, match=r"waiting for 0\.05 s"):
                call()
    dist.barrier()
    pairs.set_timeout(timedelta(seconds=60))
    if me == 0:
        dist.send(stale + 1, 1, pairs)
        dist.recv(again := torch.zeros(1), 1, pairs, tag=1)
        early.wait()
        assert [each.item() for each in (late, again, unhurried)] == [0, 2, 2]
    else:
        if me == 1:
            dist.recv(stale, 0, pairs)
            dist.send(stale, 0, pairs, tag=1)
            dist.send(stale, 0, pairs, tag=2)
        with pytest.raises((softub.Timeout, softub.PeerLost)):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()
    assert summed.item() == 1


def test_what_has_timed_out_never_lands(either_world):
    either_world.run(time_out_then_go_on)


def graces():
    def grace():
        return softub.torch._devices._open[None].timeout

    found = [grace()]
    group = dist.new_group(timeout=timedelta(hours=1))
    found.append(grace())
    group.set_timeout(timedelta(days=365))
    return [*found, grace()]


def test_the_grace_outlasts_every_timeout_unless_it_is_set(trio):
    with trio.group(1800):
        assert trio.run(graces)[0] == [1810, 3610, 86_400]
    with trio.group(1800, SOFTUB_TIMEOUT="20"):
        assert trio.run(graces)[0] == [20] * 3


def pass_around():
    me = dist.get_rank()
    work = dist.isend(torch.full([9000], me), (me + 1) % 3)
    dist.recv(data := torch.zeros(9000, dtype=int), (me - 1) % 3)
    dist.all_reduce(data, async_op=True).wait(timedelta(seconds=2))
    work.wait()
    assert data.unique().tolist() == [3]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_job_that_is_suspended_for_longer_than_its_timeout_goes_on(trio, tmp_path, path):
    """Rank 2 is behind, so the others are waiting for it when they stop."""
    with trio.group():  # so that each has imported torch
        pass
    for start in (
        lambda: trio.begin(tmp_path, 2, SOFTUB_PATH=path),
        lambda: trio.start(pass_around),
    ):
        trio[2].stop()
        start()
        time.sleep(0.3)
        trio[0].stop()
        trio[1].stop()
        time.sleep(2.2)
        for process in trio.processes:
            process.resume()
            time.sleep(0.2)
        trio.results()
    trio.end()


def in_a_forked_worker():
    dist.barrier(async_op=True).wait()  # so that its queue has a thread, which the child lacks
    if (child := os.fork()) == 0:
        status = 1
        try:
            with pytest.raises(softub.Closed, match="inherited through fork"):
                dist.barrier(async_op=True).wait(timedelta(seconds=5))
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()


def test_a_forked_worker_is_refused_and_the_group_goes_on(world):
    world.run(in_a_forked_worker)
