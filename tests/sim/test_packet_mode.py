"""Scenarios at packet level, and those that cannot finish."""

import dataclasses
import re

import pytest

import softub
from softub._topology._loading._load import load_topology
from softub._topology._tables import Routes, Table, Ways
from softub.sim import _packets
from softub.sim._model import NS3_UB, Credits, Model
from softub.sim._scenario import Fault, Scenario, Task

MIB = 1 << 20
US = 10**6
CLOS = "clos:hosts=4,leaves=2,spines=2"


def run(spec, *tasks, **rest):
    return _packets.run(Scenario(name="test", topology=load_topology(spec), tasks=tasks, **rest))


def wire_time(size):
    return size * 8 * 10**12 / 400e9


def test_ns3_ub_takes_138_50_ns_for_a_write_through_one_switch():
    assert run("star:hosts=2", Task(0, 0, 1, 64), model=NS3_UB).completions == [138_500]


def test_a_transfer_takes_as_long_as_a_devices_does():
    (simulated,) = run("star:hosts=2", Task(0, 0, 1, MIB)).completions
    with softub.sim.start("star:hosts=2") as fabric:
        user, home = fabric.open("host0"), fabric.open("host1")
        remote = user.import_segment(home.alloc(MIB).grant())
        began = fabric.now
        remote.write(bytes(MIB))
        assert simulated / 1e12 == pytest.approx(fabric.now - began, rel=0.005)


@pytest.mark.parametrize("model", [Model(), NS3_UB], ids=["softub", "ns-3-ub"])
@pytest.mark.parametrize("op", ["write", "read", "send", "store", "load"])
def test_each_operation_moves_its_bytes_the_right_way(model, op):
    result = run("star:hosts=2", Task(0, 0, 1, MIB + 1, op), Task(1, 1, 0, 0, op), model=model)
    sent = {port.node: port.bytes for port in result.traffic}
    giver = 1 if op in ("read", "load") else 0
    assert MIB < sent[giver] < 1.15 * MIB
    assert sent[1 - giver] < 0.2 * MIB
    assert result.completions[0] == pytest.approx(wire_time(sent[giver]), rel=0.03)
    assert result.completions[1] > 0


@pytest.mark.slow
def test_a_task_may_be_over_2_gib():
    size = (4 << 30) + 5
    (end,) = run("mesh:2,mtu=8192", Task(0, 0, 1, size)).completions
    assert end == pytest.approx(wire_time(size), rel=0.03)


def test_a_task_starts_its_delay_after_its_phases():
    result = run(
        "star:hosts=2",
        Task(0, 0, 1, MIB, phase=7),
        Task(1, 0, 0, 0, "compute", delay=50 * US, phase=7),
        Task(2, 1, 0, 8, delay=3 * US, phase=1, after=(7, 99)),
        Task(3, 1, 1, 8, phase=2, after=(1,)),
    )
    assert result.starts == [0, 50 * US, 53 * US, result.completions[2]]


def incast(spec, **rest):
    return run(spec, *(Task(n, n, 0, 2 * MIB) for n in range(1, 5)), **rest)


def test_pfc_holds_an_incast_without_loss():
    result = incast("star:hosts=5", model=Model(pfc=(100_000, 50_000)))
    assert result.counters["dropped"] == result.counters["retransmits"] == 0
    assert max(result.completions) == pytest.approx(wire_time(8 * MIB), rel=0.05)
    assert 300_000 < max(port.peak_queue for port in result.traffic) < 4 * 120_000
    assert all(port.stalled > 0 for port in result.traffic if 1 <= port.node <= 4)


def test_samples_add_up_to_the_traffic():
    result = incast("star:hosts=5")
    assert len({sample.time for sample in result.samples}) <= 200
    for port in result.traffic:
        own = [s for s in result.samples if (s.node, s.port) == (port.node, port.port)]
        assert sum(sample.bytes for sample in own) == port.bytes
        assert sum(sample.stalled for sample in own) == port.stalled


