"""Where a pool's file is when no store is named."""

import os
import shutil
from pathlib import Path

import pytest

import softub
from softub.memory._pool._directory import _default_store

FOLDER = f"softub-{os.geteuid()}"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """Stands for /, and has a home."""
    for name in "tmp", "var", "home", "other":
        (tmp_path / name).mkdir()
    monkeypatch.setattr(_default_store, "_TMP", tmp_path / "tmp")
    monkeypatch.setattr(_default_store, "_VAR_TMP", tmp_path / "var")
    monkeypatch.setattr(_default_store, "_is_local", lambda path: "nfs" not in path.parts)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.delenv("SOFTUB_POOL_STORE")
    return tmp_path


def store(boot="now"):
    found = Path(_default_store.default_store(boot, "net"))
    found.touch()
    return found


def test_a_pool_outlasts_the_cleaning_of_tmp(make_pool, root):
    pool = make_pool()
    pool.lend("1MiB")
    pool.alloc(4, "kept").write(b"kept")
    assert Path(pool.describe()["store"]).parent == root / "home/.local/state/softub"
    shutil.rmtree(root / "tmp" / FOLDER)
    assert make_pool().open("kept").read(4) == b"kept"


@pytest.mark.parametrize(
    ("variable", "value", "folder"),
    [
        ("XDG_STATE_HOME", "{}/state", "state/softub"),
        ("XDG_STATE_HOME", "relative", "home/.local/state/softub"),
        ("XDG_STATE_HOME", "/dev/null/state", "home/.local/state/softub"),
        ("HOME", "{}/missing", f"var/{FOLDER}"),
        ("HOME", "{}/nfs", f"var/{FOLDER}"),
    ],
)
def test_it_is_in_the_first_folder_that_will_do(root, monkeypatch, variable, value, folder):
    (root / "nfs").mkdir()
    monkeypatch.setenv(variable, value.format(root))
    assert store().parent == root / folder


def test_tmp_is_the_last_resort_and_must_be_private(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root / "missing"))
    (root / "var" / FOLDER).symlink_to(root / "other")
    assert store().parent == root / "tmp" / FOLDER
    store().parent.chmod(0o777)
    with pytest.raises(softub.InvalidSetting, match="only this user"):
        store()


def test_programs_with_different_homes_share_one_file(root, monkeypatch):
    first = store()
    monkeypatch.setenv("HOME", str(root / "other"))
    assert store() == first
    shutil.rmtree(root / "tmp" / FOLDER)
    assert store() == first


def test_the_releases_file_is_used_even_while_a_cleaner_has_removed_it(root):
    (root / "tmp" / FOLDER).mkdir(0o700)
    (old := root / "tmp" / FOLDER / f"pools-{os.environ['SOFTUB_KEEPER']}-net.db").touch()
    assert store() == old
    shutil.rmtree(old.parent)
    assert store() == old


def test_each_boot_has_its_own_file_and_removes_earlier_ones():
    earlier = store("earlier")
    container = earlier.with_name("pools-default-net-boot-container.db")
    container.touch()
    os.utime(earlier, (0, 0))
    assert store() != earlier
    assert (earlier.exists(), container.exists()) == (False, True)
