"""torch.distributed.checkpoint on a real pool, with real lenders."""

import itertools
import json
import os
import signal
import struct
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
from support import keepers, pools
from support.manual import examples
from support.processes import Process, stop
from support.torch_ranks import Ranks, import_torch

import softub
from softub.memory import Pool, Region

torch = import_torch()

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402

from softub.torch import CheckpointLost, CheckpointNotFound, Checkpoints  # noqa: E402
from softub.torch._checkpoint._ledger import Ledger  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@pytest.fixture(scope="module")
def lent(tmp_path_factory):
    store = str(tmp_path_factory.mktemp("pool") / "pool.db")
    with (
        mock.patch.dict(os.environ, SOFTUB_POOL_STORE=store),
        keepers.private_keepers(),
        Pool() as pool,
    ):
        pool.lend("96MiB", "a")
        yield pool


@pytest.fixture
def pool(lent):
    yield lent
    for name in regions(lent):
        lent.delete(name)


@pytest.fixture
def series(pool):
    with Checkpoints("job", pool) as series:
        yield series


def regions(pool):
    return sorted(each["name"] for each in pool.describe()["regions"])


def ids(series):
    return [each.id for each in series.list()]


def state(step, length=100_003):
    seeded = torch.Generator().manual_seed(step)
    return {"step": step, **{name: torch.rand(length, generator=seeded) for name in "abc"}}


def save(series, step, length=100_003, **options):
    dcp.save(state(step, length), storage_writer=series.writer(step), **options)


def loaded_step(reader, length=100_003, **options):
    """Which step it holds, once every byte is seen to be that step's."""
    dcp.load(got := state(0, length), storage_reader=reader, **options)
    torch.testing.assert_close(got, state(got["step"], length), rtol=0, atol=0)
    return got["step"]


def assortment(fill):
    matrix = fill(torch.arange(35.0).view(5, 7))
    dtypes = torch.bfloat16, torch.float64, torch.int8, torch.bool, torch.float8_e4m3fn
    return {
        **{str(dtype): matrix.to(dtype) for dtype in dtypes},
        "scalar": fill(torch.tensor(3)),
        "empty": torch.empty(0, 4),
        "transposed": matrix.clone().T,
        "conjugate": (matrix * 1j).conj(),
        "weight": torch.nn.Parameter(matrix.clone()),
        # It crosses a stripe of the region, and is too long to be staged at once.
        "large": fill(torch.arange(9_000_000, dtype=torch.int32)).view(3000, 3000).T,
        "nested": {"note": fill("ünïcode"), "rates": [fill(0.5)]},
    }


def test_every_kind_of_value_comes_back(series):
    dcp.save(assortment(lambda value: value), storage_writer=series.writer())
    dcp.load(got := assortment(lambda value: value * 0), storage_reader=series.reader())
    expected = assortment(lambda value: value)
    assert got.pop("nested") == expected.pop("nested")
    torch.testing.assert_close(got, expected, rtol=0, atol=0)

    dcp.load(wider := {"torch.int8": torch.zeros(5, 7)}, storage_reader=series.reader())
    assert torch.equal(wider["torch.int8"], expected["weight"])
    (listed,) = series.list()
    assert (listed.id, listed.in_pool, listed.path) == ("1", True, None)
    assert 36_000_000 < listed.nbytes < 36_010_000


@pytest.mark.parametrize("place", ["pool", "folder"])
def test_a_tensor_that_was_saved_or_loaded_can_still_be_freed(pool, tmp_path, place):
    series = Checkpoints("job", pool, folder=tmp_path if place == "folder" else None)
    saved = {"a": torch.ones(9), "b": torch.arange(6.0).view(2, 3).T}
    dcp.save(saved, storage_writer=series.writer())
    dcp.async_save(saved, storage_writer=series.writer()).result()
    for name in regions(pool) if place == "folder" else ():
        pool.delete(name)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
    dcp.load(loaded, storage_reader=series.reader())
    assert all(torch.equal(loaded[name], saved[name]) for name in saved)
    for tensor in (*saved.values(), *loaded.values()):
        tensor.untyped_storage().resize_(0)
        assert tensor.untyped_storage().nbytes() == 0


def test_a_directory_that_knows_no_lender_is_not_taken_for_a_new_series(tmp_path):
    with Pool(store=tmp_path / "emptied.db") as pool:
        with Checkpoints("run", pool) as series, pytest.raises(CheckpointLost, match="no lender"):
            series.list()
        with Checkpoints("run", pool, folder=tmp_path) as series:
            assert series.list() == []


def test_the_example_in_the_manual(lent):
    exec(examples("docs/guides/checkpoints.md")[0], names := {})
    assert names["state"].keys() == {"weight", "bias"}


