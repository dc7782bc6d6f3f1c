"""Between two hosts, `tc` holds a rail's packets and releases them later."""

import json
import time

import pytest
from support.engines import Peer
from support.keys import KeyFile
from support.processes import wait_until

pytestmark = pytest.mark.slow

BLOCK = 1 << 16


class Filler(Peer):
    def fill(self, where, value):
        self.memory[:BLOCK] = bytes([value]) * BLOCK
        return self.write(where, BLOCK)

    def last_eid(self):
        return self.engine.devices[-1].eid

    def ping_last_device(self, eid):
        return self.engine.devices[-1].ping(eid)


@pytest.fixture(params=["key", "trusted"])
def trust(request, tmp_path):
    if request.param == "trusted":
        return {"trusted": True}
    return {"key": str(KeyFile(tmp_path / "fabric.key"))}


def shape(host, rate):
    host.run(f"tc qdisc replace dev eth1 root handle 1: tbf rate {rate} burst 1600 limit 64mb")


def hold(host):
    shape(host, "1kbit")


def held_bytes(host):
    return json.loads(host.run("tc -s -j qdisc show dev eth1"))[0]["backlog"]


def release(host, ours, theirs):
    """Returns once the peer has had all that was held."""
    assert held_bytes(host) > BLOCK / 8
    shape(host, "1gbit")
    # The queue moves when another packet joins it, and the answer to that one comes last.
    ours.ping_last_device(theirs.last_eid())
    assert held_bytes(host) == 0


def test_a_slice_that_moved_to_another_rail_never_lands_from_its_first(joined, spawn, trust):
    a, _ = joined
    ours, theirs = (
        host.adopt(spawn()).make(Filler, host=host.address, devices="eth0,eth1", **trust)
        for host in joined
    )
    where = theirs.where()
    assert [ours.fill(where, 0) for _ in range(2)] == [0, 0]
    hold(a)
    start = time.monotonic()

    assert [ours.fill(where, value) for value in (1, 1, 2)] == [0, 0, 0]

    time.sleep(max(start + 5.5 - time.monotonic(), 0))
    release(a, ours, theirs)
    assert set(theirs.bytes(0, BLOCK)) == {2}
    wanted = theirs.counter("bytes_received")[1] + 8 * BLOCK
    wait_until(lambda: ours.fill(where, 3) == 0 and theirs.counter("bytes_received")[1] > wanted)


def test_a_failed_write_never_lands_on_another_engines(joined, spawn, trust):
    a, b = joined
    theirs = b.adopt(spawn()).make(Filler, host=b.address, devices="eth1", **trust)
    far = a.adopt(spawn()).make(Filler, host=a.address, devices="eth1", timeout=1, **trust)
    near = b.adopt(spawn()).make(Filler, host=b.address, **trust)
    where = theirs.where()
    assert far.fill(where, 0) == 0
    hold(a)

    assert far.fill(where, 1) == -1
    assert near.fill(where, 2) == 0

    release(a, far, theirs)
    assert set(theirs.bytes(0, BLOCK)) == {2}
