"""Flow mode, against arithmetic and against packet mode."""

from dataclasses import replace

import numpy as np
import pytest

from softub import SimulationStuck
from softub._topology._loading._load import load_topology
from softub._topology._presets import PRESETS, preset
from softub._topology._routes._routing import compute_routes
from softub._topology._tables import Routes, Wiring
from softub.sim import _flow, _packets
from softub.sim._flow._network import Crossings
from softub.sim._flow._rates import fair_rates
from softub.sim._model import NS3_UB, Credits, Model
from softub.sim._scenario import Channels, Fault, Scenario, Task
from softub.sim._workload import Workload, expand, shape_of

MIB = 1 << 20
US = 10**6
# The picoseconds that a MiB takes at 400 Gbit/s, in frames of 4240 bytes.
PER_MIB = 256 * 4240 * 20


def scenario_of(spec, tasks, **more):
    return Scenario(name="test", topology=load_topology(spec), tasks=tasks, **more)


def completions(spec, tasks, **more):
    return list(_flow.run(scenario_of(spec, tasks, **more)).completions)


def workload_on(spec, **keys):
    if spec in PRESETS:
        topology, routes, ranks, shape = preset(spec)
    else:
        topology, routes = load_topology(spec), None
        ranks = [n for n, node in enumerate(topology.nodes) if node.kind == "host"]
        shape = shape_of(topology)
    tasks = expand(Workload(**keys), topology, ranks, shape, 0)
    return Scenario(name="test", topology=topology, routes=routes, tasks=tasks)


def assert_modes_agree(scenario, tolerance):
    flows, packets = _flow.run(scenario), _packets.run(scenario, samples=False)
    assert max(flows.completions) == pytest.approx(max(packets.completions), rel=tolerance)
    return flows, packets


@pytest.mark.parametrize("seed", range(10))
def test_every_channel_has_a_full_wire_on_which_none_is_faster(seed):
    random = np.random.default_rng(seed)
    uses = random.random((30, 8)) < 0.3
    uses[:, 0] |= ~uses.any(axis=1)
    channel, wire = np.nonzero(uses)
    room = random.uniform(1, 5, 8)

    crossings = Crossings(channel, wire, np.ones(len(wire)))
    rates = fair_rates(crossings, np.ones(30), np.full(30, np.inf), room)

    used = rates @ uses / room
    fastest = (rates[:, None] * uses).max(axis=0)
    assert (used <= 1 + 1e-9).all()
    assert (uses & (used > 0.95) & (rates[:, None] > 0.95 * fastest)).any(axis=1).all()


def test_room_that_a_task_leaves_goes_to_the_others():
    tasks = [Task(0, 0, 2, 100 * MIB), Task(1, 1, 2, 300 * MIB)]
    wanted = [200 * PER_MIB, 400 * PER_MIB]
    assert completions("star:hosts=3", tasks) == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "first"), [("", 100), (",scheduler=dwrr,weights=3/1", 400 / 3)]
)
def test_service_levels_share_as_the_scheduler_says(settings, first):
    tasks = [Task(0, 0, 2, 100 * MIB), Task(1, 1, 2, 100 * MIB, priority=1)]
    wanted = [first * PER_MIB, 200 * PER_MIB]
    assert completions("star:hosts=3" + settings, tasks) == pytest.approx(wanted, rel=1e-3)


@pytest.mark.slow
def test_a_chain_of_short_tasks_takes_its_share_from_a_long_one():
    chain = [Task(n, 1, 2, MIB, phase=n, after=(n - 1,), delay=US) for n in range(1, 101)]
    times = completions("star:hosts=3", [Task(0, 0, 2, 200 * MIB, phase=-1), *chain])
    assert times[0] == pytest.approx(300 * PER_MIB, rel=0.02)


def test_phases_delays_and_odd_sizes():
    tasks = [
        Task(0, 0, 1, 0, delay=5 * US),
        Task(1, 0, 0, 0, "compute", delay=7 * US, phase=1, after=(0, 99)),
        Task(2, 1, 0, 5 << 30, phase=2, after=(1,)),
    ]
    seen = []
    result = _flow.run(scenario_of("star:hosts=2", tasks), progress=lambda *done: seen.append(done))

    assert result.starts[0] == 5 * US < result.completions[0] < 6 * US
    assert result.starts[2] == result.completions[1] == result.completions[0] + 7 * US
    assert result.completions[2] - result.starts[2] == pytest.approx(5120 * PER_MIB, rel=1e-4)
    assert seen[-1] == (3, 3)
    assert completions("star:hosts=2", []) == []


