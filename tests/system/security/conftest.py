import pytest
from support import namespaces
from support.cli import cli  # noqa: F401
from support.keys import KeyFile
from support.relay import Relay


@pytest.fixture
def key(tmp_path):
    return KeyFile(tmp_path / "fabric.key")


@pytest.fixture
def other_key(tmp_path):
    return KeyFile(tmp_path / "other.key")


@pytest.fixture(params=["wrong", "missing", "unwanted"])
def mismatch(request, key, other_key):
    """The peer's key, this end's, and what this end is told."""
    return {
        "wrong": (key, other_key, "has another fabric key"),
        "missing": (key, "", "has a fabric key, and this end has none"),
        "unwanted": ("", key, "has no fabric key, and this end has one"),
    }[request.param]


@pytest.fixture
def relay():
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with Relay() as relay:
        yield relay
