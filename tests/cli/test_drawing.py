import textwrap

import pytest
from support.routes import random_wiring

from softub._topology._loading._load import load_topology
from softub.cli._fabric._drawing import draw


def picture(spec, down=()):
    topology = load_topology(spec)
    names = [node.name for node in topology.nodes]
    links = [(names[link.a], names[link.b], n not in down) for n, link in enumerate(topology.links)]
    return draw([node[:2] for node in reversed(topology.nodes)], links)


def shown(text):
    return textwrap.dedent(text).strip("\n")


def test_a_star():
    assert picture("star:hosts=6,ports=2", [2]) == shown("""
        switch0 ─┬── host0 host2..5 (x2)
                 └X─ host1 (x2)

        X down: switch0 to host1 (1 of 2 cables)
    """)


def test_a_clos():
    assert picture("clos:hosts=4,leaves=2,spines=2", [1, 4]) == shown("""
                               spine0  spine1
                                 │       │
              host0 ─┐           │       │
              host1 X┴─ leaf0 ───X───────●
        host2 host3 ─── leaf1 ───●───────●

        X down: leaf0 to host1 spine0
    """)


def test_a_mesh():
    assert picture("mesh:2x3", [1, 7]) == shown("""
        mesh:2x3, where all the hosts in a line are cabled to one another

        host0!─host1!─host2!
        │      X      │
        host3──host4!─host5

        X down: host0 to host2
        X down: host1 to host4
    """)


def test_any_other_graph():
    nodes = [("a", "host"), ("b", "host"), ("c", "host"), ("d", "host"), ("hub", "switch")]
    links = [("a", "b", True), ("b", "hub", False), ("hub", "c", True)]
    assert draw(nodes, links) == shown("""
        hub ─┬── c
             └X─ b
        a ────── b
        b ───┬── a
             └X─ hub
        not cabled: d

        X down: hub to b
    """)


@pytest.mark.parametrize("spec", ["mesh:3x2x4", "mesh:5", "torus:4x5", "torus:2x4x3", "torus:6"])
def test_grids_are_recognised_from_their_links(spec):
    assert picture(spec).startswith(f"{spec}, where")


@pytest.mark.parametrize(
    ("spec", "most_lines"),
    [
        ("star:hosts=255", 5),
        ("clos:hosts=224,leaves=16,spines=16", 25),
        ("clos:hosts=128,leaves=64,spines=64", 150),
        ("mesh:16x16", 40),
        ("mesh:4x4x4x4", 70),
        ("torus:256", 265),
    ],
)
def test_256_nodes_fit_a_terminal(spec, most_lines):
    lines = picture(spec, [9]).splitlines()
    assert len(lines) <= most_lines
    assert max(map(len, lines)) <= 100
    assert lines[-1].startswith("X down: ")


def test_every_node_and_every_fault_of_a_random_graph_is_shown():
    for seed in range(100):
        wiring = random_wiring(seed)
        names = [f"n{number}x" for number in wiring.numbers]
        kinds = ["switch" if is_switch else "host" for is_switch in wiring.is_switch]
        links = [(names[a], names[b], n % 3 > 0) for n, (a, _, b, _) in enumerate(wiring.links)]
        text = draw(list(zip(names, kinds, strict=True)), links)
        assert all(name in text for name in names)
        faults = text.partition("X down")[2]
        assert all(a in faults and b in faults for a, b, up in links if not up)


def test_nothing_is_drawn_as_nothing_and_a_stray_link_is_refused():
    assert draw([], []) == ""
    with pytest.raises(ValueError, match="not listed"):
        draw([("a", "host")], [("a", "b", True)])