def test_faults_stop_and_slow_a_task():
    faults = [
        Fault(10 * PER_MIB, 0, "down"),
        Fault(30 * PER_MIB, 0, "up"),
        Fault(40 * PER_MIB, 1, "rate", 100e9),
    ]
    times = completions("star:hosts=2", [Task(0, 0, 1, 50 * MIB)], faults=faults)
    assert times == pytest.approx([(40 + 4 * 30) * PER_MIB], rel=1e-3)


def test_routes_are_computed_again_round_a_dead_link():
    scenario = scenario_of("torus:5", [Task(0, 0, 1, 20 * MIB)], faults=[Fault(US, 0, "down")])
    result = _flow.run(scenario)
    assert {port.node for port in result.traffic if port.bytes > 10 * MIB} == {0, 4, 3, 2}


def test_a_task_with_no_route_is_named():
    tasks = [Task(7, 0, 1, MIB), Task(8, 2, 1, MIB)]
    with pytest.raises(SimulationStuck, match=r"no route for task 7 \(host0 to host1\);"):
        completions("star:hosts=3", tasks, faults=[Fault(US, 0, "down")])


def test_what_is_not_modelled_is_reported():
    def warnings(spec):
        return _flow.run(scenario_of(spec, [Task(0, 0, 1, 1)])).scenario.warnings

    assert not warnings("star:hosts=2")
    congestion, errors = warnings("star:hosts=2,congestion=dcqcn,error_rate=1e-9")
    assert "dcqcn" in congestion
    assert "bit errors" in errors


@pytest.mark.parametrize("size", [1, 65536, MIB])
@pytest.mark.parametrize("op", ["write", "read", "send", "store", "load"])
def test_one_task_takes_as_long_as_its_packets(op, size):
    tasks = [Task(0, 0, 1, max(size, 64), op)]
    assert_modes_agree(scenario_of("clos:hosts=2,leaves=2,spines=1,delay=500ns", tasks), 0.05)


def test_a_long_link_is_held_back_by_its_credit():
    assert_modes_agree(scenario_of("mesh:2,delay=5us", [Task(0, 0, 1, 16 * MIB)]), 0.1)


def test_a_congested_task_holds_back_another_from_its_host():
    incast = [Task(n, n, 4, 8 * MIB) for n in range(4)]
    scenario = scenario_of("star:hosts=6", [*incast, Task(4, 0, 5, 4 * MIB)])
    flows, packets = assert_modes_agree(scenario, 0.02)
    assert flows.completions[4] == pytest.approx(packets.completions[4], rel=0.1)
    assert not flows.scenario.warnings


def test_a_congested_task_holds_back_another_that_shares_only_an_uplink():
    incast = [Task(n, source, 5, 8 * MIB) for n, source in enumerate([0, 6, 7, 8, 9])]
    scenario = scenario_of("clos:hosts=10,leaves=2,spines=1", [*incast, Task(5, 1, 6, 4 * MIB)])
    flows, packets = assert_modes_agree(scenario, 0.02)
    # Max-min rates would give it four fifths of the uplink.
    assert packets.completions[5] > 4 * 4 * PER_MIB
    assert flows.completions[5] == pytest.approx(packets.completions[5], rel=0.1)


def test_a_relay_gives_turns_to_sources_and_not_to_their_channels():
    tasks = [*(Task(n, 0, 2 + n % 2, 8 * MIB) for n in range(3)), Task(3, 1, 3, 8 * MIB)]
    scenario = scenario_of("clos:hosts=4,leaves=2,spines=1", tasks)
    flows, packets = assert_modes_agree(scenario, 0.02)
    assert flows.completions[3] == pytest.approx(16 * PER_MIB, rel=0.03)
    assert flows.completions[3] == pytest.approx(packets.completions[3], rel=0.03)


def test_colliding_flows_wait_for_a_dead_link():
    tasks = [Task(n, n, 2, 50 * MIB) for n in range(2)]
    faults = [Fault(10 * PER_MIB, 2, "down"), Fault(30 * PER_MIB, 2, "up")]
    times = completions("star:hosts=3", tasks, faults=faults)
    assert times == pytest.approx([120 * PER_MIB] * 2, rel=0.01)


