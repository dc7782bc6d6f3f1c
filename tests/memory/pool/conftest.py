from contextlib import ExitStack

import pytest

import softub
from softub.memory import Pool


@pytest.fixture(autouse=True)
def _apart(pool_apart):
    """No test here touches the user's own pool."""


@pytest.fixture
def make_pool(pool_apart):
    """Makes a handle on the test's pool. Keywords that are not the pool's are its device's."""
    with ExitStack() as stack:

        def make(name=None, *, tenant=None, lease=None, store=None, **settings):
            device = stack.enter_context(softub.open(**settings))
            return stack.enter_context(Pool(device, name, tenant=tenant, lease=lease, store=store))

        yield make


@pytest.fixture
def pool(make_pool):
    return make_pool()
