"""Cables, nodes and endpoints change at random, often while the UBFM is still at work."""

import itertools
import random
from contextlib import suppress

import pytest
from support.managed import CLOS, assert_bytes_move, ubfm_counters

import softub
import softub.sim
from softub._topology._loading._load import load_topology

SPECS = [CLOS, "torus:3x3", "mesh:2x3,paths=all", "torus:6,layers=1", f"{CLOS},ports=2,delay=10us"]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("spec", SPECS)
def test_reports_alone_bring_the_fabric_back(spec, seed):
    generator = random.Random(seed)
    topology = load_topology(spec)
    nodes = [node.name for node in topology.nodes]
    hosts = [node.name for node in topology.nodes if node.kind == "host"]
    pairs = [(nodes[link.a], nodes[link.b]) for link in topology.links]
    devices = {}

    def move(name):
        if name in devices:
            devices.pop(name).close()
        with suppress(softub.PathUnavailable):
            devices[name] = fabric.open(generator.choice(hosts), name=name)

    with softub.sim.start(spec, seed=seed) as fabric:
        routes = fabric.describe()["routes"]
        changes = [
            lambda: fabric.link_down(*generator.choice(pairs)),
            lambda: fabric.link_up(*generator.choice(pairs)),
            lambda: fabric.unplug(generator.choice(nodes)),
            lambda: fabric.plug(generator.choice(nodes)),
            lambda: move(generator.choice("abcd")),
        ]
        for change in generator.choices(changes, weights=[6, 6, 1, 2, 5], k=40):
            change()
            fabric.sleep(generator.choice([0, 1e-7, 5e-7, 2e-6, 1e-5, 1e-3]))
        for node in nodes:
            fabric.plug(node)
        for pair in pairs:
            fabric.link_up(*pair)
        fabric.sleep(2)

        found = fabric.describe()
        assert (found["routes"], found["ubfm"]["problem"]) == (routes, None)
        assert {each["name"] for each in found["endpoints"] if each["node"]} == set(devices)
        for user, home in itertools.permutations(devices.values(), 2):
            assert_bytes_move(user, home)
        fabric.sleep(10)
        assert ubfm_counters(fabric) == found["ubfm"]["counters"]