@pytest.mark.parametrize(("ports", "priority"), [(1, 1), (2, 0)])
def test_a_collision_of_service_levels_or_of_several_channels_is_warned_of(ports, priority):
    tasks = [Task(0, 0, 2, MIB), Task(1, 1, 2, MIB, priority=priority)]
    [warning] = _flow.run(scenario_of(f"star:hosts=3,ports={ports}", tasks)).scenario.warnings
    assert "backpressure" in warning


def test_routes_that_make_a_cycle_of_credit_fall_back_to_fair_rates():
    tasks = [Task(n, n, (n + 3) % 8, 64 * MIB) for n in range(8)]
    scenario = scenario_of("torus:8", tasks)
    links = [link[:4] for link in scenario.topology.links]
    tables = compute_routes(Wiring(range(1, 9), [False] * 8, links), scenario.topology.settings)
    one_lane = Routes(range(1, 9), [table._replace(steps={}) for table in tables])
    result = _flow.run(replace(scenario, routes=one_lane))
    assert max(result.completions) < 2 * 3 * 64 * PER_MIB


def test_named_channels_leave_by_their_ports():
    scenario = scenario_of(
        "star:hosts=2,ports=3",
        [Task(0, 1, 0, 8 * MIB, channels=0)],
        channels=[Channels(0, 1, 0, ((0, 2),))],
        model=NS3_UB,
    )
    flows, _ = assert_modes_agree(scenario, 0.02)
    assert [port.port for port in flows.traffic if port.node == 1 and port.bytes > MIB] == [2]


def test_flows_are_hashed_onto_the_links_that_packets_take():
    scenario = workload_on("clos:hosts=16,leaves=4,spines=4", kind="permutation", size="2MiB")
    flows, packets = (
        {port[:2]: port.bytes for port in result.traffic if port.bytes > MIB}
        for result in assert_modes_agree(scenario, 0.05)
    )
    assert flows == pytest.approx(packets, rel=0.02)


def test_more_bytes_take_no_more_steps():
    def steps(size):
        seen = []
        scenario = workload_on("mesh:4x4,paths=all", kind="all-reduce", size=size)
        _flow.run(scenario, progress=lambda done, _: seen.append(done))
        return len(seen)

    assert steps("10GiB") <= 2 * steps("1GiB")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "kind"), [("ub-mesh-64", "all-reduce"), ("mesh:16x16", "reduce-scatter")]
)
def test_collectives_are_within_a_tenth_of_packet_mode(spec, kind):
    assert_modes_agree(workload_on(spec, kind=kind, size="16MiB"), 0.1)


@pytest.mark.parametrize("op", ["store", "load"])
def test_a_packet_or_its_answer_takes_at_least_a_round_of_the_allocator(op):
    tasks = [Task(0, 0, 1, MIB, op), Task(1, 1, 0, MIB, op)]
    assert_modes_agree(scenario_of("star:hosts=2", tasks), 0.03)
    small = Model(store_size=64, load_size=64)
    assert_modes_agree(scenario_of("star:hosts=2", tasks[:1], model=small), 0.03)


def test_the_gap_between_frames_takes_time_and_counts_as_no_bytes():
    scenario = scenario_of("star:hosts=2", [Task(0, 0, 1, MIB)], model=Model(interframe_gap=40_000))
    flows, packets = assert_modes_agree(scenario, 0.03)
    assert flows.traffic[0].bytes == pytest.approx(packets.traffic[0].bytes, rel=0.01)


def test_stores_that_would_queue_at_their_node_are_reported():
    tasks = [Task(n, 0, n + 1, MIB, "store") for n in range(2)]
    (warning,) = _flow.run(scenario_of("mesh:3", tasks)).scenario.warnings
    assert "one task at a time" in warning
    assert not _flow.run(scenario_of("mesh:3", tasks[:1])).scenario.warnings


def test_credit_that_would_never_come_back_is_reported():
    model = Model(credits=Credits(initial=500))
    result = _flow.run(scenario_of("mesh:2", [Task(0, 0, 1, MIB)], model=model))
    (warning,) = result.scenario.warnings
    assert "deadlock" in warning
