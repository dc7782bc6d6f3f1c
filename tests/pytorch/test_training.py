"""What torch builds on a process group."""

import pytest
from support.torch_ranks import import_torch

torch = import_torch()
dist = torch.distributed


def assert_same_losses(ours, theirs):
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours[-1] < ours[0] / 2


def with_ddp():
    from support.torch_training import DistributedDataParallel, make_model, train, train_ddp
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    expected = train_ddp(dist.new_group(backend="gloo"))
    for option in ("find_unused_parameters", "gradient_as_bucket_view", "static_graph"):
        assert_same_losses(train_ddp(**{option: True}), expected)

    model = DistributedDataParallel(make_model())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    assert train(model) == pytest.approx(expected, rel=0.02)

    model = DistributedDataParallel(make_model(), bucket_cap_mb=0.01)
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    assert train(model)[-1] < expected[0] / 2
    dist.all_gather_object(weights := [None] * 3, model.module[3].weight.tolist())
    assert weights[0] == weights[1] == weights[2]


def test_ddp_with_its_options_and_hooks(world):
    world.run(with_ddp)


def with_fsdp():
    from support.torch_training import make_model, train, train_ddp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    expected = train_ddp(dist.new_group(backend="gloo"))
    for shape in ((3,), (1, 3), (3, 1)):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copy", "shard")[-len(shape) :])
        assert {group.name() for group in mesh.get_all_groups()} == {"ub"}
        model = make_model()
        for module in (model[0], model[3], model):
            fully_shard(module, mesh=mesh)
        assert_same_losses(train(model), expected)


def test_fsdp2_has_the_losses_of_ddp_on_gloo(either_world):
    either_world.run(with_fsdp)


def with_dtensor():
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (3,))
    torch.manual_seed(0)
    a, b = torch.randn(7, 11), torch.randn(11, 5)
    left = distribute_tensor(a * (dist.get_rank() + 1), mesh, [Shard(1)])
    partial = left @ distribute_tensor(b, mesh, [Shard(0)])
    for placement in (Replicate(), Shard(0), Shard(1)):
        torch.testing.assert_close(partial.redistribute(mesh, [placement]).full_tensor(), a @ b)
    assert torch.equal(left.redistribute(mesh, [Shard(0)]).full_tensor(), a)
    with pytest.raises(TypeError, match="a DTensor has no memory of its own"):
        dist.all_reduce(left)

    mine = torch.arange(3.0) + 10 * dist.get_rank()
    pending = functional.all_to_all_single(mine, None, None, mesh)
    dist.all_reduce(pending)
    assert pending.tolist() == [3, 33, 63]
    assert functional.broadcast(mine, 1, mesh).tolist() == [10, 11, 12]


def test_dtensor_and_functional_collectives(world):
    world.run(with_dtensor)


def with_uneven_inputs():
    from support.torch_training import DistributedDataParallel, make_model, train
    from torch.distributed.algorithms import Join
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def run(group):
        model = DistributedDataParallel(make_model(), process_group=group)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, group, lr=0.02)
        with Join([model, optimizer]):
            train(model, 2 + dist.get_rank(), optimizer)
        return list(model.parameters())

    torch.testing.assert_close(run(dist.group.WORLD), run(dist.new_group(backend="gloo")))


def test_zero_with_ranks_that_finish_early(world):
    world.run(with_uneven_inputs)


def in_a_pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    torch.manual_seed(0)
    me, layers = dist.get_rank(), [torch.nn.Linear(5, 5) for _ in range(3)]
    inputs, targets = torch.randn(2, 8, 5)
    loss = torch.nn.MSELoss()
    whole = loss(torch.nn.Sequential(*layers)(inputs), targets)
    (expected,) = torch.autograd.grad(whole, layers[me].weight)
    stage = PipelineStage(layers[me], me, 3, torch.device("cpu"))
    Schedule1F1B(stage, 4, loss).step(*[inputs][: me == 0], target=targets if me == 2 else None)
    torch.testing.assert_close(layers[me].weight.grad, expected)


@pytest.mark.skipif(torch.__version__ < (2, 10), reason="its first message aborts gloo too")
def test_a_pipeline_has_the_gradients_of_one_process(world):
    world.run(in_a_pipeline)
