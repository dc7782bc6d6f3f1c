from contextlib import ExitStack

import pytest
from support import nics

import softub.fabric
import softub.nic

CLOS = "clos:hosts=4,leaves=2,spines=2"


class Lab:
    """A live fabric, and NICs that each have a network namespace of their own."""

    def __init__(self, stack, fabric):
        self.stack, self.fabric = stack, fabric

    def space(self):
        return nics.Space(self.stack)

    def open(self, space, node, addresses, **options):
        options |= {"node": node, "fabric": self.fabric.name, "netns": space.path}
        return self.stack.enter_context(softub.nic.open(addresses, **options))

    def host(self, number, **options):
        """On host `number`, with that number plus 1 at the end of both its addresses."""
        space = self.space()
        space.v4, space.v6 = f"10.0.0.{number + 1}", f"fd00::{number + 1}"
        space.nic = self.open(space, f"host{number}", f"{space.v4}/24,{space.v6}/64", **options)
        return space

    def count(self, node, counter):
        return self.fabric.counters(node)[counter]


@pytest.fixture(scope="session", autouse=True)
def _privileged():
    if reason := nics.unavailable():
        pytest.skip(reason)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def clos():
    with softub.fabric.start(CLOS) as fabric:
        yield fabric


@pytest.fixture
def lab(stack, clos):
    """On a fabric that other tests use too, so its counters do not start at 0."""
    return Lab(stack, clos)


@pytest.fixture
def own_lab(stack):
    def start(topology=CLOS, **options):
        return Lab(stack, stack.enter_context(softub.fabric.start(topology, **options)))

    return start
