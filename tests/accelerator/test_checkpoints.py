"""Checkpoints of CUDA tensors. support/gpu_tensors.py says what the stand-in's cannot show."""

import math
from dataclasses import replace

import pytest
from support import cuda, standin
from support.torch_ranks import import_torch

import softub
from softub.memory import Pool

torch = pytest.importorskip("torch") if cuda.REAL else import_torch()

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from support.gpu_tensors import fill_late, side_stream, to_gpu  # noqa: E402

from softub.torch import Checkpoints  # noqa: E402
from softub.torch._checkpoint import _reader, _writer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@pytest.fixture
def pool(pool_apart, request):
    with softub.open(path=getattr(request, "param", None)) as device, Pool(device) as pool:
        pool.lend("128MiB")
        yield pool


@pytest.fixture
def series(pool):
    with Checkpoints("job", pool) as series:
        yield series


def assortment(seed):
    seeded = torch.Generator().manual_seed(seed)

    def random(*shape):
        return torch.rand(shape, generator=seeded) * 100

    dtypes = torch.bfloat16, torch.int8, torch.float8_e4m3fn, torch.complex64
    return {
        **{str(dtype): random(5, 7).to(dtype) for dtype in dtypes},
        "scalar": random(),
        "empty": random(0, 4),
        "rows": random(9, 7)[2:6],
        "columns": random(9, 7)[:, 2:6],
        "transposed": random(5, 7).T,
        "large": random(1_500_001),
    }


