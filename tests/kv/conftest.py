from contextlib import ExitStack

import pytest
from support.caches import BLOCK, FAR, NEAR, put
from support.pools import used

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


@pytest.fixture
def filled(pool, make_cache):
    """Makes a cache whose index and NEAR are on the lender "near", and FAR on "far"."""

    def make(**settings):
        pool.lend("5MiB", "near")
        cache = make_cache("12MiB", **settings)
        assert all(put(cache, NEAR))
        pool.lend("16MiB", "far")
        assert all(put(cache, FAR))
        assert used(pool) == {"near": 5, "far": 8}
        return cache

    return make