def test_the_newest_stay_and_are_found_by_id(series, pool):
    with pytest.raises(CheckpointNotFound, match="no whole checkpoint in the pool"):
        series.reader()
    save(Checkpoints("job.2", pool), 7)
    for step in (10, 20, 30):
        save(series, step)
    assert ids(series) == ["20", "30"]
    assert (loaded_step(series.reader()), loaded_step(series.reader(20))) == (30, 20)
    assert loaded_step(series.reader(), checkpoint_id="20") == 20
    with pytest.raises(CheckpointNotFound, match=r"'10' .*there are '20', '30'"):
        series.reader(10)

    for wrong in (None, 30.0):
        with pytest.raises(TypeError, match="id"):
            series.delete(wrong)
    series.delete(30)
    assert loaded_step(series.reader()) == 20
    with pytest.raises(CheckpointNotFound):
        series.delete(30)
    series.clear()
    assert {name.partition("@")[0] for name in regions(pool)} == {"job.2"}


def test_a_planner_that_caches_plans_saves_each_step_apart(series):
    with ExitStack() as stack:
        for name in vars(dcp.SavePlanner):
            if name.startswith("_cached"):
                stack.callback(getattr(dcp.SavePlanner, name).clear)
        for step in (1, 2, 3):
            save(series, step, planner=dcp.DefaultSavePlanner(enable_plan_caching=True))
    assert [loaded_step(series.reader(step)) for step in (2, 3)] == [2, 3]


def test_a_save_that_fails_says_why_and_leaves_nothing(series, pool):
    save(series, 1)
    before = regions(pool)
    for message, values, options in [
        ("PoolExhausted.*softub pool lend", {"a": torch.empty(30_000_000)}, {}),
        ("save of 'a'.*host memory only", {"a": torch.empty(3, device="meta")}, {}),
        ("leave use_collectives on", state(2), {"use_collectives": False}),
    ]:
        with pytest.raises((dcp.CheckpointException, softub.Error), match=message):
            dcp.save(values, storage_writer=series.writer(), **options)
        assert regions(pool) == before
    assert loaded_step(series.reader()) == 1


