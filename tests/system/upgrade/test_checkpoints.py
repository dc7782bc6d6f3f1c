import pytest
from support import pools
from support.homes import pattern
from system.upgrade.saves import DEFINE_SAVE, NBYTES, load

from softub.memory import Pool

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_checkpoints_load_from_the_pool_and_from_a_folder(release, tmp_path):
    # Here, since collecting the quick tests must not need torch.
    import torch
    import torch.distributed.checkpoint as dcp

    from softub.torch import Checkpoints

    store, folder = str(tmp_path / "pool.db"), str(tmp_path / "saves")
    weights = {step: bytes(pattern(NBYTES, step)) for step in (100, 200)}
    release(DEFINE_SAVE)
    listed = release(
        """
        with softub.memory.Pool(store=store) as pool:
            pool.lend("64MiB", "a")
            in_pool = softub.torch.Checkpoints("in-pool", pool)
            on_disk = softub.torch.Checkpoints("on-disk", pool, folder=folder)
            for series in in_pool, on_disk:
                save(series, weights)
            listed = [[(c.id, c.nbytes, c.time) for c in s.list()] for s in (in_pool, on_disk)]
        listed
        """,
        store=store,
        folder=folder,
        weights=weights,
    )
    release.exit()

    with Pool(store=store) as pool, Pool(store=str(tmp_path / "empty.db")) as empty:
        in_pool = Checkpoints("in-pool", pool)
        only_on_disk = Checkpoints("on-disk", empty, folder=folder)
        for series, expected in zip((in_pool, only_on_disk), listed, strict=True):
            assert [(each.id, each.nbytes, each.time) for each in series.list()] == expected
            assert load(series) == (200, weights[200])
            assert load(series, 100) == (100, weights[100])

        # A series goes on where the release left it, and the oldest save makes room.
        for series in in_pool, Checkpoints("on-disk", pool, folder=folder):
            state = {"weights": torch.zeros(NBYTES // 4096, 1024, dtype=torch.int32), "step": 300}
            dcp.save(state, storage_writer=series.writer(300))
            assert [each.id for each in series.list()] == ["200", "300"]
            assert load(series) == (300, bytes(NBYTES))
            assert load(series, 200) == (200, weights[200])


SAVE = """
import torch, torch.distributed.checkpoint as dcp, softub.torch

pool = softub.memory.Pool(store=store)
series = softub.torch.Checkpoints("job", pool, folder=folder)
for step, size in (100, "32MiB"), (200, "64MiB"):
    pool.lend(size, f"has-{step}")
    dcp.save({"step": step}, storage_writer=series.writer(step))
"""


def test_a_save_of_the_release_is_missed_when_its_lender_dies(release, tmp_path):
    import torch.distributed.checkpoint as dcp

    from softub.torch import CheckpointLost, Checkpoints

    release(SAVE, store=(store := str(tmp_path / "pool.db")), folder=None)
    with Pool(store=store) as pool, Checkpoints("job", pool) as series:
        pools.kill(pool, "has-200")
        with pytest.raises(CheckpointLost, match=r"'job@2-.* one of '100'"):
            series.list()
        dcp.load(state := {"step": 0}, storage_reader=series.reader(100))
        assert state == {"step": 100}


def test_the_release_refuses_a_newer_series_in_the_pool_and_loads_its_folder(release, tmp_path):
    import torch.distributed.checkpoint as dcp

    from softub.torch import Checkpoints

    store, folder = str(tmp_path / "pool.db"), str(tmp_path / "saves")
    release(SAVE, store=store, folder=folder)
    with Pool(store=store) as pool, Checkpoints("job", pool, folder=folder) as series:
        for step in range(300, 800, 100):
            dcp.save({"step": step}, storage_writer=series.writer(step))
        for call in "series.list()", "dcp.save({'step': 0}, storage_writer=series.writer())":
            source = (
                f"try:\n    {call}\nexcept BaseException as error:\n    said = str(error)\nsaid"
            )
            assert "format is version 2" in release(source)
            release("del said")
        dcp.load(state := {"step": 0}, storage_reader=series.reader(600))
        assert state == {"step": 600}
    assert release(
        """
        apart = softub.torch.Checkpoints("job", softub.memory.Pool(store=empty), folder=folder)
        dcp.load(state := {"step": 0}, storage_reader=apart.reader())
        state
        """,
        empty=str(tmp_path / "empty.db"),
    ) == {"step": 700}