def on_gpu(state):
    return {name: to_gpu(tensor) for name, tensor in state.items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert tensor.shape == expected[name].shape, name
        pair = (each.cpu().flatten().clone().view(torch.uint8) for each in (tensor, expected[name]))
        assert torch.equal(*pair), name


@pytest.mark.parametrize("pool", ["direct", "wire"], indirect=True)
def test_tensors_come_back_on_either_kind_of_device(series):
    for step, (source, target) in enumerate([(on_gpu, on_gpu), (on_gpu, dict), (dict, on_gpu)]):
        dcp.save(source(assortment(step)) | {"step": step}, storage_writer=series.writer())
        got = target(assortment(9)) | {"step": None}
        dcp.load(got, storage_reader=series.reader())
        assert got.pop("step") == step
        assert_same(got, assortment(step))


def test_a_load_changes_nothing_beside_its_tensor(series):
    dcp.save({"a": torch.ones(3, 4), "b": torch.ones(3, 8)}, storage_writer=series.writer())
    whole, expected = to_gpu(torch.zeros(8, 8)), torch.zeros(8, 8)
    dcp.load({"a": whole[:3, 2:6], "b": whole[4:7]}, storage_reader=series.reader())
    expected[:3, 2:6] = expected[4:7] = 1
    assert torch.equal(whole.cpu(), expected)


class Shard(dcp.DefaultLoadPlanner):
    """Loads the box of "a" that starts at `corner`, as a rank of another sharding does."""

    def __init__(self, corner):
        super().__init__()
        self.corner = torch.Size(corner)

    def create_local_plan(self):
        wanted = self.state_dict["a"]
        self.state_dict["a"] = torch.empty(self.metadata.state_dict_metadata["a"].size)
        plan = super().create_local_plan()
        self.state_dict["a"] = wanted
        (item,) = plan.items
        return replace(
            plan, items=[replace(item, storage_offsets=self.corner, lengths=wanted.shape)]
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_resharded_load(series, monkeypatch, dtype):
    monkeypatch.setattr(_reader, "_STAGING", 4096)
    whole = torch.rand(60, 50)
    dcp.save({"a": to_gpu(whole)}, storage_writer=series.writer())
    for row, column, shape in (20, 0, (20, 50)), (0, 25, (60, 25)), (7, 3, (40, 11)):
        got = to_gpu(torch.zeros(shape, dtype=dtype))
        dcp.load({"a": got}, storage_reader=series.reader(), planner=Shard([row, column]))
        assert torch.equal(got.cpu(), whole[row:, column:][: shape[0], : shape[1]].to(dtype))


@pytest.mark.parametrize("name", ["large", "transposed"])
def test_a_save_and_a_load_come_after_the_callers_stream(series, name):
    expected = {name: assortment(1)[name]}
    state, values, junk = (on_gpu({name: assortment(seed)[name]}) for seed in (0, 1, 2))
    # What happens only once may wait for every stream, which would hide a missing wait.
    dcp.save(state, storage_writer=series.writer())
    with side_stream():
        fill_late(state[name], values[name])
        dcp.save(state, storage_writer=series.writer())
        fill_late(state[name], junk[name])
        dcp.load(state, storage_reader=series.reader())
    assert_same(state, expected)


def test_the_disk_copy_is_written_a_few_tensors_at_a_time(pool, tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "_GPU_BYTES_PER_FILE", 2000)
    series = Checkpoints("job", pool, folder=tmp_path / "saves")

    def state(seed):
        seeded = torch.Generator().manual_seed(seed)
        lengths = {"a": 250, "b": 250, "c": 250, "d": 900, "e": 100, "f": 100}
        return {name: torch.rand(length, generator=seeded) for name, length in lengths.items()}

    for source, files in (dict, 1), (on_gpu, 4):
        dcp.save(source(state(files)) | {"step": 1}, storage_writer=series.writer())
        assert len([*series.list()[-1].path.glob("*.distcp")]) == files
    dcp.load(got := state(0), checkpoint_id=series.list()[-1].path)
    assert_same(got, state(4))

    for region in pool.describe()["regions"]:
        pool.delete(region["name"])
    dcp.load(got := on_gpu(state(0)), storage_reader=series.reader())
    assert_same(got, state(4))


@pytest.mark.standin_only
def test_contiguous_tensors_move_straight_between_the_gpu_and_the_pool(series):
    state = on_gpu({name: torch.rand(1 << 18) for name in "abc"})
    with standin.counting() as done:
        dcp.save(state, storage_writer=series.writer())
        dcp.load(state, storage_reader=series.reader())
    moved = {name: count for name, count in done.items() if "_to_" in name and "bytes" in name}
    assert moved == {"device_to_registered_bytes": 3 << 20, "registered_to_device_bytes": 3 << 20}


@pytest.mark.real_gpu
def test_async_save_takes_the_state_as_it_was(series):
    state, values = on_gpu(assortment(0)), on_gpu(assortment(1))
    with side_stream():
        torch.cuda._sleep(200_000_000)
        for name, tensor in state.items():
            tensor.copy_(values[name])
        saving = dcp.async_save(state, storage_writer=series.writer())
        state["large"].zero_()
    saving.result()
    dcp.load(got := on_gpu(assortment(2)), storage_reader=series.reader())
    assert_same(got, assortment(1))


@pytest.mark.real_gpu
def test_lazy_conjugates_and_parameters(series):
    def state(seed):
        torch.manual_seed(seed)
        return {
            "conjugate": torch.rand(5, 7, dtype=torch.complex64, device="cuda").conj(),
            "weight": torch.nn.Parameter(torch.rand(5, 7, device="cuda")),
        }

    dcp.save(state(1), storage_writer=series.writer())
    dcp.load(got := state(2), storage_reader=series.reader())
    assert all(torch.equal(got[name], tensor) for name, tensor in state(1).items())


def train_and_resume(folder):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    def build(seed):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(33, 65), torch.nn.ReLU(), torch.nn.Linear(65, 3)
        model = fully_shard(torch.nn.Sequential(*layers).cuda(), mesh=mesh)
        return model, torch.optim.Adam(model.parameters(), lr=0.01)

    def step(model, optimizer):
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        return loss.item()

    torch.cuda.set_device(0)
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{folder}/store", rank=0, world_size=1)
    mesh, batch = init_device_mesh("cuda", (1,)), torch.rand(8, 33, device="cuda")
    with Checkpoints("job", folder=f"{folder}/saves") as series:
        for save in dcp.save, lambda *args, **options: dcp.async_save(*args, **options).result():
            first, second = build(1), build(2)
            step(*first)
            weights, moments = get_state_dict(*first)
            assert all(isinstance(each, DTensor) and each.is_cuda for each in weights.values())
            save({"weights": weights, "moments": moments}, storage_writer=series.writer())

            state = dict(zip(["weights", "moments"], get_state_dict(*second), strict=True))
            dcp.load(state, storage_reader=series.reader())
            set_state_dict(
                *second, model_state_dict=state["weights"], optim_state_dict=state["moments"]
            )
            # The second step's loss depends on the optimizer's state.
            for _ in range(2):
                assert math.isclose(step(*first), step(*second), rel_tol=1e-6)
    dist.destroy_process_group()


@pytest.mark.real_gpu
def test_fsdp_resumes_from_a_checkpoint(pool, tmp_path, monkeypatch, spawn):
    for backend in "GLOO", "NCCL":
        monkeypatch.setenv(f"{backend}_SOCKET_IFNAME", "lo")
    spawn().call(train_and_resume, str(tmp_path))
