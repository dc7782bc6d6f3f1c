"""Checkpoints are never silently older, get a second copy, and take over only unused memory."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from unittest import mock

import pytest
from memory.pool.test_rebuild import File
from support import keepers, pools
from support.processes import wait_until
from support.torch_ranks import import_torch

import softub
from softub.memory import Pool, Region

torch = import_torch()

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from pytorch.test_checkpoints import ids, loaded_step, regions, save, state  # noqa: E402

from softub.torch import CheckpointLost, CheckpointNotFound, Checkpoints  # noqa: E402
from softub.torch._checkpoint import _batch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@pytest.fixture
def pool(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTUB_POOL_STORE", str(tmp_path / "pool.db"))
    with keepers.private_keepers(), Pool() as pool:
        pool.lend("32MiB", "a")
        yield pool


@pytest.fixture
def split(pool):
    """A series whose save 1 is on the lender "a", and whose save 2 is on "b"."""
    save(series := Checkpoints("job", pool, copies=1), 1)
    pool.lend("64MiB", "b")
    save(series, 2)
    assert pools.used(pool) == {"a": 4, "b": 4}
    return series


def data_regions(pool):
    return {each["id"] for each in pool.describe()["regions"] if each["name"].endswith(".0")}


@pytest.mark.parametrize("fate", ["killed", "drained", "both"])
def test_a_lost_newest_save_is_an_error_until_it_is_given_up(pool, split, fate):
    if fate != "drained":
        pools.kill(pool, "b")
    if fate != "killed":
        pool.drain("b", force=True)
    series = Checkpoints("job", pool)
    for call in series.list, series.reader, lambda: series.reader(2):
        with pytest.raises(
            CheckpointLost, match=r"'2' of 'job'.*delete\('2'\).*one of '1'"
        ) as lost:
            call()
        assert [each.id for each in lost.value.available] == ["1"]
    assert not isinstance(lost.value, CheckpointNotFound)
    assert loaded_step(series.reader(1)) == 1
    series.delete(2)
    assert (ids(series), loaded_step(series.reader())) == (["1"], 1)
    series.clear()
    assert regions(pool) == []
    assert not [key for key in pool._state().notes if "job" in key and not key.startswith("edits/")]


def test_a_lender_that_dies_before_the_load_is_reported_as_lost(pool, split):
    reader = split.reader()
    pools.kill(pool, "b")
    with pytest.raises(dcp.CheckpointException) as failed:
        loaded_step(reader)
    ((error, _),) = failed.value.failures.values()
    assert isinstance(error, softub.PeerLost)


def test_a_lender_that_dies_as_the_index_is_fetched_is_reported_as_lost(pool, split):
    def kill_and_open(*arguments):
        pools.kill(pool, "b")
        return Pool.open(pool, *arguments)

    with mock.patch.object(pool, "open", kill_and_open), pytest.raises(softub.PeerLost):
        split.reader()


@pytest.mark.slow
def test_the_newest_save_is_waited_for_when_the_directory_is_lost(pool, split, tmp_path):
    with ThreadPoolExecutor(1) as threads, ExitStack() as stack:
        with pools.paused(pool, "b"):
            for file in sorted(tmp_path.glob("pool.db*"), reverse=True):
                file.unlink()
            series = Checkpoints("job", stack.enter_context(Pool()))
            listing = threads.submit(ids, series)
            assert not wait([listing], 2).done
        assert (listing.result(), loaded_step(series.reader())) == (["1", "2"], 2)
        save(series, 3)
        assert loaded_step(split.reader()) == 3


def die_before_the_commit():
    def die(*arguments):
        os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(Region, "compare_swap", die):
        save(Checkpoints("job", copies=1), 2, no_dist=True)


@pytest.mark.parametrize("fate", ["paused", "killed", "drained"])
def test_an_unfinished_save_on_a_lost_lender_is_no_obstacle(pool, spawn, fate):
    save(series := Checkpoints("job", pool), 1)
    pool.lend("64MiB", "b")
    with pytest.raises(AssertionError, match="died: -9"):
        spawn().call(die_before_the_commit)
    assert pools.used(pool)["b"] == 4
    with pools.paused(pool, "b") as pid:
        if fate == "killed":
            keepers.end(pid, signal.SIGKILL)
        elif fate == "drained":
            pool.drain("b", force=True)
        assert (ids(series), loaded_step(series.reader())) == (["1"], 1)
        save(series, 3)
        assert (ids(series), len(regions(pool))) == (["1", "3"], 6)


def test_a_silent_lender_of_the_newest_save_is_waited_for(pool, split, caplog):
    with ThreadPoolExecutor() as threads, pools.paused(pool, "b") as pid:
        listing, reader = threads.submit(ids, split), threads.submit(split.reader)
        assert loaded_step(split.reader(1)) == 1
        with pytest.raises(TimeoutError):
            listing.result(0.5)
        assert not reader.done()
        os.kill(pid, signal.SIGCONT)
    assert (listing.result(), loaded_step(reader.result())) == (["1", "2"], 2)
    assert "'2' of 'job' is on a silent lender" in caplog.text


def test_a_save_whose_lender_was_given_up_is_there_when_that_comes_back(pool, split):
    with pools.paused(pool, "b"), softub.open(timeout=0.5) as device, Pool(device) as restarted:
        series = Checkpoints("job", restarted)
        with pytest.raises(CheckpointLost):
            series.list()
        assert loaded_step(series.reader(1)) == 1
        for step in 3, 4, 5:
            save(series, step)
        assert ids(series) == ["4", "5"]
    wait_until(lambda: ids(split) == ["2", "4", "5"])
    assert loaded_step(split.reader(2)) == 2


def test_a_folder_serves_only_if_it_has_the_newest_save(pool, tmp_path):
    save(stored := Checkpoints("job", pool, folder=tmp_path / "saves"), 1)
    save(Checkpoints("job", pool), 2)
    pool.drain("a", force=True)
    with pytest.raises(CheckpointLost, match="one of '1'"):
        stored.reader()
    stored.delete(2)
    assert loaded_step(stored.reader()) == 1


def test_a_save_whose_lender_dies_before_the_commit_fails(pool):
    save(series := Checkpoints("job", pool, copies=1), 1)
    pool.lend("64MiB", "b")
    finish = (writer := series.writer(2)).finish
    writer.finish = lambda **arguments: (pools.kill(pool, "b"), finish(**arguments))
    with pytest.raises(dcp.CheckpointException, match="is lost"):
        dcp.save(state(2), storage_writer=writer)
    assert ids(series) == ["1"]


@pytest.mark.parametrize("step", ["prepare_global_plan", "write_data", "finish"])
def test_a_save_and_a_hold_outlast_the_directory(pool, tmp_path, step):
    pool.lend("32MiB", "b")
    series, wipe = Checkpoints("job", pool), File(tmp_path).restore
    save(series, 1)
    save(series, 2)
    loaded_step(series.reader(1))
    save(series, 3)
    original = getattr(writer := series.writer(4), step)
    setattr(writer, step, lambda *given, **named: (wipe(), original(*given, **named))[1])
    dcp.save(state(4), storage_writer=writer)
    wipe()
    with Pool() as restarted, Checkpoints("job", restarted) as series:
        assert loaded_step(series.reader()) == 4
        for later in 5, 6:
            save(series, later)
        assert (ids(series), loaded_step(series.reader(2))) == (["2", "5", "6"], 2)
    assert len(regions(pool)) == 9


def test_a_save_with_no_note_is_missed_even_after_a_forced_drain(pool, split):
    notes = [key for key in pool._state().notes if key.startswith(("checkpoints/", "named/"))]
    pool._directory.change(lambda state: [state.notes.pop(key) for key in notes])
    pools.kill(pool, "b")
    with pytest.raises(CheckpointLost):
        split.list()
    pool.drain("b", force=True)
    with pytest.raises(CheckpointLost, match=r"'job@2-.*one of '1'") as lost:
        split.list()
    split.delete(str(lost.value).split("'")[1])
    assert ids(split) == ["1"]


@pytest.mark.parametrize("dies", [False, True])
def test_a_backup_of_the_directory_does_not_bring_an_older_save_back(pool, tmp_path, dies):
    series, file = Checkpoints("job", pool, copies=1), File(tmp_path)
    for step in 1, 2, 3:
        save(series, step)
    pool.lend("64MiB", "b")
    finish = (writer := series.writer(4)).finish
    writer.finish = lambda **named: (file.back_up(tmp_path / "backup"), finish(**named))
    dcp.save(state(4), storage_writer=writer)
    save(series, 5)
    if dies:
        pools.kill(pool, "b")
    file.restore(tmp_path / "backup")
    with Pool() as restarted, Checkpoints("job", restarted) as series:
        if dies:
            with pytest.raises(CheckpointLost):
                series.list()
        else:
            assert (ids(series), loaded_step(series.reader())) == (["4", "5"], 5)


def resume(id, steps, folder=None):
    with Checkpoints("job", folder=folder) as series:
        loaded = id and loaded_step(series.reader(id), no_dist=True)
        for step in steps:
            save(series, step, no_dist=True)
        return loaded, [(each.id, each.held) for each in series.list()]


@pytest.mark.parametrize("first", [[], [3], [3, 4, 5]])
def test_a_save_newer_than_the_one_loaded_is_never_pruned(pool, spawn, tmp_path, first):
    folder = tmp_path / "saves"
    resume(None, [1, 2], folder)
    assert spawn().call(resume, 1, first, folder)[0] == 1
    assert resume(None, [6, 7, 8], folder)[1] == [("2", True), ("7", False), ("8", False)]
    assert len(os.listdir(folder)) == 3
    assert Checkpoints("job", pool).list()[0].in_pool
    # To go on from it ends its hold.
    assert resume(2, [9, 10], folder) == (
        2,
        [("7", True), ("8", True), ("9", False), ("10", False)],
    )


def test_an_evaluation_of_an_older_save_holds_nothing(pool, spawn):
    series = Checkpoints("job", pool)
    for step in 1, 2, 3, 4:
        save(series, step)
        if step == 2:
            assert spawn().call(resume, 1, [])[0] == 1
    assert ids(series) == ["3", "4"]


def choose_apart():
    with Checkpoints("job") as series, pytest.raises(dcp.CheckpointException, match="rank 1 chose"):
        loaded_step(series.reader(1 if dist.get_rank() == 1 else None))


def test_ranks_that_choose_different_saves_load_nothing(split, trio):
    with trio.group():
        trio.run(choose_apart)


def resume_and_save(step):
    """Returns whether this rank was given a listing of the series, and its count of look-ups."""
    with Pool() as pool, ExitStack() as stack:
        store, listed = pool._directory._metadata, []

        def spy(name):
            def call(*arguments):
                listed.append(found := original(*arguments))
                return found

            original = getattr(store, name)
            stack.enter_context(mock.patch.object(store, name, call))

        spy("list")
        spy("changes")
        get = stack.enter_context(mock.patch.object(store, "get", wraps=store.get))
        if (series := Checkpoints("job", pool)).list():
            assert loaded_step(series.reader()) == step - 1
        save(series, step)
        return "job@" in repr(listed), get.call_count


def test_only_the_coordinator_lists_the_regions(pool, trio):
    with trio.group():
        for step in range(1, 6):
            (listed, _), *others = trio.run(resume_and_save, step)
            assert listed
            assert not any(listed or calls > 200 for listed, calls in others), others


def test_a_region_that_is_deleted_by_hand_is_missed(pool):
    save(series := Checkpoints("job", pool), 1)
    assert ids(series) == ["1"]
    pool.delete(*data_regions(pool))
    with pytest.raises(CheckpointLost):
        series.list()


def test_by_default_a_save_has_a_second_copy_if_there_is_a_lender_for_it(pool):
    save(series := Checkpoints("job", pool), 1)
    pool.lend("32MiB", "b")
    save(series, 2)
    assert [each.copies for each in series.list()] == [1, 2]
    pools.kill(pool, "a")
    assert [(each.id, each.copies) for each in series.list()] == [("2", 1)]
    assert loaded_step(series.reader()) == 2


@pytest.mark.parametrize(
    ("size", "quota", "copies"), [(12, None, 2), (11, None, 1), (12, "23MiB", 1), (12, "24MiB", 2)]
)
def test_second_copies_leave_room_for_later_saves(pool, size, quota, copies):
    for name in "ab":
        pool.lend(size << 20, name)
    pool.set_quota("default", quota)
    series = Checkpoints("job", pool)
    for step in range(1, 6):
        save(series, step)
        assert series.list()[-1].copies == copies


@pytest.mark.parametrize("cause", ["death", "neighbour", "quota"])
def test_second_copies_give_way_when_the_room_shrinks(pool, cause):
    for name in "abc":
        pool.lend("8MiB", name)
    with Checkpoints("job", pool) as series:
        save(series, 1)
        save(series, 2)
    assert [each.copies for each in series.list()] == [2, 2]
    if cause == "death":
        pools.kill(pool, "a")
    elif cause == "neighbour":
        pool.alloc("7MiB", "neighbour")
    else:
        pool.set_quota("default", "16MiB")
    for step in range(3, 7):
        save(series, step)
        assert [loaded_step(series.reader(each)) for each in (step - 1, step)] == [step - 1, step]


@pytest.mark.parametrize("step", ["write_data", "finish"])
@pytest.mark.parametrize("victim", "ab")
def test_a_save_with_two_copies_outlives_a_lender_that_dies_in_it(pool, step, victim):
    pool.lend("32MiB", "b")
    series = Checkpoints("job", pool, keep=1)
    save(series, 1)
    save(series, 2)
    original, pid = getattr(writer := series.writer(3), step), pools.lenders(pool)[victim]["pid"]

    def without_the_lender(*arguments, **options):
        keepers.end(pid, signal.SIGKILL)
        return original(*arguments, **options)

    setattr(writer, step, without_the_lender)
    dcp.save(state(3), storage_writer=writer)
    assert (ids(series), loaded_step(series.reader())) == (["3"], 3)


def test_a_save_takes_over_the_memory_of_a_pruned_one(pool):
    series = Checkpoints("job", pool)
    for step in 1, 2, 3:
        save(series, step)
    before = data_regions(pool)
    for step in range(4, 9):
        # A new handle has none of them open.
        save(series if step % 2 else Checkpoints("job", pool), step)
        assert [loaded_step(series.reader(each)) for each in (step - 1, step)] == [step - 1, step]
        assert data_regions(pool) == before
    series.close()
    assert len(regions(pool)) == 6


def test_saves_of_changing_size_fit_and_leave_nothing_behind(pool):
    series = Checkpoints("job", pool, keep=1)
    for step, length in enumerate([9, 9, 9, 900_000, 900_000, 900_000, 9, 9, 9], 1):
        save(series, step, length)
        assert loaded_step(series.reader(), length) == step
    for text in "a", "a", "a" * 3_000_000, "b", "b":
        dcp.save({"text": text}, storage_writer=series.writer())
        dcp.load(got := {"text": ""}, storage_reader=series.reader())
        assert got == {"text": text}
    assert pools.used(pool) == {"a": 5}


@pytest.mark.parametrize("moment", ["finish_plan", "resolve_tensor"])
def test_a_load_never_gets_the_bytes_of_a_later_save(pool, moment):
    save(series := Checkpoints("job", pool, keep=1), 1)
    loading, steps = data_regions(pool), [2, 3]

    def overtaken(*arguments):
        while steps:
            save(series, steps.pop(0))
        return original(*arguments)

    original = getattr(planner := dcp.DefaultLoadPlanner(), moment)
    setattr(planner, moment, overtaken)
    with pytest.raises(dcp.CheckpointException, match="removed meanwhile"):
        dcp.load(got := state(0), storage_reader=series.reader(), planner=planner)
    assert torch.equal(got["a"], state(0)["a"])
    assert (loading <= data_regions(pool)) == (moment == "finish_plan")
    assert loaded_step(series.reader()) == 3


def test_many_tensors_go_in_each_call(pool, monkeypatch):
    monkeypatch.setattr(_batch, "_MAX_BYTES", 4000)
    series = Checkpoints("job", pool)
    saved = {str(n): torch.rand(10) for n in range(250)} | {"large": torch.rand(1001)}
    got = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
    with mock.patch.object(Region, "_run", autospec=True, side_effect=Region._run) as run:
        dcp.save(saved, storage_writer=series.writer())
        dcp.load(got, storage_reader=series.reader())
    assert run.call_count < 25
    torch.testing.assert_close(got, saved, rtol=0, atol=0)


def test_a_planner_may_use_one_buffer_for_every_tensor(pool):
    class Staging(dcp.DefaultLoadPlanner):
        buffer = torch.empty(100_003)

        def resolve_tensor(self, item):
            return self.buffer

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(tensor)

    save(series := Checkpoints("job", pool), 1)
    assert loaded_step(series.reader(), planner=Staging()) == 1


def test_a_default_save_outlives_the_lenders_of_its_trainers_node(pool):
    with softub.fabric.start("star:hosts=2") as fabric, ExitStack() as stack:
        near, far = (stack.enter_context(Pool(fabric.open(f"host{n}"))) for n in range(2))
        for name in "xy":
            near.lend("32MiB", name)
        series = Checkpoints("job", near)
        for step in 1, 2, 3:
            save(series, step, 1000)
        # The memory of the pruned save is all on one node, so it will not do.
        far.lend("16MiB", "z")
        save(series, 4, 1000)
        for name in "xy":
            pools.kill(near, name)
        assert loaded_step(Checkpoints("job", far).reader(), 1000) == 4
