"""One Jetty with work toward two Homes."""

import contextlib

import pytest
from support.bench import NS, US, Network
from support.virtual_pair import finish

from softub import PeerLost


@pytest.fixture
def star():
    """A user, a distant Home and a near one."""
    network = Network()
    switch = network.add_node()
    with contextlib.ExitStack() as stack:
        devices = []
        for delay in (20 * NS, 5 * US, 20 * NS):
            host = network.add_node()
            network.link(host, switch, delay=delay)
            devices.append(stack.enter_context(network.open(host)))
        yield network, *devices


def lend(home, user):
    memory = bytearray(1)
    return memory, user.import_segment(home.register(memory).grant())


def test_roi_orders_so_across_peers(star):
    network, user, *homes = star
    (far, to_far), (near, to_near) = (lend(home, user) for home in homes)
    jetty = user.create_jetty(mode="roi")
    jetty.post_write(to_far, b"\1", order="ro")
    jetty.post_write(to_near, b"\1", order="so")
    network.run_for(8 * US)
    assert (far, near) == (b"\1", b"\0")
    finish(jetty, 2)


def test_a_lost_peer_holds_up_no_other(star, mode):
    network, user, *homes = star
    (_, to_lost), (_, to_live) = (lend(home, user) for home in homes)
    homes[0].close()
    jetty = user.create_jetty(mode=mode)
    jetty.post_write(to_lost, b"\1", order="ro")
    jetty.post_write(to_live, b"\1", order="ro", wr_id="live")
    assert finish(jetty)[0].wr_id == "live"
    assert network.now < 100 * US
    assert isinstance(jetty.wait()[0].error, PeerLost)
    to_live.write(b"\2")
