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
