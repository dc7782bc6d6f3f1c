import dataclasses
import re
from pathlib import Path

import pytest
from support.manual import examples
from support.routes import wiring_of
from support.topologies import parse

from softub._topology._loading._load import load_topology
from softub._topology._routes._routing import compute_routes
from softub._topology._settings import Settings
from softub._topology._tables import cna_of

PAGE = (Path(__file__).parents[2] / "docs/reference/topologies.md").read_text()


def test_the_examples_load():
    forms = re.findall(r"`((?:star|clos|mesh|torus):[^`]+)`", PAGE)
    files = examples("docs/reference/topologies.md", "toml")
    assert min(len(forms), len(files)) >= 2
    assert all(topology.links for topology in [*map(load_topology, forms), *map(parse, files)])


def test_every_setting_is_listed_with_its_default():
    section = PAGE.partition("## Settings")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)
    assert listed == [field.name for field in dataclasses.fields(Settings)]

    plain = "clos:hosts=1,leaves=1,spines=1"
    defaults = re.findall(r"^\| `(\w+)` \| `(\S+)` \|", PAGE, re.MULTILINE)
    spelt_out = load_topology(",".join([plain, *map("=".join, defaults)]))
    assert dataclasses.replace(spelt_out, name=plain) == load_topology(plain)


@pytest.mark.parametrize(
    ("spec", "layers"), re.findall(r"^\| `(\S+)` \| (\d) \|$", PAGE, re.MULTILINE)
)
def test_the_layers_that_each_fabric_needs(spec, layers):
    wiring = wiring_of(spec)
    hosts = [node for node, is_switch in enumerate(wiring.is_switch) if not is_switch]

    def shortest(count):
        tables = compute_routes(wiring, Settings(layers=count))
        return [
            table.lookup(cna_of(host + 1)).shortest
            for node, table in enumerate(tables)
            for host in hosts
            if host != node
        ]

    assert shortest(int(layers)) == shortest(16)
    assert layers == "1" or shortest(int(layers) - 1) != shortest(16)
