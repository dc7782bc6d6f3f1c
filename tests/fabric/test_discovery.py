"""What the UBFM finds in-band, and how it follows changes to the wiring."""

import dataclasses
import itertools
import json

import pytest
from support import managed
from support.managed import CLOS, assert_bytes_move, links, reachable, total, ubfm_counters
from support.work import at_most_calls

import softub
import softub.sim
from softub._management import _packets
from softub._topology._loading._load import load_topology
from softub.fabric._ubfm._policy import Policy

MILLISECOND = 1e-3


@pytest.mark.parametrize(
    "spec", ["star:hosts=3", CLOS, "mesh:2x3", "torus:3x3", "star:hosts=2,ports=20"]
)
def test_every_host_reaches_every_other(spec):
    topology = load_topology(spec)
    names = [node.name for node in topology.nodes]
    with softub.sim.start(spec) as fabric:
        found = json.loads(json.dumps(fabric.describe()))
        assert [(n["name"], n["kind"], n["cna"]) for n in found["nodes"]] == [
            (node.name, node.kind, number << 6) for number, node in enumerate(topology.nodes, 1)
        ]
        assert {
            frozenset([(k["a"], k["a_port"]), (k["b"], k["b_port"])]) for k in found["links"]
        } == {frozenset([(names[k.a], k.a_port), (names[k.b], k.b_port)]) for k in topology.links}
        states = {(link["up"], link["lmsm"], link["dll"]) for link in found["links"]}
        assert states == {(True, "Link_Active", "DLL_Normal")}
        assert all(found["routes"][name] for name in names)

        devices = [fabric.open(node.name) for node in topology.nodes if node.kind == "host"]
        for user, home in itertools.permutations(devices, 2):
            assert_bytes_move(user, home)
        assert ubfm_counters(fabric)["retries"] == total(fabric, "dropped") == 0


def test_a_cable_that_the_managers_topology_lacks_is_found_and_used():
    real = load_topology("star:hosts=2")
    told = dataclasses.replace(real, links=real.links[:1])
    fabric, _ = managed.start(real, policy=Policy.of(told))
    assert links(fabric)["host1", "switch0"]["up"]
    assert_bytes_move(fabric.open("host0"), fabric.open("host1"))


def test_a_node_that_the_manager_has_no_name_for_goes_by_its_guid():
    policy = dataclasses.replace(Policy.of(load_topology("star:hosts=2")), names={})
    fabric, _ = managed.start("star:hosts=2", policy=policy)
    assert [n["name"] == n["guid"] for n in fabric.describe()["nodes"]] == [True] * 3


@pytest.mark.parametrize("slowness", ["delay=1s", "rate=1Mbps", "allocation_time=1ms"])
def test_the_manager_is_as_patient_as_the_fabric_is_slow(slowness):
    with softub.sim.start(f"{CLOS},{slowness}") as fabric:
        fabric.open("host3")
        assert ubfm_counters(fabric)["retries"] == 0


def test_the_managers_own_node_answers_in_no_time():
    with softub.sim.start("mesh:2") as fabric:
        fabric.sleep(1)
        before = fabric.now
        with fabric.open("host0"):
            assert fabric.now == before


def test_an_idle_fabric_sends_nothing():
    with softub.sim.start(CLOS, trace=True) as fabric:
        fabric.sleep(MILLISECOND)
        before = len(fabric.trace())
        fabric.sleep(100)
        assert len(fabric.trace()) == before > 0


def test_a_link_failure_and_its_repair_are_reported_and_routed_round():
    with softub.sim.start(CLOS) as fabric:
        a, b = fabric.open("host0"), fabric.open("host3")
        routes = fabric.describe()["routes"]
        fabric.link_down("leaf1", "spine0")
        fabric.sleep(10 * MILLISECOND)
        link = links(fabric)["leaf1", "spine0"]
        assert not link["up"]
        assert link["lmsm"] != "Link_Active"
        for route in fabric.describe()["routes"]["leaf1"]:
            assert link["a_port"] not in route["shortest"] + route["backup"]
        assert_bytes_move(a, b)

        fabric.link_up("spine0", "leaf1")
        fabric.sleep(1)
        assert fabric.describe()["routes"] == routes
        assert_bytes_move(b, a)


def test_a_survey_that_finds_no_change_writes_nothing():
    with softub.sim.start(CLOS) as fabric:
        before = ubfm_counters(fabric)["requests"]
        fabric.settle()
        assert ubfm_counters(fabric)["requests"] - before == len(reachable(fabric))


def test_a_node_that_was_absent_at_the_start_is_hot_plugged():
    topology = load_topology(CLOS)
    backend = managed.VirtualBackend(topology)
    with softub.fabric.Fabric(topology, backend) as fabric:
        fabric.unplug("host3")
        backend.start_manager()
        fabric.settle()
        assert "host3" not in [node["name"] for node in fabric.describe()["nodes"]]
        with pytest.raises(softub.PathUnavailable, match="no working link leads to host3"):
            fabric.open("host3")
        fabric.plug("host3")
        fabric.sleep(1)
        assert "host3" in reachable(fabric)
        assert_bytes_move(fabric.open("host0"), fabric.open("host3"))


