"""Hosts whose programs name a fabric key."""

import errno

import pytest
from support.keys import KeyFile


def test_a_relative_path_is_the_programs_own(on, tmp_path):
    key = KeyFile(tmp_path / "fabric.key")
    assert on("a", key="fabric.key").export()[0] == 1
    assert on("a", key=key).export()[0] == 2


@pytest.mark.parametrize("before", ["another", "no"])
def test_nothing_is_exported_under_a_key_that_was_replaced(on, tmp_path, before):
    old = KeyFile(tmp_path / "fabric.key")
    on("a", key=old if before == "another" else "").export()
    with pytest.raises(OSError, match=f"made with {before} key") as refusal:
        on("a", key=KeyFile(old.path)).export()
    assert refusal.value.errno == errno.ENODEV


def test_a_secret_in_place_of_the_path_is_not_shown(on, tmp_path):
    key = KeyFile(tmp_path / "fabric.key")
    on("a", key=key).export()
    with pytest.raises(OSError, match="not the secret") as refusal:
        on("a", key=key.secret.hex()).export()
    assert key.secret.hex()[:16] not in str(refusal.value)
