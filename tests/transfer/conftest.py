import os
from contextlib import ExitStack

import pytest
from support.engines import Peer


@pytest.fixture(autouse=True)
def _no_mooncake_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("MC_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def peer():
    """Makes a `Peer` in this process, which is closed when the test ends."""
    with ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(Peer(*args, **kwargs))


@pytest.fixture(params=["direct", "wire"])
def path(request):
    return request.param


@pytest.fixture
def joined(hosts):
    """The hosts, with a second link."""
    a, b = hosts
    a.run(f"ip link add eth1 type veth peer name eth1 netns {b.pid}")
    for number, host in enumerate(hosts, 1):
        host.run(f"ip address add 198.51.100.{number}/24 dev eth1")
        host.run("ip link set eth1 up")
    return hosts
