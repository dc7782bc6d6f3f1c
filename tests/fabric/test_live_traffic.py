"""Bytes across live switches, while links and processes fail."""

import os
import signal
import zlib

import pytest
from support.homes import Home, pattern
from support.live import addresses, has_ended, load_between
from support.managed import CLOS, assert_bytes_move, endpoints, total
from support.processes import MAX_WAIT, wait_until

import softub
import softub.fabric
import softub.sim

SPINES = "spine0", "spine1"


@pytest.fixture(scope="module")
def shared():
    with softub.fabric.start(CLOS) as fabric:
        yield fabric


@pytest.fixture
def fabric(shared):
    """Its devices close with the test."""
    with softub.fabric.connect(shared.name) as fabric:
        yield fabric


@pytest.mark.slow
def test_a_long_write_survives_the_loss_of_its_spine():
    size = 256 << 20
    # Slow links keep the write going for seconds, however fast the machine.
    with softub.fabric.start(f"{CLOS},rate=1Gbps") as fabric:
        user, segment = fabric.open("host0"), fabric.open("host3").alloc(size)
        data, jetty = pattern(size), user.create_jetty()

        def carried():
            return {spine: fabric.counters(spine)["bytes_sent"] for spine in SPINES}

        jetty.post_write(user.import_segment(segment.grant()), data)
        wait_until(lambda: max(carried().values()) > size // 16)
        spare, busy = sorted(SPINES, key=carried().get)
        fabric.link_down("leaf0", busy)
        before = carried()
        assert sum(before.values()) < size // 2

        assert jetty.wait(1, MAX_WAIT)[0].ok
        assert zlib.crc32(segment.buffer) == zlib.crc32(data)
        after = carried()
        assert after[spare] - before[spare] > size // 2
        assert after[busy] - before[busy] < size // 64
        ports = {port["to"]: port for port in fabric.counters("leaf0")["ports"]}
        assert (ports[busy]["link_downs"], ports[spare]["link_downs"]) == (1, 0)


def test_cutting_the_last_path_loses_the_peer_until_it_is_restored(fabric):
    segment = fabric.open("host3").alloc(8)
    remote = fabric.open("host0", timeout=1).import_segment(segment.grant())
    remote.write(b"before")
    for spine in SPINES:
        fabric.link_down("leaf1", spine)
    try:
        with pytest.raises(softub.PeerLost):
            remote.write(b"during")
        with pytest.raises(softub.PathUnavailable, match="no working link leads to host2"):
            fabric.open("host2")
        assert segment.buffer[:6] == b"before"
    finally:
        for spine in SPINES:
            fabric.link_up("leaf1", spine)
        fabric.settle()
    remote.write(b"after!")
    assert segment.buffer[:6] == b"after!"


def test_a_host_that_is_unplugged_comes_back(fabric):
    user, home = fabric.open("host0"), fabric.open("host3")
    fabric.unplug("host3")
    fabric.settle()
    assert [n["name"] for n in fabric.describe()["nodes"] if not n["reachable"]] == ["host3"]
    fabric.plug("host3")
    fabric.settle()
    assert_bytes_move(user, home)


@pytest.mark.slow
def test_sixteen_to_one_drops_and_resends_nothing():
    each = 8 << 20
    with softub.fabric.start("clos:hosts=17,leaves=4,spines=2,rate=2Gbps") as fabric:
        segment = fabric.open("host16").alloc(16 * each)
        data = pattern(16 * each)
        users = [fabric.open(f"host{n}") for n in range(16)]
        senders = [(user.create_jetty(), user.import_segment(segment.grant())) for user in users]
        for n, (jetty, remote) in enumerate(senders):
            jetty.post_write(remote, data[n * each :][:each], offset=n * each)
        assert all(jetty.wait(1, MAX_WAIT)[0].ok for jetty, _ in senders)
        assert segment.buffer == data
        assert total(fabric, "credit_stalls") > 0
        assert total(fabric, "dropped") == total(fabric, "entity_stalled") == 0
        assert [user.counters()["retransmits"] for user in users] == [0] * 16


def test_another_partition_gets_nothing_with_a_valid_ticket(fabric):
    home = fabric.open("host3", partition="red")
    segment = home.alloc(8)
    ticket = segment.grant()
    with pytest.raises(softub.PeerLost, match="partition"):
        fabric.open("host0", partition="blue", timeout=0.3).import_segment(ticket)
    assert home.counters()["packets_received"] == 0
    assert fabric.counters("host3")["wrong_partition"] > 0
    fabric.open("host0", partition="red").import_segment(ticket).write(b"red")
    assert segment.buffer[:3] == b"red"


def test_killing_the_ubfm_under_load_fails_nothing_and_changes_no_address(fabric):
    user, home = fabric.open("host0", name="user"), fabric.open("host3")
    fabric.settle()
    before = fabric.describe()
    with load_between(user, home) as load:
        wait_until(lambda: load.rounds)
        os.kill(before["ubfm"]["pid"], signal.SIGKILL)
        wait_until(lambda: has_ended(before["ubfm"]["pid"]))
        rounds = load.rounds
        # There is no UBFM yet, so this waits for the successor.
        with fabric.open("host1") as late:
            assert_bytes_move(late, home)
        assert load.rounds > rounds
    fabric.settle()
    after = fabric.describe()
    assert after["ubfm"]["term"] == before["ubfm"]["term"] + 1
    assert addresses(after) == addresses(before)
    assert after["routes"] == before["routes"]
    assert user.counters()["requests_failed"] == 0


def test_an_endpoint_that_is_killed_keeps_its_eid_on_another_node(fabric, spawn):
    user = fabric.open("host0")
    first = spawn().make(Home, fabric=fabric.name, node="host1", name="store")
    old = user.import_segment(ticket := first.grant())
    old.write(b"first")
    assert first.peek(5) == b"first"
    first.process.kill()

    second = spawn().make(Home, fabric=fabric.name, node="host3", name="store")
    new = second.grant()
    assert new.eid == ticket.eid
    assert endpoints(fabric)["store"]["node"] == "host3"
    user.import_segment(new).write(b"again")
    with pytest.raises(softub.AccessDenied):
        old.write(b"stale")
    assert second.peek(5) == b"again"


@pytest.mark.slow
def test_a_stopped_device_does_not_hold_others_up_for_good(fabric, spawn):
    size = 32 << 20
    stopped = spawn().make(Home, size=size, fabric=fabric.name, node="host3")
    remotes = [fabric.open("host0", timeout=MAX_WAIT) for _ in range(4)]
    remotes = [(user.create_jetty(), user.import_segment(stopped.grant())) for user in remotes]
    # This opens their windows, so that together they overfill its ring.
    for _, remote in remotes:
        remote.write(bytes(size))
    stopped.process.stop()
    data = pattern(size)
    for jetty, remote in remotes:
        jetty.post_write(remote, data)

    # Over the same links, to the same node, before and after it gives the stopped one up.
    assert_bytes_move(fabric.open("host0"), fabric.open("host3"), 8 << 20)
    wait_until(lambda: fabric.counters("host3")["entity_stalled"])
    assert_bytes_move(fabric.open("host0"), fabric.open("host3"), 8 << 20)
    stopped.process.resume()
    assert all(jetty.wait(1, MAX_WAIT)[0].ok for jetty, _ in remotes)
    assert stopped.checksum() == zlib.crc32(data)


def program(fabric):
    devices = [fabric.open(f"host{n}", name=f"rank{n}", partition="job") for n in range(4)]
    segments = [device.alloc(1 << 18) for device in devices]
    seen = [device.eid for device in devices]
    for n, device in enumerate(devices):
        fabric.publish(device, f"memory{n}", segments[n].grant())
    for n, device in enumerate(devices):
        if n == 2:
            fabric.link_down("leaf0", "spine0")
        for m in set(range(4)) - {n}:
            remote = device.import_segment(fabric.fetch(device, f"memory{m}"))
            remote.write(pattern(50_000, 4 * n + m), 8 + n * 50_000)
            seen += [remote.fetch_add(0, n + 1), remote.read(1 << 18)]
    inbox, outbox, message = devices[3].create_jetty(), devices[0].create_jetty(), bytearray(9000)
    inbox.post_recv(message)
    outbox.post_send(devices[0].import_jetty(inbox.grant()), pattern(9000), immediate=7)
    seen += [inbox.wait(1, 5)[0].immediate, message]
    fabric.settle()
    return seen, [bytes(segment.buffer) for segment in segments], fabric.describe()["routes"]


def test_one_program_gives_the_same_data_live_and_simulated():
    with softub.fabric.start(CLOS) as live, softub.sim.start(CLOS) as simulated:
        result = program(live)
        assert result == program(simulated)
    assert result[1][3][8:50_008] == pattern(50_000, 3)
