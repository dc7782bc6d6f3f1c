"""Between two hosts, a handshake whose link is down."""

import logging
import time

import pytest
from support.engines import SIZE, Peer
from support.processes import wait_until

from softub.transfer import TransferNotify, TransferOpcode

pytestmark = pytest.mark.slow

NOTE = TransferNotify("request", "done")


class Logged(Peer):
    def __init__(self, **options):
        super().__init__(trusted=True, **options)
        self.lines = []
        logging.getLogger("softub.transfer").addFilter(lambda r: self.lines.append(r.getMessage()))

    def said(self):
        return self.lines

    def write_and_notify(self, where):
        name, base = where
        return self.engine.transfer_sync(name, self.base, base, SIZE, TransferOpcode.Write, NOTE)

    def submit(self, where):
        return self.engine.transfer_submit_write(where[0], self.base, where[1], SIZE)


def engines(hosts, spawn, **options):
    return [host.adopt(spawn()).make(Logged, host=host.address, **options) for host in hosts]


@pytest.mark.parametrize("side", [0, 1])
def test_notifications_and_new_registrations_take_another_rail(joined, spawn, side):
    ours, theirs = engines(joined, spawn, devices="eth0,eth1", timeout=10)
    name, base = theirs.where()
    assert ours.write((name, base), 8) == 0
    joined[side].run("ip link set eth0 down")

    assert ours.write_and_notify((name, base)) == 0
    assert theirs.call("register_memory", base + SIZE, SIZE) == 0
    assert ours.write((name, base + SIZE)) == 0

    assert theirs.bytes(0, 2 * SIZE) == 2 * ours.bytes()
    assert theirs.call("get_notifies") == [NOTE]
    theirs.process.kill()
    assert ours.write((name, base)) == -1
    assert "nothing listens" in ours.said()[-1]


def test_first_contact_through_a_store_takes_another_rail(joined, spawn, tmp_path):
    store = str(tmp_path / "names.db")
    ours, theirs = engines(joined, spawn, devices="eth0,eth1", server=store, timeout=10)
    joined[0].run("ip link set eth0 down")

    assert ours.write_and_notify(theirs.where()) == 0

    assert theirs.bytes() == ours.bytes()


@pytest.mark.parametrize(
    ("name", "why"),
    [("198.51.100.9:1234", "Network is unreachable"), ("192.0.2.9:1234", "No route to host")],
)
def test_a_first_contact_that_the_kernel_refuses_fails_with_its_cause(hosts, spawn, name, why):
    (ours,) = engines(hosts[:1], spawn, timeout=10)

    assert ours.write((name, 4096)) == -1

    assert f"cannot write to '{name}': no handshake" in ours.said()[-1]
    assert why in ours.said()[-1]


def test_a_peer_that_has_been_reached_is_waited_for_without_a_route(hosts, spawn):
    ours, theirs = engines(hosts, spawn)
    where = theirs.where()
    assert ours.call("send_probe", where[0]) == 0
    hosts[0].run("ip link set eth0 down")

    batch = ours.submit(where)
    wait_until(ours.said)
    time.sleep(0.5)
    hosts[0].run("ip link set eth0 up")

    assert ours.call("get_batch_transfer_status", [batch]) == 0
    assert theirs.bytes() == ours.bytes()
    (said,) = ours.said()
    assert f"still waiting for '{where[0]}'" in said
    assert "Network is unreachable" in said
