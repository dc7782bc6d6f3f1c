from contextlib import ExitStack

import pytest
from support.caches import BLOCK

import softub
from softub.kv import KVCache
from softub.memory import Pool


@pytest.fixture(autouse=True)
def _apart(pool_apart):
    """No test here touches the user's own pool."""


@pytest.fixture
def pool(pool_apart):
    with Pool() as pool:
        yield pool


@pytest.fixture
def make_cache(pool_apart):
    """Makes a handle with a device of its own. Other keywords are that device's."""
    with ExitStack() as stack:

        def make(size, block_bytes=BLOCK, name="test", **settings):
            pool = stack.enter_context(Pool(stack.enter_context(softub.open(**settings))))
            return stack.enter_context(KVCache(pool, name, size=size, block_bytes=block_bytes))

        yield make
