"""urma_perftest between two hosts of a managed fabric."""

from contextlib import ExitStack

import pytest
from abi.stock.programs import Site
from abi.stock.test_urma_perftest import ITERATIONS, TAKES, run
from support import namespaces
from support.managed import CLOS
from support.processes import Process

import softub.fabric


@pytest.fixture(scope="module")
def place(stock_environment):
    """A network namespace, since the server listens on all addresses, and a fabric in it."""
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with Process() as process:
        host = namespaces.Host(process, "127.0.0.1")
        host.run("ip link set lo up")
        fabric = process.make(softub.fabric.start, CLOS, name="stock")
        yield host, fabric
        fabric.close()


@pytest.mark.parametrize("test", TAKES)
def test_perftest_gives_figures(place, stock_environment, tmp_path, test):
    host, fabric = place

    def crossed():
        return sum(fabric.counters(spine)["packets_sent"] for spine in ("spine0", "spine1"))

    before = crossed()
    with ExitStack() as stack:
        sites = []
        for node in ("host0", "host3"):
            variables = stock_environment | {"SOFTUB_FABRIC": "stock", "SOFTUB_NODE": node}
            sites.append(stack.enter_context(Site(host, host.address, variables, tmp_path)))
        run(sites, test, "")
    assert crossed() - before >= ITERATIONS
