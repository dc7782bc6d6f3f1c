import pytest
from support.mooncake_stores import Client


@pytest.fixture
def client(pool_apart, spawn):
    """Starts one in a process of its own, perhaps on a test host."""

    def start(host=None, *, works=True, **settings):
        process = host.adopt(spawn()) if host else spawn()
        made = process.make(Client, **settings)
        assert (made.code() == 0) == works, made.log()
        return made

    return start
