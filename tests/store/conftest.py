from contextlib import ExitStack

import pytest

import softub
from softub.memory import Pool
from softub.store import Store


@pytest.fixture
def pool(pool_apart):
    with Pool() as pool:
        yield pool


@pytest.fixture
def make_store(pool):
    """Makes a handle with a device of its own. Other keywords are that device's."""
    with ExitStack() as stack:

        def make(size=None, name="test", copies=1, **settings):
            own = stack.enter_context(Pool(stack.enter_context(softub.open(**settings))))
            return stack.enter_context(Store(name, own, size=size, copies=copies))

        yield make


@pytest.fixture
def store(pool, make_store):
    """One shard of 4 MiB."""
    pool.lend("4MiB", "only")
    return make_store("4MiB")


@pytest.fixture
def spread(pool, make_store):
    """Makes a handle on a store of 4 MiB on each of the lenders a, b and c."""
    for name in "abc":
        pool.lend("4MiB", name)
    return lambda **options: make_store("12MiB", **options)
