import pytest
from support.keys import KeyFile


@pytest.fixture
def file(tmp_path):
    return tmp_path / "traffic.pcapng"


@pytest.fixture
def key(tmp_path):
    return KeyFile(tmp_path / "fabric.key")