def test_an_unplugged_node_is_lost_and_comes_back_with_its_devices():
    with softub.sim.start(CLOS) as fabric:
        a, b = fabric.open("host0"), fabric.open("host3")
        segment = b.alloc(64)
        fabric.unplug("host3")
        with pytest.raises(softub.PeerLost):
            a.import_segment(segment.grant()).write(b"x")
        assert "host3" not in reachable(fabric) | fabric.describe()["routes"].keys()
        fabric.plug("host3")
        fabric.settle()
        assert_bytes_move(a, b)


def test_plugging_a_node_leaves_out_the_cables_that_were_pulled():
    with softub.sim.start(CLOS) as fabric:
        fabric.link_down("leaf0", "spine0")
        fabric.unplug("spine0")
        fabric.plug("spine0")
        fabric.settle()
        assert [pair for pair, link in links(fabric).items() if not link["up"]] == [
            ("leaf0", "spine0")
        ]


def test_both_halves_of_a_split_fabric_work_and_it_heals():
    with softub.sim.start(CLOS) as fabric:
        devices = [fabric.open(f"host{n}") for n in range(4)]
        for spine in ("spine0", "spine1"):
            fabric.link_down("leaf0", spine)
        fabric.settle()
        assert reachable(fabric) == {"host0", "host1", "leaf0"}
        assert links(fabric)["host3", "leaf1"]["up"] is None
        assert_bytes_move(devices[0], devices[1])
        assert_bytes_move(devices[2], devices[3])

        # Long enough for the far side to give up reporting it.
        devices[2].close()
        fabric.sleep(1)
        fabric.link_up("leaf0", "spine1")
        devices[2] = fabric.open("host2")
        assert_bytes_move(devices[2], devices[0])
        assert_bytes_move(devices[1], devices[3])
        assert [each["eid"] for each in fabric.describe()["endpoints"]] == [d.eid for d in devices]


@pytest.mark.parametrize("microseconds", range(0, 12, 2))
def test_a_second_failure_in_the_middle_of_the_repair(microseconds):
    with softub.sim.start("torus:3x3") as fabric:
        a = fabric.open("host0")
        fabric.link_down("host0", "host1")
        fabric.sleep(microseconds * 0.25e-6)
        fabric.link_down("host0", "host2")
        assert_bytes_move(a, fabric.open("host2"))
        fabric.settle()
        assert len(reachable(fabric)) == 9


def test_lost_management_packets_are_sent_again(monkeypatch):
    decode, arrivals = _packets.decode, itertools.count()

    def damage_some(packet):
        return decode(packet if next(arrivals) % 11 else packet[:-1])

    monkeypatch.setattr(_packets, "decode", damage_some)
    with softub.sim.start(CLOS) as fabric:
        assert_bytes_move(fabric.open("host0"), fabric.open("host3"))
        assert ubfm_counters(fabric)["retries"] > 0


def test_a_silent_node_is_left_out_until_it_answers(monkeypatch):
    fabric, backend = managed.start(CLOS)
    with monkeypatch.context() as patch:
        patch.setattr(backend.part.agents[3], "receive", lambda message: None)
        fabric.settle()
        assert fabric.describe()["ubfm"]["silent"] == ["host3"]
        assert_bytes_move(fabric.open("host0"), fabric.open("host2"))
    fabric.sleep(1)
    assert "host3" in reachable(fabric)


def test_a_sweep_finds_what_no_report_told_of(monkeypatch):
    fabric, backend = managed.start(CLOS, sweep=10**12)
    for agent in backend.part.agents.values():
        monkeypatch.setattr(agent, "link_changed", lambda port, up: None)
    fabric.link_down("leaf1", "host3")
    fabric.sleep(0.5)
    assert "host3" in reachable(fabric)
    fabric.sleep(1)
    assert "host3" not in reachable(fabric)


def test_more_than_256_nodes_are_refused():
    with pytest.raises(softub.LimitReached, match=r"257 nodes.*at most 256"):
        softub.sim.start("star:hosts=256")
    with pytest.raises(softub.LimitReached, match="more than 256 nodes"):
        managed.start("star:hosts=256")


def test_an_eid_plan_too_small_for_the_fabric_is_refused():
    topology = load_topology(CLOS)
    small = dataclasses.replace(topology, eids=topology.eids._replace(node_bits=2))
    with pytest.raises(softub.LimitReached, match="raise node_bits"):
        softub.sim.start(small)


def test_a_16_host_clos_comes_up_with_little_work():
    topology = load_topology("clos:hosts=16,leaves=4,spines=4")
    with at_most_calls(400_000):
        fabric = softub.sim.start(topology)
    with fabric:
        assert len(reachable(fabric)) == 24


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["torus:16x16", "torus:256", "clos:hosts=232,leaves=16,spines=8"])
def test_256_nodes(spec):
    with softub.sim.start(spec) as fabric:
        assert len(reachable(fabric)) == 256
        assert_bytes_move(fabric.open("host1"), fabric.open("host136"))
