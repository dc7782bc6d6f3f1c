from functools import partial

import pytest
from support import caches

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
    with caches.handles() as make:
        yield make


@pytest.fixture
def filled(pool, make_cache):
    return partial(caches.filled, pool, make_cache)
