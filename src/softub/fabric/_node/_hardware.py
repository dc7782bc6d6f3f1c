"""A topology's nodes and cables, as a native network."""

from ipaddress import IPv4Address

from softub._core import Device, VirtualClock, _native, as_text
from softub._topology import Topology, guid_of


def build(
    topology: Topology,
    *,
    seed: int = 0,
    live: bool = False,
    part: str | None = None,
    key: _native.Key | None = None,
    trusted: bool = False,
) -> _native.Network:
    """Every node, untrained and unconfigured. With `part`, the other parts' nodes stay dead."""
    network = _native.Network(topology.settings, seed % 2**64, live)
    for index, node in enumerate(topology.nodes):
        network.add_node(guid_of(topology, index), node.ports)

    here = [part is None or node.part == part for node in topology.nodes]
    trunks = [(n, link) for n, link in enumerate(topology.links) if here[link.a] != here[link.b]]
    if part is not None and trunks:
        network.open_trunks(_address(topology.parts[part]), len(trunks), key, trusted)
    for number, link in trunks:
        ends = [(link.a, link.a_port), (link.b, link.b_port)]
        (near, port), (far, _) = ends if here[link.a] else reversed(ends)
        peer = _address(topology.parts[topology.nodes[far].part])
        network.add_trunk(number, near, port, link, peer)
    for link in topology.links:
        if here[link.a] and here[link.b]:
            network.connect(link)
    return network


def open_virtual(
    network: _native.Network, node: int, entity: int, *, seed: int, **settings: object
) -> Device:
    """Open the device of a registered Entity. `settings` are those of `softub.open`."""
    return Device(
        network.open(node, entity, seed % 2**64, as_text(settings)), VirtualClock(network)
    )


def _address(text: str) -> int:
    host, _, port = text.rpartition(":")
    return int(IPv4Address(host)) << 16 | int(port)
