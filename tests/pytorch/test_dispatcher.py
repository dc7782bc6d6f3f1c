"""What watches or replaces a call on gloo does so on "ub", and torch's other forms of a call."""

import gc
import itertools
from datetime import timedelta

import pytest
from support.torch_ranks import import_torch

import softub

torch = import_torch()
dist = torch.distributed
Op = dist.ReduceOp

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402


def on_both(function):
    """It must return the same on "ub" and on gloo."""
    ours, theirs = function(dist.group.WORLD), function(dist.new_group(backend="gloo"))
    assert plain(ours) == plain(theirs)
    return ours


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.layout, value.dtype, value.to_dense().tolist()
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def mine(n, salt=0):
    return torch.arange(float(n)) + 10 * dist.get_rank() + 100 * salt


def every_call(group):
    me = dist.get_rank()
    three, out = (lambda: [mine(2, n) for n in range(3)]), []

    def kept(value):
        out.append(value)
        return value

    dist.all_reduce(kept(mine(2)), Op.MAX, group)
    dist.reduce(kept(mine(2)) if me == 1 else mine(2), 1, group=group)
    dist.broadcast(kept(mine(2)), 2, group)
    dist.all_gather(kept(three()), mine(2), group)
    dist.gather(mine(2), kept(three()) if me == 1 else None, 1, group)
    dist.scatter(kept(mine(2)), three() if me == 2 else None, 2, group)
    dist.all_to_all_single(kept(mine(3 * me)), mine(3), [me] * 3, [0, 1, 2], group)
    group._allgather_base(kept(mine(6)), mine(2)).wait()
    group._reduce_scatter_base(kept(mine(2)), mine(6)).wait()
    group.alltoall_base(kept(mine(3)), mine(3), [], []).wait()
    group.allreduce_coalesced(kept(three())).wait()
    group.allgather_into_tensor_coalesced([kept(mine(6))], [mine(2)]).wait()
    group.reduce_scatter_tensor_coalesced([kept(mine(2))], [mine(6)]).wait()
    sent = dist.isend(mine(2), (me + 1) % 3, group, tag=5)
    dist.recv(kept(mine(2)), (me - 1) % 3, group, tag=5)
    sent.wait()
    dist.barrier(group)
    return out


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "c10d":
            self.seen.append(str(operator))
        return operator(*arguments, **keywords or {})


def under_a_mode():
    def watched(group):
        with Watch() as watch:
            out = every_call(group)
            sent = dist.isend(mine(1), (dist.get_rank() + 1) % 3, group)
            source = dist.recv(mine(1), group=group)
            sent.wait()
            work = dist.all_reduce(mine(2), group=group, async_op=True)
        return out, source, watch.seen, work.wait(), work.is_completed(), work.result()

    assert len(on_both(watched)[2]) == 19
    with Watch():
        dist.all_reduce(data := torch.ones(1), dist._make_nccl_premul_sum(0.5))
    assert data.item() == 1.5


def test_a_dispatch_mode_sees_every_call(world):
    world.run(under_a_mode)


def without_memory():
    import torch.distributed._tools.fake_collectives
    from torch._subclasses.fake_tensor import FakeTensorMode

    # On one rank only, so anything that reached the others would be found out.
    if dist.get_rank() == 0:
        with FakeTensorMode():
            fake = torch.empty(3)
            dist.all_reduce(fake)
            dist.all_gather([torch.empty(3) for _ in range(3)], fake)
            dist.send(fake, 1)
        dist.broadcast(fake, 0)
        dist.all_reduce(torch.empty(3, device="meta"))
    dist.all_reduce(data := torch.ones(1))
    assert data.item() == 3


def test_fake_and_meta_tensors_move_nothing(world):
    world.run(without_memory)


def with_subclasses():
    from torch.testing._internal.two_tensor import TwoTensor

    class Loud(torch.Tensor):
        pass

    def reduced(group):
        dist.all_reduce(loud := mine(2).as_subclass(Loud), group=group)
        two = TwoTensor(mine(2), mine(2, 1))
        two = torch.ops._c10d_functional.all_reduce(two, "sum", group.group_name)
        two = torch.ops._c10d_functional.wait_tensor(two)
        return loud, two.a, two.b

    on_both(reduced)


