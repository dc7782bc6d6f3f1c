import pytest
from support.homes import Home
from support.managed import CLOS

import softub
import softub.sim


@pytest.fixture(params=["direct", "wire"])
def path(request):
    return request.param


@pytest.fixture
def home(spawn):
    return spawn().make(Home)


@pytest.fixture
def remote(home, path):
    with softub.open(path=path, timeout=30) as device:
        yield device.import_segment(home.grant())


@pytest.fixture
def fabric():
    with softub.sim.start(CLOS) as fabric:
        yield fabric


@pytest.fixture
def segment(fabric):
    return fabric.open("host3").alloc(1 << 20)


@pytest.fixture
def user(fabric, segment):
    """Opens another device in virtual time, and returns its import of the segment."""
    return lambda host=0: fabric.open(f"host{host % 3}").import_segment(segment.grant())
