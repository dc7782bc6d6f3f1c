import pytest
from support.homes import Home
from support.processes import MAX_WAIT

import softub


@pytest.fixture(params=["direct", "wire"])
def path(request):
    return request.param


@pytest.fixture(params=["alloc", "register"])
def memory(request):
    return request.param


@pytest.fixture
def device(path):
    """The user's device. A busy machine must not make its peers look lost."""
    with softub.open(path=path, timeout=MAX_WAIT / 2) as device:
        yield device


@pytest.fixture
def home(spawn, memory):
    """A Home of 1 MiB in another process."""
    return spawn().make(Home, memory)


@pytest.fixture
def remote(device, home, path):
    remote = device.import_segment(home.grant())
    assert remote.path == path
    return remote


@pytest.fixture
def jetty(device):
    return device.create_jetty()


@pytest.fixture
def inbox(device, home):
    """The Home's Jetty."""
    return device.import_jetty(home.jetty_ticket())
