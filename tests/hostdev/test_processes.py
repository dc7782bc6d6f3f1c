"""A host and a model in different processes, either of which may die or stop."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.homes import pattern
from support.models import Probe, serve
from support.processes import Process, run_script, wait_until

import softub
from softub.hostdev import scan


@pytest.fixture
def far(live):
    with Process() as process:
        yield process.make(serve, Probe, fabric=live.name, node="host1", name="card")
    wait_until(lambda: not any(each["node"] for each in live.describe()["endpoints"]))


def claim_with(live, timeout):
    """The short timeout must not fail the claim itself on a busy machine."""
    host = live.open("host0", timeout=timeout)
    wait_until(lambda: scan(host, name="card"))
    return host, scan(host, name="card")[0].claim()


def test_a_model_that_dies_fails_waits_and_accesses(live, far):
    host, card = claim_with(live, None)
    with host:
        assert card.read(Probe.counter) == 1
        far.process.kill()
        for attempt in card.wait, lambda: card.read(Probe.counter), card.mask:
            with pytest.raises(softub.PeerLost, match="on card: it has left the fabric"):
                attempt()


@pytest.mark.slow
def test_a_handler_that_hangs_or_a_process_that_stops_times_out(live, far):
    host, card = claim_with(live, 1)
    with host:
        with pytest.raises(softub.PeerLost, match=r"write of hang .* did not answer for 1 s"):
            card.write(Probe.hang, 1)
        far.release()
        assert card.read(Probe.counter) == 1
        far.process.stop()
        with pytest.raises(softub.PeerLost, match="did not answer for 1 s"):
            card.read(Probe.counter)
        far.process.resume()
        # The late answer, 2, is not taken for this one's.
        assert card.read(Probe.counter) == 3


def claim_and_write(fabric_name):
    card = scan(softub.open(fabric=fabric_name, node="host2"))[0].claim()
    card.write(Probe.scratch, 1)
    return card


def test_a_model_whose_host_dies_goes_to_the_next(live, far):
    with live.open("host0") as host, Process() as first:
        first.make(claim_and_write, live.name)
        (function,) = scan(host)
        with pytest.raises(softub.AccessDenied, match="another host"):
            function.claim()
        eid = {each["eid"] for each in live.describe()["endpoints"] if each["node"] == "host2"}
        first.kill()
        wait_until(lambda: not eid & {each["eid"] for each in live.describe()["endpoints"]})
        live.settle()
        assert function.claim().read(Probe.scratch) == 7


def test_a_program_may_exit_in_mid_dma_with_nothing_closed():
    done = run_script("""
        import softub
        from softub.hostdev import Model, scan

        fabric = softub.sim.start("star:hosts=2")
        model = Model().serve(fabric.open("host1"))
        mapping = scan(fabric.open("host0"))[0].claim().map(bytearray(1 << 20))
        model.later(lambda: print(len(model.dma_read(mapping.address, mapping.size))))
        fabric.sleep(5e-6)
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


class Driver:
    def __init__(self, fabric_name, size):
        self.card = claim_and_write(fabric_name)
        self.memory = bytearray(size)
        self.mapping = self.card.map(self.memory)

    def address(self):
        return self.mapping.address

    def contents(self):
        return self.memory


@pytest.mark.slow
def test_a_long_dma_outlasts_a_pause_of_its_host(live):
    data = bytes(pattern(8 << 20))
    with (
        live.open("host1", timeout=10) as device,
        Probe().serve(device) as model,
        Process() as process,
        ThreadPoolExecutor() as pool,
    ):
        driver = process.make(Driver, live.name, len(data))
        address = driver.address()
        process.stop()
        written = pool.submit(model.dma_write, address, data)
        time.sleep(1.5)  # a node holds a stopped device's packets for 0.5 s
        process.resume()
        written.result()
        assert driver.contents() == data
        assert model.dma_read(address, len(data)) == data
    wait_until(lambda: not any(each["node"] for each in live.describe()["endpoints"]))


def test_a_scan_waits_for_a_stopped_model_unless_it_has_a_timeout(live, far):
    with live.open("host0") as host, ThreadPoolExecutor() as pool:
        far.process.stop()
        waiting = pool.submit(scan, host)
        assert scan(host, timeout=0.3) == []
        far.process.resume()
        assert [each.name for each in waiting.result()] == ["card"]