def test_tensor_subclasses(world):
    world.run(with_subclasses)


def by_operator():
    def called(group):
        functional, name = torch.ops._c10d_functional, group.group_name
        whole = functional.all_gather_into_tensor_out(mine(2), 3, name, out=torch.empty(6))
        part = functional.reduce_scatter_tensor(mine(6), "sum", 3, name)
        (data,), work = torch.ops.c10d.broadcast_([mine(2)], group.boxed(), 1, 0)
        again = dist.all_reduce(more := mine(2), group=group, async_op=True).boxed()
        gc.collect()
        for each in (work, again):
            dist.Work.unbox(each).wait()
        return functional.wait_tensor(whole), functional.wait_tensor(part), data, more

    on_both(called)


def test_torchs_operators_find_the_group(world):
    world.run(by_operator)


def compiled():
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.nn import functional as differentiable

    def run(group):
        def step(data):
            dist.all_reduce(doubled := data * 2, group=group)
            return functional.all_gather_tensor(doubled + data, 0, group) + 1

        torch._dynamo.reset()
        result = torch.compile(step, backend="aot_eager", fullgraph=True)(mine(2))
        leaf = mine(2).requires_grad_()
        differentiable.all_reduce(leaf * leaf, group=group).sum().backward()
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(pending := mine(2), group=group, async_op=True)
            functional.wait_tensor(pending)
        return result, leaf.grad, pending

    on_both(run)


def test_compile_and_autograd(world):
    world.run(compiled)


def profiled():
    def events(group):
        with torch.profiler.profile(record_shapes=True) as profile:
            out = every_call(group)
        found = [(each.name, each.input_shapes) for each in profile.events()]
        return out, sorted(name for name, _ in found if name.startswith("c10d::")), found

    (*ours, found), (*theirs, _) = events(dist.group.WORLD), events(dist.new_group(backend="gloo"))
    assert plain(ours) == plain(theirs)
    for action in ("all_reduce", "broadcast", "all_gather", "send", "recv"):
        assert (f"ub:{action}", [[2]]) in found


def test_the_profiler_shows_every_call(world):
    world.run(profiled)


def in_other_forms():
    def forms(group):
        me, out = dist.get_rank(), [mine(2) for _ in range(5)]
        works = [
            group.broadcast(out[0], root=1),
            group.allreduce(out[1], op=Op.MAX),
            group.allreduce([out[2]], Op.MIN),
            group.allreduce(tensors=[out[3]], opts=dist.AllreduceOptions()),
            group.allgather(parts := [mine(2) for _ in range(3)], mine(2)),
            group.scatter(out[4], [mine(2, n) for n in range(3) if me == 0], 0),
            group.barrier(timeout=timedelta(seconds=60)),
            group.barrier(),
            group.allreduce(several := [mine(2), mine(2, 1)]),
            group.allreduce(least := [mine(2), mine(2)], Op.MIN),
            group.allgather(
                lists := [[mine(2) for _ in range(6)] for _ in "ab"], [mine(2), mine(2, 1)]
            ),
        ]
        assert all(work.wait() and work.is_completed() for work in works)
        (options := dist.BroadcastOptions()).rootRank, options.rootTensor = 2, 1
        group.broadcast(copies := [mine(2), mine(2, 1)], options).wait()
        return out, parts, several, least, lists, copies

    on_both(forms)


def test_short_forms_and_several_tensors_from_each_rank(world):
    world.run(in_other_forms)


def with_sparse_tensors():
    from softub.collectives import Mismatch

    me = dist.get_rank()

    def summed(group):
        out = []
        for dtype, dimensions in itertools.product((torch.float32, torch.int64), (1, 2)):
            # Rank 0 has no entries, and rank 2 has one twice.
            at = torch.tensor([[1, 3, 1], [0, 1, 0]])[:dimensions, : me + (me == 2)]
            values = torch.ones([at.shape[1], 2][: 3 - dimensions], dtype=dtype) * (me + 1)
            data = torch.sparse_coo_tensor(at, values, [4, 2])
            work = dist.all_reduce(data, group=group, async_op=True)
            out += [work.get_future().wait()[0], data, data.is_coalesced(), data._nnz()]
        return out

    assert on_both(summed)[1].to_dense().tolist() == [[0, 0], [8, 8], [0, 0], [3, 3]]
    with pytest.raises(Mismatch, match=r"\[2\] with 1 sparse.*rank 1.*\[3\] with 1 sparse"):
        dist.all_reduce(torch.ones(2 + me).to_sparse())
    with pytest.raises(ValueError, match="only be summed"):
        dist.all_reduce(torch.ones(2).to_sparse(), Op.MAX)


