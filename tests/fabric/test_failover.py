"""Cut cables, in virtual time."""

import os
import random

import pytest
from support.managed import CLOS, assert_bytes_move, start, total
from support.random_programs import STEPS, Program
from support.traffic import Stream, pattern, port

import softub.sim
from softub._topology._tables import Table

SEEDS = int(os.environ.get("SOFTUB_TEST_SEEDS", "24"))


def busiest_spine(fabric):
    return max(("spine0", "spine1"), key=lambda spine: port(fabric, "leaf0", spine)["bytes_sent"])


@pytest.mark.parametrize("size", [16 << 20, pytest.param(256 << 20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("leaf", ["leaf0", "leaf1"])
@pytest.mark.parametrize("managed", [True, False])
def test_a_write_survives_the_loss_of_its_spine(size, leaf, managed):
    fabric, backend = start(CLOS)
    with fabric:
        user, home = fabric.open("host0"), fabric.open("host3")
        segment, data = home.alloc(size), pattern(1 << 20) * (size >> 20)
        remote, jetty = user.import_segment(segment.grant()), user.create_jetty()
        if not managed:
            backend.stop_manager()
        jetty.post_write(remote, data)
        fabric.sleep(size * 8 / 400e9 / 2)
        cut = busiest_spine(fabric)
        spare = ({"spine0", "spine1"} - {cut}).pop()
        assert port(fabric, spare, "leaf1")["bytes_sent"] < size / 100
        fabric.link_down(leaf, cut)

        assert jetty.wait(timeout=1)[0].ok
        assert segment.buffer == data
        assert port(fabric, leaf, cut)["link_downs"] == 1
        assert port(fabric, spare, "leaf1")["bytes_sent"] > 0.45 * size
        assert user.counters()["retransmits"] > 0


def test_a_channel_finds_its_own_way_round_a_black_hole():
    fabric, backend = start("clos:hosts=2,leaves=2,spines=2")
    with fabric:
        stream = Stream(fabric.open("host0"), fabric.open("host1"), 8).start()
        fabric.sleep(5e-5)
        backend.stop_manager()
        # Its links stay up, so no switch routes round it.
        spine = list(fabric.counters()).index(busiest_spine(fabric))
        backend.network.set_routes(spine, Table({}, {}, None, {}))
        stream.finish()
        assert stream.user.counters()["failovers"] > 0


@pytest.mark.parametrize("mode", ["rol", "roi", "rot"])
def test_channels_move_off_a_port_that_goes_down(mode):
    with softub.sim.start("mesh:3") as fabric:
        stream = Stream(fabric.open("host0"), fabric.open("host1"), 8, mode=mode).start()
        fabric.sleep(5e-5)
        fabric.link_down("host0", "host1")
        stream.finish()
        assert stream.user.counters()["failovers"] > 0
        assert port(fabric, "host2", "host1")["bytes_sent"] > 4 << 20


@pytest.mark.parametrize("transport", ["rtp", "ctp"])
@pytest.mark.parametrize(
    "cables",
    [[("leaf0", "spine0"), ("leaf0", "spine1")], [("host0", "leaf0")], [("host3", "leaf1")]],
)
def test_without_a_path_the_peer_is_lost_in_time_and_found_again(cables, transport):
    with softub.sim.start(CLOS) as fabric:
        user, home = fabric.open("host0", timeout=0.01), fabric.open("host3")
        stream = Stream(user, home, 8, transport=transport).start()
        fabric.sleep(5e-5)
        for cable in cables:
            fabric.link_down(*cable)
        began = fabric.now
        errors = [done.error for done in stream.jetty.wait(8, timeout=1)]
        assert fabric.now - began < 1.01 * user.timeout
        assert isinstance(errors[-1], softub.PeerLost)
        assert "a path to it is up" in str(errors[-1])

        fabric.link_up(*cables[0])
        stream.segment.buffer[:] = bytes(len(stream.data))
        assert_bytes_move(user, home)
        stream.start().finish()


def test_a_lost_ctp_request_fails_even_while_the_peer_answers_others():
    with softub.sim.start("star:hosts=2,timeout=5ms") as fabric:
        user, home = fabric.open("host0"), fabric.open("host1")
        lost, busy = (
            Stream(user, home, 1, transport="ctp").start(),
            Stream(user, home, 1, 64, transport="ctp"),
        )
        fabric.sleep(1e-5)
        fabric.link_down("host1", "switch0")
        fabric.link_up("host1", "switch0")
        fabric.settle()
        for _ in range(14):
            busy.start()
            fabric.sleep(5e-4)
        assert busy.jetty.poll()[0].ok
        assert isinstance(lost.jetty.poll()[0].error, softub.PeerLost)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_programs_do_what_the_model_says_while_cables_come_and_go(seed):
    rng = random.Random(seed)
    shape = rng.choice([f"{CLOS},ports=2", CLOS, "mesh:2x2", "torus:5", "mesh:4,paths=all"])
    settings = {
        "balancing": rng.choice(["flow", "packet", "adaptive"]),
        "congestion": rng.choice(["none", "dcqcn", "caqm", "ldcp"]),
        "flow_control": rng.choice(["credits", "shared", "none"]),
        "buffer": rng.choice(["24KiB", "256KiB"]),
        "mtu": rng.choice([1024, 4096, 8192]),
        "error_rate": rng.choice([0, 1e-6]),
        "timeout": "1s",
    }
    spec = ",".join([shape, *(f"{key}={value}" for key, value in settings.items())])
    with softub.sim.start(spec, seed=seed) as fabric:
        devices = [fabric.open(f"host{n}") for n in (0, 0, 1, 3)]
        pairs = [rng.sample(devices, 2) for _ in range(4)]
        counters = [home.alloc(8) for _, home in pairs]
        programs = [Program(rng, *pair, c.grant()) for pair, c in zip(pairs, counters, strict=True)]
        cables = sorted({(link["a"], link["b"]) for link in fabric.describe()["links"]})
        for _ in range(STEPS):
            for program in programs:
                program.post()
                program.post_receive()
            cable = rng.choice(cables)
            for change in (fabric.link_down, fabric.link_up):
                fabric.sleep(rng.choice([0, 1e-7, 1e-6, 2e-5]))
                change(*cable)
        for program, counter in zip(programs, counters, strict=True):
            program.verify()
            assert sorted(program.counted) == [*range(int.from_bytes(counter.buffer, "little"))]
        assert total(fabric, "link_downs") > 0

        # No credit has leaked: with nothing left to send, no queue holds anything.
        fabric.settle()
        fabric.sleep(0.1)
        assert total(fabric, "queued_bytes") == 0


@pytest.mark.parametrize("transport", ["rtp", "ctp", "bypass"])
def test_a_cut_never_lets_the_last_byte_land_before_the_rest(transport):
    with softub.sim.start(CLOS) as fabric:
        stream = Stream(fabric.open("host0"), fabric.open("host3"), 1, 4 << 20, transport=transport)
        stream.data = b"\1" * len(stream.data)
        stream.start()
        fabric.sleep(4e-5)
        fabric.link_down("leaf0", busiest_spine(fabric))
        (done,) = stream.jetty.wait(timeout=1)
        assert done.ok == (transport == "rtp")
        assert stream.segment.buffer[-1] == done.ok == (stream.segment.buffer == stream.data)


@pytest.mark.parametrize("transport", ["rtp", "ctp", "bypass"])
@pytest.mark.parametrize("seed", range(3))
def test_writes_keep_their_order_when_a_shorter_queue_opens(transport, seed):
    with softub.sim.start(f"{CLOS},rate=10Gbps", seed=seed) as fabric:
        fabric.link_down("leaf0", "spine0")
        fabric.settle()
        load = Stream(fabric.open("host1"), fabric.open("host2"), 8).start()
        stream = Stream(fabric.open("host0"), fabric.open("host3"), 0, 4096, transport=transport)
        for number in range(100):
            stream.jetty.post_write(stream.remote, bytes([number]) * 4096)
        fabric.sleep(5e-4)
        fabric.link_up("leaf0", "spine0")
        assert all(done.ok for done in stream.jetty.wait(100, timeout=1))
        assert stream.segment.buffer == bytes([99]) * 4096
        load.finish()


def test_a_long_link_is_not_taken_for_a_broken_one():
    with softub.sim.start("star:hosts=2,delay=100us") as fabric:
        stream = Stream(fabric.open("host0"), fabric.open("host1"), 4).start()
        stream.finish()
        assert stream.user.counters()["retransmits"] == stream.user.counters()["failovers"] == 0


def test_an_import_outlives_a_channel_that_only_the_home_gave_up():
    with softub.sim.start("star:hosts=2") as fabric:
        # Its stamps outlast an outage. Fetching a new one would acknowledge the Home's response.
        user, home = fabric.open("host0", timeout=2), fabric.open("host1")
        remote = user.import_segment(home.alloc(8).grant())
        # The Home waits out the first outage, but not a second with the same response unacked.
        for request in (lambda: remote.read(8), lambda: remote.write(b"x")):
            assert home.counters()["channels_closed"] == 0
            request()
            fabric.link_down("host0", "switch0")
            fabric.sleep(2 * home.timeout)
            fabric.link_up("host0", "switch0")
            fabric.settle()
        assert home.counters()["channels_closed"] > user.counters()["channels_closed"] == 0
        assert_bytes_move(user, home)
