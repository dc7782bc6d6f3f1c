"""The ports of a managed or simulated fabric, as a capture's interfaces."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from fnmatch import fnmatchcase
from pathlib import Path

from softub._base import InvalidSetting, listed
from softub._capture import _file
from softub._core import _native
from softub._topology import Topology

# The port by which a host's devices reach each other.
_LOCAL = "local"

# By node and port, the interface's name and description.
Ports = dict[tuple[int, int], tuple[str, str]]


def choose_ports(topology: Topology, patterns: Sequence[str], part: str | None = None) -> Ports:
    """The ports that match NODE or NODE:PORT, or with no pattern, all that `part` runs."""
    nodes = topology.nodes
    ports: Ports = {}
    for link in topology.links:
        ends = (link.a, link.a_port), (link.b, link.b_port)
        names = [f"{nodes[node].name}:{port}" for node, port in ends]
        ports[ends[0]] = names[0], f"softub port to {names[1]}"
        ports[ends[1]] = names[1], f"softub port to {names[0]}"
    for index, node in enumerate(nodes):
        if node.kind == "host":
            ports[index, node.ports] = f"{node.name}:{_LOCAL}", "softub port between its devices"
    here = {place: text for place, text in ports.items() if part in (None, nodes[place[0]].part)}

    chosen: Ports = {}
    for pattern in patterns:
        if not (found := _matching(here, pattern)):
            if elsewhere := _matching(ports, pattern):
                far = nodes[min(elsewhere)[0]].part
                problem = f"{pattern} is in the part {far!r}, so capture it there"
            else:
                problem = f"the fabric has no node or port {pattern!r:.60}"
            known = listed(name for _, (name, _) in sorted(here.items()))
            raise InvalidSetting(f"capture: {problem}; the ports here are {known}")
        chosen |= found
    return chosen or here


def _matching(ports: Ports, pattern: str) -> Ports:
    return {
        place: (name, description)
        for place, (name, description) in ports.items()
        if fnmatchcase(name, pattern) or fnmatchcase(name.rpartition(":")[0], pattern)
    }


def record_ports(
    network: _native.Network, path: Path, limits: str, ports: Ports, *, conceal: bool = False
) -> _native.PortCapture:
    if conceal:
        note = "; payloads and TokenValues are withheld"
        ports = {place: (name, description + note) for place, (name, description) in ports.items()}
    with _file.file_errors(path):
        return _native.PortCapture(network, os.fsencode(path), limits, ports, conceal)


def record_if_asked(network: _native.Network, topology: Topology) -> AbstractContextManager[object]:
    """Capture a simulation, if SOFTUB_CAPTURE names a file."""
    file, limits, ports = (
        os.environ.get(f"SOFTUB_CAPTURE{name}", "").strip() for name in ("", "_LIMITS", "_PORTS")
    )
    if not file:
        return nullcontext()
    chosen = choose_ports(topology, ports.replace(",", " ").split())
    return closing(record_ports(network, Path(file), limits, chosen))
