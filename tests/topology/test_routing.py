import graphlib
import itertools
import random

import pytest
import rustworkx as rx
from support.routes import Walker, random_wiring, wire, wiring_of
from support.work import at_most_calls

from softub._topology._routes._routing import compute_routes
from softub._topology._settings import Settings
from softub._topology._tables import Ways, Wiring, cna_of


def routed(wiring, cut=(), **settings):
    chosen = Settings(**settings)
    return Walker(wiring, compute_routes(wiring, chosen), chosen, cut)


def graph_of(wiring):
    graph = rx.PyGraph()
    graph.add_nodes_from(wiring.numbers)
    graph.add_edges_from_no_data([(a, b) for a, _, b, _ in wiring.links])
    return graph


def pairs(wiring):
    return itertools.permutations(range(len(wiring.numbers)), 2)


def paths(walker, source, target):
    walks = list(walker.walks(source, target))
    assert {end for end, _, _ in walks} == {"arrived"}
    return {path for _, path, _ in walks}


def assert_no_cycle(walker):
    sorter = graphlib.TopologicalSorter()
    for held, wanted in walker.dependencies:
        sorter.add(held, wanted)
    sorter.prepare()


def exercise(seed):
    rng = random.Random(seed)
    wiring = random_wiring(seed)
    settings = Settings(layers=rng.choice([1, 1, 2, 2, 3]), paths=rng.choice(["shortest", "all"]))
    tables = compute_routes(wiring, settings)
    pieces = rx.connected_components(graph_of(wiring))

    healthy = Walker(wiring, tables, settings)
    for source, target in pairs(wiring):
        if any({source, target} <= piece for piece in pieces):
            assert all(len(set(path)) == len(path) for path in paths(healthy, source, target))
        else:
            assert {end for end, _, _ in healthy.walks(source, target)} == {"no route"}

    # Packets from before and after each failure share the lanes.
    for failures in (1, 1, 2, 4):
        cut = rng.sample(wiring.links, min(failures, len(wiring.links)))
        walker = Walker(wiring, tables, settings, cut)
        for source, target in pairs(wiring):
            for end, path, rerouted in walker.walks(source, target):
                joined = any({source, target} <= piece for piece in pieces)
                if joined and rerouted and failures == 1 and settings.paths == "shortest":
                    assert end == "arrived", path
        healthy.dependencies |= walker.dependencies
    assert_no_cycle(healthy)


@pytest.mark.parametrize("seed", range(25))
def test_random_fabrics_deliver_without_loops_or_cycles(seed):
    exercise(seed)


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(1, 5))
def test_many_more_random_fabrics(batch):
    for seed in range(100 * batch, 100 * batch + 100):
        exercise(seed)


@pytest.mark.parametrize(
    ("spec", "layers"),
    [
        ("star:hosts=5,ports=2", 1),
        ("clos:hosts=6,leaves=3,spines=3", 2),
        ("mesh:4x4", 2),
        ("mesh:3x2x3", 2),
        ("torus:7", 2),
        ("torus:4x4", 3),
    ],
)
def test_every_shortest_path_is_used(spec, layers):
    wiring = wiring_of(spec)
    walker, graph = routed(wiring, layers=layers), graph_of(wiring)
    for source, target in pairs(wiring):
        expected = {tuple(path) for path in rx.all_shortest_paths(graph, source, target)}
        assert paths(walker, source, target) == expected


def test_too_few_layers_first_cost_choices_and_then_length():
    def stretch(spec, layers):
        wiring = wiring_of(spec)
        walker, distance = routed(wiring, layers=layers), rx.distance_matrix(graph_of(wiring))
        return max(
            len(p) - 1 - distance[ends] for ends in pairs(wiring) for p in paths(walker, *ends)
        )

    assert stretch("torus:4x4", 1) == stretch("torus:5x5", 2) == 0
    assert stretch("torus:7", 1) == 3


def test_one_layer_keeps_every_spine_of_a_clos():
    walker = routed(wiring_of("clos:hosts=3,leaves=3,spines=4"), layers=1)
    for source, target in itertools.permutations(range(3), 2):
        assert len(paths(walker, source, target)) == 4


