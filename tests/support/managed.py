"""Fabrics in virtual time whose backend and store a test can reach."""

import random

from softub._topology._loading._load import load_topology
from softub.fabric import Fabric
from softub.sim._backend import VirtualBackend

CLOS = "clos:hosts=4,leaves=2,spines=2"


def start(spec, **manager):
    """Return the fabric and its backend. `manager` goes to `start_manager`."""
    topology = load_topology(spec)
    backend = VirtualBackend(topology)
    backend.start_manager(**manager)
    fabric = Fabric(topology, backend)
    fabric.settle()
    return fabric, backend


def assert_bytes_move(user, home, size=20_000):
    data = random.Random(home.eid + user.eid).randbytes(size)
    with home.alloc(size) as segment, user.import_segment(segment.grant()) as remote:
        remote.write(data)
        assert segment.buffer == data
        assert remote.read(size) == data


def endpoints(fabric):
    return {each["name"]: each for each in fabric.describe()["endpoints"]}


def reachable(fabric):
    return {node["name"] for node in fabric.describe()["nodes"] if node["reachable"]}


def links(fabric):
    return {(link["a"], link["b"]): link for link in fabric.describe()["links"]}


def ubfm_counters(fabric):
    return fabric.describe()["ubfm"]["counters"]


def total(fabric, counter):
    return sum(node[counter] for node in fabric.counters().values())
