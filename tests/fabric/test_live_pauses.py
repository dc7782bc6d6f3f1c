"""A pause of any process of a live fabric costs time and nothing else, and a refusal costs none."""

import pytest
from support.homes import pattern
from support.live import Load, load_between, pause, pids_of
from support.processes import wait_until

import softub
import softub.fabric


@pytest.fixture
def fabric():
    with softub.fabric.start("clos:hosts=4,leaves=2,spines=2") as fabric:
        yield fabric


@pytest.mark.slow
@pytest.mark.parametrize("role", ["part", "ubfm"])
def test_traffic_outlasts_a_pause(fabric, role):
    pids = pids_of(fabric)
    with load_between(fabric.open("host0"), fabric.open("host3")) as load:
        wait_until(lambda: load.rounds)
        pause(pids[role == "ubfm"])
        rounds = load.rounds
        wait_until(lambda: load.rounds > rounds + 1)
    assert pids_of(fabric) == pids
    fabric.open("host1")


class Lender:
    def __init__(self, name):
        self.device = softub.open(fabric=name, node="host3")
        self.segment = self.device.alloc(32 * Load.SIZE)

    def grant(self):
        return self.segment.grant()


@pytest.mark.slow
def test_a_write_outlasts_a_pause_of_its_home(fabric, spawn):
    home, device = spawn().make(Lender, fabric.name), fabric.open("host0")
    remote, jetty = device.import_segment(home.grant()), device.create_jetty()
    home.process.stop()
    jetty.post_write(remote, data := pattern(remote.size))
    pause(home.process.pid)
    assert jetty.wait()[0].ok
    assert remote.read(remote.size) == data


def test_a_refusal_is_named_without_a_wait(fabric):
    home = fabric.open("host3", name="store")
    ticket = home.alloc(8).grant()
    with pytest.raises(softub.PeerLost, match="it is in another partition"):
        fabric.open("host0", partition="other").import_segment(ticket)

    user = fabric.open("host0", name="user")
    fabric.allow("store", "web")
    with pytest.raises(softub.PeerLost, match="access list does not admit this device"):
        user.import_segment(ticket)
    fabric.allow("store", "user")
    assert user.import_segment(ticket).fetch_add(0, 1) == 0
