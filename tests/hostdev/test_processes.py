"""A host and a model in different processes, either of which may die or stop."""

import pytest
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
    host, card = claim_with(live, 5)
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
