from contextlib import ExitStack

import pytest
from support import keepers
from support.caches import BLOCK

import softub
from softub.kv import KVCache
from softub.memory import Pool


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTUB_POOL_STORE", str(tmp_path / "pool.db"))
    with keepers.private_keepers():
        yield


@pytest.fixture
def pool(_apart):
    with Pool() as pool:
        yield pool


@pytest.fixture
def make_cache(_apart):
    """Makes a handle with a device of its own. Other keywords are that device's."""
    with ExitStack() as stack:

        def make(size, block_bytes=BLOCK, name="test", **settings):
            pool = stack.enter_context(Pool(stack.enter_context(softub.open(**settings))))
            return stack.enter_context(KVCache(pool, name, size=size, block_bytes=block_bytes))

        yield make
