import pytest
from support.ranks import Ranks


@pytest.fixture(params=["direct", "wire"])
def path(request):
    return request.param


@pytest.fixture
def ranks(spawn, tmp_path):
    """Starts that many processes, which have yet to join a group."""
    return lambda size: Ranks([spawn() for _ in range(size)], tmp_path)