def test_sparse_tensors_are_summed(world):
    world.run(with_sparse_tensors)


def with_ddp():
    from torch.nn.parallel import DistributedDataParallel

    def trained(group):
        out = []
        for sparse, divide in ((True, True), (False, False)):
            torch.manual_seed(0)
            model = torch.nn.Embedding(4, 2, sparse=sparse)
            model = DistributedDataParallel(model, process_group=group)
            with model.join(divide_by_initial_world_size=divide, enable=not sparse):
                for _ in range(2 if sparse else 1 + dist.get_rank()):
                    model.zero_grad()
                    model(torch.tensor([dist.get_rank(), 3])).sum().mul(6).backward()
                    out.append(model.module.weight.grad.clone())
        for hook in (dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS):
            model = DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
            model._register_builtin_comm_hook(hook)
            model(3 * mine(2)).sum().backward()
            out.append(model.module.weight.grad)
        return out

    on_both(trained)


def test_ddp_joins_and_takes_sparse_gradients_and_hooks_in_cpp(world):
    world.run(with_ddp)


def mixed():
    for backend in ("cpu:ub,cuda:gloo", "cuda:gloo,cpu:ub", "xpu:gloo,cpu:ub,cuda:gloo"):
        group = dist.new_group(backend=backend)
        wanted = {part.split(":")[0] for part in backend.split(",")}
        assert {device.type for device in group._device_types} == wanted
        assert dist.distributed_c10d._resolve_process_group(group.group_name) is group
        dist.all_reduce(data := torch.ones(1), group=group)
        # With no GPU here, its backend is shown to work on host memory.
        other = group._get_backend(torch.device("cuda"))
        other.allreduce([data]).wait()
        assert (other.name(), data.item()) == ("gloo", 9)
        assert group._get_backend(torch.device("cpu")).name() == "ub"
        dist.destroy_process_group(group)
    assert list(dist.distributed_c10d._world.pg_map) == [dist.group.WORLD]
    with pytest.raises(ValueError, match="was asked to serve cuda"):
        dist.new_group(backend="cpu:gloo,cuda:ub")


def test_a_group_may_have_other_backends_for_other_devices(world):
    world.run(mixed)


def with_timeouts():
    me, group = dist.get_rank(), dist.new_group()
    group.monitored_barrier(timedelta(seconds=60))
    # Rank 0 gives up before the others come, and they learn of it.
    if me:
        dist.barrier()
    with pytest.raises(softub.Timeout, match="Ranks 1, 2 failed to pass monitoredBarrier in 50 ms"):
        group.monitored_barrier(timedelta(seconds=0.05), wait_all_ranks=True)
    if not me:
        dist.barrier()
    dist.barrier(group)
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(timedelta(seconds=0.1), group)
    if me == 0:
        with pytest.raises(softub.Timeout, match=r"waiting for 0\.1 s"):
            dist.barrier(group)
    dist.barrier()


def test_torch_sets_the_timeout_and_a_monitored_barrier_names_who_is_late(world):
    world.run(with_timeouts)


def in_new_forms():
    def called(group):
        seen = []
        group.register_pre_hook(1, lambda call: seen.append(str(call.name)))
        dist.all_reduce(data := mine(2), group=group)
        group.unregister_pre_hook(1)
        dist.monitored_barrier(group)
        return data, seen

    assert len(on_both(called)[1]) == 1


@pytest.mark.skipif(torch.__version__ < (2, 14), reason="these are new in torch 2.14")
def test_a_groups_hooks_and_torchs_monitored_barrier(world):
    world.run(in_new_forms)