def test_faults_act_at_their_time():
    task = Task(0, 0, 3, 4 * MIB)
    plain = run(CLOS, task)
    links = plain.scenario.topology.links
    busiest = max((p for p in plain.traffic if p.node == 4), key=lambda port: port.bytes)
    ends = (busiest.node, busiest.port)
    link = next(n for n, each in enumerate(links) if ends in (each[:2], each[2:4]))

    cut = run(CLOS, task, faults=[Fault(40 * US, link, "down")])
    assert (cut.counters["link_downs"], cut.counters["retransmits"] > 0) == (2, True)
    slowed = run(CLOS, task, faults=[Fault(40 * US, link, "rate", 200e9)])
    assert slowed.completions[0] == pytest.approx(2 * plain.completions[0] - 40 * US, rel=0.02)
    noisy = run(CLOS, task, faults=[Fault(40 * US, link, "error_rate", 1e-6)])
    assert noisy.counters["link_retries"] > noisy.counters["retransmits"] == 0


def test_a_dependency_cycle_is_named():
    tasks = Task(5, 0, 1, 8, phase=1, after=(2,)), Task(6, 0, 1, 8, phase=2, after=(1,))
    with pytest.raises(softub.SimulationStuck, match="task 5 of phase 1 waits for phase 2"):
        run("star:hosts=2", *tasks)


def test_a_missing_route_back_is_named():
    tables = [Table({}, {}, Ways((0,)), {}), Table({}, {}, None, {})]
    tasks = Task(7, 0, 1, 8), Task(8, 0, 1, 8, phase=1, after=(0,))
    with pytest.raises(softub.SimulationStuck) as stuck:
        run("mesh:2", *tasks, routes=Routes([1, 2], tables))
    assert "no route from host1 to host0" in str(stuck.value)
    assert re.search(r"At \d\.\d+ us, tasks 7 are under way, and tasks 8 wait", str(stuck.value))


def test_a_last_path_that_is_cut_for_good_ends_the_run():
    with pytest.raises(softub.SimulationStuck, match="no route from host0 to host1"):
        run("mesh:2", Task(0, 0, 1, MIB), faults=[Fault(5 * US, 0, "down")])


def test_a_cycle_of_routes_is_a_credit_deadlock():
    topology = load_topology("torus:4,buffer=16KiB")
    ends = [end for k in topology.links for end in ((k.a, k.b, k.a_port), (k.b, k.a, k.b_port))]
    clockwise = {a: port for a, b, port in ends if b == (a + 1) % 4}
    routes = Routes([1, 2, 3, 4], [Table({}, {}, Ways((clockwise[n],)), {}) for n in range(4)])
    soon = r"credit deadlock at port \d of host0.* At \d\.\d+ us"
    with pytest.raises(softub.SimulationStuck, match=soon):
        run(topology, *(Task(n, n, (n + 2) % 4, MIB) for n in range(4)), routes=routes)


def test_a_lossless_fabric_resends_nothing_however_long_an_ack_takes():
    result = run("mesh:2", Task(0, 0, 1, 64 << 10), faults=[Fault(0, 0, "rate", 20e3)])
    assert result.completions[0] > 20 * 10**12
    assert result.counters["retransmits"] == result.counters["timeouts"] == 0


def test_credit_below_its_threshold_is_a_deadlock():
    model = dataclasses.replace(NS3_UB, credits=Credits(initial=500))
    with pytest.raises(softub.SimulationStuck, match="credit deadlock at port 0 of host0"):
        run("mesh:2", Task(0, 0, 1, MIB), model=model)


def test_loss_without_retransmission_is_named():
    with pytest.raises(softub.SimulationStuck, match="dropped and not made good"):
        incast("star:hosts=5,flow_control=none,buffer=32KiB", model=NS3_UB)