def test_all_paths_adds_one_detour_in_a_mesh_and_none_in_a_clos():
    mesh = routed(wiring_of("mesh:4x4"), paths="all")
    assert paths(mesh, 0, 1) == {(0, 1), (0, 2, 1), (0, 3, 1)}
    assert {len(path) for path in paths(mesh, 5, 15)} == {3, 4}
    assert paths(routed(wiring_of("mesh:2x2"), paths="all"), 0, 1) == {(0, 1), (0, 2, 3, 1)}
    clos = routed(wiring_of("clos:hosts=3,leaves=3,spines=2"), paths="all")
    assert {len(path) for path in paths(clos, 0, 2)} == {5}


@pytest.mark.parametrize(
    "spec", ["clos:hosts=4,leaves=2,spines=2", "clos:hosts=4,leaves=4,spines=3", "mesh:3x3"]
)
def test_hosts_ride_out_the_loss_of_any_link_between_relays(spec):
    wiring = wiring_of(spec)
    tables = compute_routes(wiring, Settings())
    hosts = [node for node, is_switch in enumerate(wiring.is_switch) if not is_switch]
    for link in wiring.links:
        if wiring.is_switch[link[0]] == wiring.is_switch[link[2]]:
            walker = Walker(wiring, tables, Settings(), [link])
            for source, target in itertools.permutations(hosts, 2):
                assert paths(walker, source, target)


def test_a_host_on_two_leaves_relays_only_if_nothing_else_connects():
    hosts = [(0, 3), (1, 3), (1, 4), (2, 4)]
    assert paths(routed(wire("hhhsss", [*hosts, (3, 5), (4, 5)])), 0, 2) == {(0, 3, 5, 4, 2)}
    assert paths(routed(wire("hhhsss", [*hosts, (3, 5)])), 0, 2) == {(0, 3, 1, 4, 2)}


def test_tables_are_compressed():
    tables = compute_routes(wiring_of("clos:hosts=64,leaves=4,spines=2,ports=2"), Settings())
    assert tables[0] == ({}, {}, Ways((0, 1)), {})
    leaf, spine = tables[65], tables[68]
    assert (leaf.default.shortest, len(leaf.exact), leaf.prefixes) == ((32, 33), 18, {})
    assert spine.prefixes[cna_of(24), 15].shortest == (1,)
    assert len(spine.exact) + len(spine.prefixes) < 30


def test_prefixes_stop_at_what_a_node_holds():
    # Each host has the even number before its leaf's, so the spine could use 150 prefixes.
    pairs = [(2 * n, 2 * n + 1) for n in range(150)] + [(2 * n + 1, 300) for n in range(150)]
    spine = compute_routes(wire("hs" * 150 + "s", pairs, range(2, 303)), Settings())[300]
    assert len(spine.prefixes) == 128
    assert [spine.lookup(cna_of(n + 2)).shortest for n in range(300)] == [
        (n // 2,) for n in range(300)
    ]


def test_the_order_of_discovery_does_not_matter():
    wiring = wiring_of("torus:3x4")
    links = [(11 - b, b_port, 11 - a, a_port) for a, a_port, b, b_port in reversed(wiring.links)]
    mirrored = Wiring(wiring.numbers[::-1], wiring.is_switch, links)
    assert compute_routes(mirrored, Settings())[::-1] == compute_routes(wiring, Settings())


def test_lone_nodes_and_loopback_cables_get_no_routes():
    assert compute_routes(Wiring([], [], []), Settings()) == []
    looped = Wiring([1, 2], [True, False], [(0, 0, 0, 1)])
    assert compute_routes(looped, Settings()) == [({}, {}, None, {})] * 2


@pytest.mark.parametrize(
    ("wiring", "message"),
    [
        (Wiring([1, 1], [False] * 2, []), "distinct"),
        (Wiring([0], [False], []), "from 1 to 262143"),
        (Wiring([1], [], []), "is_switch"),
        (Wiring([1], [False], [(0, 0, 1, 0)]), "names node 1"),
        (Wiring([1, 2], [False] * 2, [(0, 0, 1, 0), (1, 0, 0, 0)]), "two links"),
    ],
)
def test_impossible_wiring_is_refused(wiring, message):
    with pytest.raises(ValueError, match=message):
        compute_routes(wiring, Settings())


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec", ["mesh:4x4x4x4", "torus:16x16", "clos:hosts=8192,leaves=128,spines=16"]
)
def test_large_fabrics_are_routed_with_little_work(spec):
    wiring = wiring_of(spec)
    # The Clos has 69 million pairs of nodes.
    with at_most_calls(3_000_000):
        walker = routed(wiring)
    assert paths(walker, 3, 240)
