import pytest
from support.processes import MAX_WAIT

import softub


@pytest.fixture
def home(path):
    with softub.open(path=path, timeout=MAX_WAIT / 2) as device:
        yield device


@pytest.fixture
def segment(home):
    return home.alloc(1 << 20)


@pytest.fixture
def remote(device, segment, path):
    remote = device.import_segment(segment.grant())
    assert remote.path == path
    return remote


@pytest.fixture
def jetty(device):
    return device.create_jetty(depth=64)


@pytest.fixture
def receiver(home):
    return home.create_jetty(depth=64)


@pytest.fixture
def inbox(device, receiver):
    return device.import_jetty(receiver.grant())


@pytest.fixture
def send(device, jetty):
    """Sends one message to a Jetty or a group, and returns the sender's Completion."""

    def send_and_wait(target, data=b"x", **options):
        jetty.post_send(device.import_jetty(target.grant()), data, **options)
        return jetty.wait()[0]

    return send_and_wait