def test_bad_arguments_are_refused(series, pool):
    for message, call in [
        ("1 to 24 letters", lambda: Checkpoints("runs/1", pool)),
        ("use folder=", lambda: Checkpoints("job", "/tmp")),
        ("keep must be", lambda: Checkpoints("job", pool, keep=0)),
        ("copies must be", lambda: Checkpoints("job", pool, copies=3)),
        ("not a URL", lambda: Checkpoints("job", pool, folder="s3://bucket")),
        ("1 to 256 characters", lambda: series.writer("x" * 257)),
        ("text or an integer", lambda: series.writer(1.5)),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    dcp.save(state(1), storage_writer=series.writer(longest := "🙂" * 256))
    assert ids(series) == [longest]


def test_a_later_format_is_refused_and_left_alone(pool, tmp_path):
    save(series := Checkpoints("job", pool, folder=tmp_path), 1)
    summary, before = series.list()[0].path / "softub.json", regions(pool)
    own = "checkpoints/", "family/", "named/"
    notes = {key: note for key, note in pool._state().notes.items() if key.startswith(own)}
    later = {"checkpoints/job": notes["checkpoints/job"] | {"version": 3}}
    pool._directory.change(lambda state: state.notes.update(later))
    with pytest.raises(dcp.CheckpointException, match="format is version 3"):
        save(series, 2)
    pool._directory.change(lambda state: [state.notes.pop(key) for key in notes])
    with pool.open(before[0]) as head:
        head.write(struct.pack("<Q", 3))
        with pytest.raises(dcp.CheckpointException, match="format is version 3"):
            save(series, 2)
        head.write(struct.pack("<Q", 2))
    text = summary.read_text()
    for message, changed in [
        ("format is version 3", json.dumps(json.loads(text) | {"version": 3})),
        ("summary is damaged", text[:-5]),
    ]:
        summary.write_text(changed)
        with pytest.raises(softub.Error, match=f"{summary.parent}.*{message}"):
            series.reader()
    summary.write_text(text)
    assert (regions(pool), loaded_step(series.reader())) == (before, 1)


def test_a_second_copy_or_a_folder_outlives_a_lender(lent, tmp_path):
    with Pool(name="frail") as pool:
        pool.lend("32MiB", "x")
        save(bare := Checkpoints("bare", pool), 1)
        save(stored := Checkpoints("stored", pool, folder=tmp_path), 2)
        pool.lend("32MiB", "y")
        save(doubled := Checkpoints("doubled", pool, copies=2), 3)
        pools.kill(pool, "x")

        assert loaded_step(doubled.reader()) == 3
        assert loaded_step(stored.reader()) == 2
        (listed,) = stored.list()
        assert not listed.in_pool
        assert loaded_step(dcp.FileSystemReader(listed.path)) == 2
        with pytest.raises(CheckpointLost, match="is lost"):
            bare.reader()
        for step in (4, 5):
            save(bare, step)
            save(stored, step)
        assert ids(bare) == ids(stored) == ["4", "5"]
        assert len(os.listdir(tmp_path)) == 2
        assert "lost" not in [each["state"] for each in pool.describe()["regions"]]
    # As after a reboot.
    with Pool(name="empty") as pool:
        assert loaded_step(Checkpoints("stored", pool, folder=tmp_path).reader()) == 5


@pytest.mark.parametrize("step", ["read_metadata", "read_data"])
def test_the_folder_takes_over_from_a_lender_that_dies_during_a_load(lent, tmp_path, step):
    with Pool(name=step) as pool:
        pool.lend("32MiB", "x")
        save(series := Checkpoints("job", pool, folder=tmp_path), 7)
        original = getattr(reader := series.reader(), step)

        def without_the_lender(*arguments):
            pools.kill(pool, "x")
            return original(*arguments)

        setattr(reader, step, without_the_lender)
        assert loaded_step(reader) == 7


def test_the_folder_serves_while_a_lender_is_silent(lent, tmp_path):
    with Pool(name="silent") as pool:
        pool.lend("32MiB", "x")
        save(Checkpoints("job", pool, folder=tmp_path), 7)
        stop(pools.lenders(pool)["x"]["pid"])
        try:
            with softub.open(timeout=0.5) as device, Pool(device, "silent") as restarted:
                assert loaded_step(Checkpoints("job", restarted, folder=tmp_path).reader()) == 7
        finally:
            pools.kill(pool, "x")


@contextmanager
def before_each_change(action):
    """Calls `action` before everything that a save does to the pool or to the disk."""

    def preceded(function):
        return lambda *arguments, **options: (action(), function(*arguments, **options))[1]

    changes = {
        Pool: "alloc delete",
        Region: "write write_many atomic",
        Ledger: "_change",
        os: "mkdir rename unlink rmdir",
    }
    with ExitStack() as stack:
        for owner, names in changes.items():
            for name in names.split():
                stack.enter_context(mock.patch.object(owner, name, preceded(getattr(owner, name))))
        yield


def save_until_killed(folder, step, changes):
    def count(calls=itertools.count()):  # noqa: B008
        if next(calls) == changes:
            os.kill(os.getpid(), signal.SIGKILL)

    with Checkpoints("job", keep=1, folder=folder) as series, before_each_change(count):
        dcp.async_save(state(step), storage_writer=series.writer(step), no_dist=True).result()


@pytest.mark.timeout(300)
def test_a_trainer_killed_at_any_point_leaves_a_whole_checkpoint(pool, tmp_path):
    outcomes = []
    with Pool(name="empty") as empty:
        from_disk = Checkpoints("job", empty, folder=tmp_path)
        for changes in itertools.count():
            with Checkpoints("job", pool, keep=1, folder=tmp_path) as series:
                save(series, 1)
            assert (len(regions(pool)), len(os.listdir(tmp_path))) == (3, 1)
            # Again, so that the trainer finds the memory of a pruned save to take over.
            save(Checkpoints("job", pool, keep=1, folder=tmp_path), 1)
            with Process() as trainer:
                try:
                    trainer.call(save_until_killed, tmp_path, 2, changes)
                    break
                except AssertionError as death:
                    if "died: -9" not in str(death):
                        raise
            in_pool = Checkpoints("job", pool).reader()
            outcomes.append((loaded_step(in_pool), loaded_step(from_disk.reader())))
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {(1, 1), (2, 1), (2, 2)}
    assert outcomes.count((1, 1)) > 10


def test_of_two_jobs_under_one_name_the_earlier_save_fails(series, pool, spawn):
    rival, commit = spawn(), Region.compare_swap

    def late(*arguments):
        rival.call(save_alone, 2)
        return commit(*arguments)

    with (
        mock.patch.object(Region, "compare_swap", late),
        pytest.raises(dcp.CheckpointException, match="give each job a name of its own"),
    ):
        save(series, 1)
    assert (ids(series), loaded_step(series.reader()), len(regions(pool))) == (["2"], 2, 3)


def save_alone(step):
    with Checkpoints("job") as series:
        save(series, step, no_dist=True)


def test_a_load_that_is_overtaken_says_so(series):
    save(series, 1)

    class Slow(dcp.DefaultLoadPlanner):
        def finish_plan(self, plan):
            series.clear()
            return plan

    with pytest.raises(dcp.CheckpointException, match="removed meanwhile"):
        loaded_step(series.reader(), planner=Slow())


def sharded_training(seed):
    from support.torch_training import make_model
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(make_model(seed))
    optimizer = torch.optim.Adam(model.parameters())
    parts = ("model", "optimizer")
    return model, optimizer, lambda: dict(zip(parts, get_state_dict(model, optimizer), strict=True))


def train_while_saving():
    from support.torch_training import train
    from torch.distributed.checkpoint.state_dict import set_state_dict

    background, go = dist.new_group(), threading.Event()
    model, optimizer, snapshot = sharded_training(seed=0)
    train(model, 2, optimizer)
    weight = model[3].weight.full_tensor().detach().clone()
    with Checkpoints("job") as series:
        with before_each_change(lambda: go.wait(60)):
            saving = dcp.async_save(
                snapshot(), storage_writer=series.writer(), process_group=background
            )
            expected = train(model, 3, optimizer)
            assert not saving.done()
            go.set()
            saving.result()

        model, optimizer, snapshot = sharded_training(seed=1)
        dcp.load(got := snapshot(), storage_reader=series.reader())
        set_state_dict(
            model, optimizer, model_state_dict=got["model"], optim_state_dict=got["optimizer"]
        )
    assert train(model, 3, optimizer) == expected
    return weight.tolist()


def load_by_columns():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, zeros

    weight = zeros(67, 301, device_mesh=init_device_mesh("cpu", (2,)), placements=[Shard(1)])
    with Checkpoints("job") as series:
        dcp.load({"model": {"3.weight": weight}}, storage_reader=series.reader())
    return weight.full_tensor().tolist()


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_fsdp2_trains_during_async_save_and_resumes_on_any_number_of_ranks(pool, trio, path):
    with trio.group(SOFTUB_PATH=path):
        weight = trio.run(train_while_saving)[0]
    with trio.first(2).group(SOFTUB_PATH=path) as pair:
        assert pair.run(load_by_columns) == [weight] * 2


def save_together(step, victim=None):
    def die():
        if dist.get_rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    write = Region.write_many
    with (
        Checkpoints("job", keep=1) as series,
        mock.patch.object(Region, "write_many", lambda *arguments: (write(*arguments), die())),
    ):
        dcp.async_save(state(step), storage_writer=series.writer(step)).result()


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_killed_in_a_save_leaves_the_previous_one(
    series, pool, trio, spawn, tmp_path, victim
):
    survivors, doomed = trio.first(2), spawn()
    ranks = Ranks([*survivors[:victim], doomed, *survivors[victim:]])
    ranks.begin(str(tmp_path), 600, SOFTUB_TIMEOUT="2")
    ranks.results()
    try:
        ranks.run(save_together, 1)
        ranks.start(save_together, 2, victim)
        for survivor in survivors:
            with pytest.raises(softub.PeerLost, match=f"rank {victim}"):
                survivor.result()
    finally:
        doomed.kill()
        survivors.end()
    assert (ids(series), loaded_step(series.reader())) == (["1"], 1)

    # The survivors go on, and reclaim what the dead save held.
    with survivors.group():
        survivors.run(save_together, 3)
    assert loaded_step(series.reader()) == 3
    assert len({name.partition(".")[0] for name in regions(pool)}) == 1


def save_in_own_pool():
    with (
        Pool(name="elsewhere" if dist.get_rank() == 1 else None) as pool,
        pytest.raises(dcp.CheckpointException, match=r"rank 1 does not find it.*SOFTUB_POOL_STORE"),
    ):
        save(Checkpoints("job", pool), 1)


def test_a_rank_with_another_pool_is_named(pool, trio):
    with trio.group():
        trio.run(save_in_own_pool)
    assert regions(pool) == []


def on_host(address, function, *arguments):
    with softub.open(address=address, trusted=True) as device, Pool(device, "far") as pool:
        return function(pool, *arguments), device.counters()["bytes_sent"]


def lend(pool):
    pool.lend("16MiB", "far")


def save_in(pool, step):
    save(Checkpoints("job", pool), step)


def load_from(pool):
    return loaded_step(Checkpoints("job", pool).reader())


def test_a_checkpoint_on_another_host_outlives_its_trainer(lent, hosts, spawn):
    near, far = hosts
    lender = far.adopt(spawn())
    try:
        lender.call(on_host, far.address, lend)
        with near.adopt(spawn()) as trainer:
            assert trainer.call(on_host, near.address, save_in, 5)[1] > 1_200_000
        assert near.adopt(spawn()).call(on_host, near.address, load_from)[0] == 5
    finally:
        lender.call(keepers.end_all)
