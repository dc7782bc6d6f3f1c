"""A busy channel on the wire lends its pages to the kernel, from a ring that it reuses."""

import zlib
from pathlib import Path

import pytest
from support.confinement import forbid
from support.homes import Home, pattern
from support.processes import MAX_WAIT, wait_until
from support.users import User

import softub

# It earns a ring with the first 8 MiB, and then goes round it several times.
SIZE = 24 << 20


def pipes():
    return sum(entry.is_fifo() for entry in Path("/proc/self/fd").iterdir())


class Watched(User):
    def pipes_gained_by_a_write(self, seed=0):
        self.before = pipes()
        self.remote.write(pattern(SIZE, seed))
        return pipes() - self.before

    def wait_for_pipes_to_close(self):
        wait_until(lambda: pipes() == self.before)


def assert_undamaged(home, seed=0):
    assert home.checksum() == zlib.crc32(pattern(SIZE, seed))
    assert home.counters()["icrc_errors"] == home.counters()["malformed"] == 0


@pytest.mark.parametrize("faults", [None, "loss=0.01,reorder=0.01,duplicate=0.01,seed=1"])
def test_the_bytes_arrive_and_an_idle_channel_gives_its_ring_back(spawn, faults):
    home = spawn().make(Home, size=SIZE)
    user = spawn().make(Watched, home.grant(), path="wire", faults=faults)
    for seed in range(2):
        assert user.pipes_gained_by_a_write(seed) == 2
        assert_undamaged(home, seed)
        user.wait_for_pipes_to_close()


def test_more_peers_than_rings(spawn):
    homes = [spawn().make(Home, size=SIZE) for _ in range(6)]
    with softub.open(path="wire", timeout=MAX_WAIT / 2) as device:
        jetty = device.create_jetty()
        for seed, home in enumerate(homes):
            jetty.post_write(device.import_segment(home.grant()), pattern(SIZE, seed))
        assert all(done.ok for done in jetty.wait(len(homes), MAX_WAIT))
    for seed, home in enumerate(homes):
        assert_undamaged(home, seed)


def test_what_waits_for_a_stopped_peer_is_not_overwritten(spawn):
    stopped, busy = (spawn().make(Home, size=SIZE) for _ in range(2))
    with softub.open(path="wire", timeout=MAX_WAIT / 2) as device:
        first, second = (device.import_segment(home.grant()) for home in (stopped, busy))
        first.write(pattern(SIZE, 1))
        stopped.process.stop()
        jetty = device.create_jetty()
        jetty.post_write(first, pattern(SIZE, 2))
        second.write(pattern(SIZE, 3))
        wait_until(lambda: device.counters()["timeouts"] > 1)
        stopped.process.resume()
        assert jetty.wait(1, MAX_WAIT)[0].ok
    assert_undamaged(stopped, 2)
    assert_undamaged(busy, 3)


# UBSan opens a pipe to check an object's type, and reports an error when it cannot.
@pytest.mark.parametrize(
    "call", [pytest.param("pipe2", marks=pytest.mark.unsanitized), "vmsplice", "splice"]
)
def test_it_copies_where_a_call_is_forbidden(spawn, call):
    home, process = spawn().make(Home, size=SIZE), spawn()
    user = process.make(Watched, home.grant(), path="wire")
    process.call(forbid, call)
    assert user.pipes_gained_by_a_write() == 0
    assert_undamaged(home)
    assert user.counters()["send_errors"] == 0


@pytest.mark.parametrize("offloads", ["tx-udp-segmentation on", "tx off", "sg off"])
def test_between_hosts(hosts, spawn, offloads):
    hosts[1].run(f"ethtool -K eth0 {offloads}")
    one, other = ({"address": host.address, "trusted": True} for host in hosts)
    home = hosts[0].adopt(spawn()).make(Home, size=SIZE, **one)
    hosts[1].adopt(spawn()).make(User, home.grant(), **other).write(bytes(pattern(SIZE)))
    assert_undamaged(home)
