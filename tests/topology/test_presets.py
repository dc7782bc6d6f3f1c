from dataclasses import replace

import pytest

from softub import InvalidScenario
from softub._topology._presets import PRESETS, preset
from softub._topology._presets._mesh import ub_mesh
from softub._topology._presets._planes import CLOUDMATRIX_384, switched
from softub._topology._routes._deadlock import UnsafeRoutes, _Checker
from softub._topology._tables import Wiring, validate
from softub.sim import _flow, _packets
from softub.sim._scenario import Fault, Scenario, Task
from softub.sim._workload import Workload, expand

SMALL_MESH = (2, 3, 3, 3, 3)


def check(made, **changes):
    """The deadlock check, but that a preset has routes only to hosts."""
    topology, (numbers, tables) = made.topology, made.routes
    switches = [node.kind == "switch" for node in topology.nodes]
    wiring = Wiring(numbers, switches, [link[:4] for link in topology.links])
    validate(wiring)
    checker = _Checker(wiring, tables, replace(topology.settings, **changes))
    hosts = sum(1 << number for number, switch in zip(numbers, switches, strict=True) if not switch)
    checker._reachable = [nodes & hosts for nodes in checker._reachable]
    checker.find_cycles()
    checker.find_dead_ends()
    checker.count_layers()
    return sum(checker._reachable[node].bit_count() for node in made.ranks)


def scenario_of(made, tasks, **more):
    return Scenario(name="test", topology=made.topology, routes=made.routes, tasks=tasks, **more)


@pytest.mark.parametrize("paths", ["all", "shortest"])
@pytest.mark.parametrize("failed", [(), ("npu4", "npu9")])
def test_mesh_routes_arrive_and_cannot_deadlock(paths, failed):
    made = ub_mesh("small", SMALL_MESH, failed, spines=2)
    assert check(made, paths=paths) == 162 * (162 + 18 - len(failed) - 1)


def test_the_mesh_needs_its_second_layer_and_its_steps():
    made = ub_mesh("small", (1, 1, 1, 3, 3))
    with pytest.raises(UnsafeRoutes, match="runs out of layers"):
        check(made, layers=1)
    for table in made.routes.tables:
        table.steps.clear()
    with pytest.raises(UnsafeRoutes, match=r"deadlock|loop"):
        check(made)


@pytest.mark.parametrize("groups", [3, 4])
def test_switched_routes_arrive_and_cannot_deadlock(groups):
    design = CLOUDMATRIX_384._replace(groups=(groups,), group=(3,), planes=2, spines=3)
    assert check(switched("small", design)) == 3 * groups * (3 * groups - 1)


@pytest.mark.parametrize(
    ("name", "ranks", "gigabytes"),
    [
        ("ub-mesh-64", 64, 900),
        ("ub-mesh-1024", 1024, 900),
        pytest.param("ub-mesh-8192", 8192, 900, marks=pytest.mark.slow),
        ("cloudmatrix-384", 384, 392),
        ("atlas-950", 8192, 1000),
    ],
)
def test_a_preset_has_its_size_and_names_its_sources(name, ranks, gigabytes):
    made = preset(name)
    assert name in PRESETS
    assert len(made.ranks) == ranks
    assert sum(link.rate for link in made.topology.links if link.a == 0) == gigabytes * 8e9
    assert {note.split()[0].strip(",:") for note in made.topology.notes} == {"Published", "Assumed"}
    # Or else its allocators could not keep its links busy.
    settings = made.topology.settings
    fastest = max(link.rate for link in made.topology.links)
    assert settings.allocation_time <= settings.mtu * 8e12 / fastest


def test_cloudmatrix_reads_take_the_published_time():
    made = preset("cloudmatrix-384")
    tasks = [Task(0, 0, 1, 512, "read"), Task(1, 8, 383, 512, "read")]
    times = _packets.run(scenario_of(made, tasks)).completions
    assert list(times) == pytest.approx([1.2e6, 1.9e6], rel=0.05)


def test_all_paths_multiply_the_rate_between_neighbours():
    made = preset("ub-mesh-64")
    result = _packets.run(scenario_of(made, [Task(0, 0, 1, 8 << 20)]))
    assert sum(port.node == 0 and port.bytes > 500_000 for port in result.traffic) == 11
    assert (8 << 20) * 8e12 / result.completions[0] > 8 * 400e9


def test_a_failed_npu_leaves_its_rank_to_the_spare():
    made = preset("ub-mesh-64", ["npu5"])
    spare = made.ranks[5]
    tasks = expand(Workload(kind="all-to-all", size=64), made.topology, made.ranks, made.shape, 0)
    result = _packets.run(scenario_of(made, tasks))

    assert made.topology.nodes[spare].name == "spare0"
    assert {port.node for port in result.traffic} & {5, spare} == {spare}
    assert result.counters["no_route"] == result.counters["out_of_layers"] == 0


@pytest.mark.parametrize("mode", [_packets, _flow])
def test_traffic_goes_round_a_dead_link_between_racks(mode):
    made = ub_mesh("small", (1, 2, 3, 2, 2))
    cut = [Fault(0, n, "down") for n, link in enumerate(made.topology.links) if link.rate > 1e12]
    # The first of the nine in each plane joins racks 0 and 1.
    result = mode.run(scenario_of(made, [Task(0, 0, 4, 1 << 20)], faults=cut[::9]))
    names = {made.topology.nodes[port.node].name for port in result.traffic}
    assert {"lrs0.2", "lrs3.2"} <= names


@pytest.mark.parametrize(
    ("name", "failed", "message"),
    [
        ("ub-mesh-65", [], "choose from ub-mesh-64"),
        ("ub-mesh-64", ["npu64"], "give npu0 to npu63"),
        ("ub-mesh-64", ["npu1", "npu2"], "has one spare"),
        ("atlas-950", ["npu1"], "no spare"),
    ],
)
def test_mistakes_are_refused(name, failed, message):
    with pytest.raises(InvalidScenario, match=message):
        preset(name, failed)
