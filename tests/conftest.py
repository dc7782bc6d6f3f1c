import os
from contextlib import ExitStack

import pytest
from support import keepers, namespaces
from support.processes import Process

# Settings left in a developer's shell would change what every device does.
for name in list(os.environ):
    if name.startswith("SOFTUB_") and not name.startswith("SOFTUB_TEST_"):
        del os.environ[name]


@pytest.fixture(scope="session", autouse=True)
def _logs_apart(tmp_path_factory):
    """Daemons that tests make fail leave no log in the developer's folder."""
    os.environ["SOFTUB_LOG_DIR"] = str(tmp_path_factory.mktemp("logs"))


@pytest.fixture
def spawn():
    """Starts a `Process`, which is killed when the test ends."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Process())


@pytest.fixture
def pool_apart(tmp_path, monkeypatch):
    """A pool directory and keepers that are the test's own."""
    monkeypatch.setenv("SOFTUB_POOL_STORE", str(tmp_path / "pool.db"))
    with keepers.private_keepers():
        yield


@pytest.fixture
def hosts():
    """Two network namespaces joined by a veth at MTU 1500."""
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with namespaces.joined_hosts() as pair:
        yield pair
