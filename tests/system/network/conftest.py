from contextlib import ExitStack

import pytest
from support import keepers, namespaces
from support.cli import cli  # noqa: F401
from support.keys import KeyFile
from support.processes import Process


@pytest.fixture(autouse=True)
def _namespaces():
    if reason := namespaces.unavailable():
        pytest.skip(reason)


@pytest.fixture
def key(tmp_path):
    return str(KeyFile(tmp_path / "key"))


@pytest.fixture(params=["key", "trusted"])
def trust(request, key):
    return {"key": key} if request.param == "key" else {"trusted": True}


@pytest.fixture
def may_lend(pool_apart):
    """Call it with each host that lends. Its lenders end with the test."""
    with ExitStack() as stack:
        yield lambda host: stack.callback(
            host.adopt(stack.enter_context(Process())).call, keepers.end_all
        )
