"""Making nodes and links from a shape or from lists, and giving each cable its ports."""

from collections.abc import Sequence
from itertools import count

from softub._topology._loading._mistakes import Mistake, unknown
from softub._topology._loading._schema import CableSection, LinkSection, NodeSection
from softub._topology._loading._shapes import Shape
from softub._topology._model import MAX_LINKS, MAX_NODES, MAX_PORTS, Link, Node


def cable_shape(shape: Shape, cables: CableSection) -> tuple[list[Node], list[Link]]:
    hosts = shape.host_count()
    names = [f"host{n}" for n in range(hosts)] + shape.switches()
    _check_count("nodes", len(names), MAX_NODES)

    ports = [0] * len(names)
    links: list[Link] = []
    for a, b in shape.cables():
        links.append(Link(a, ports[a], b, ports[b], cables.rate, cables.delay, cables.error_rate))
        _check_count("links", len(links), MAX_LINKS)
        for end in (a, b):
            ports[end] += 1
            if ports[end] > MAX_PORTS:
                raise Mistake(f"{names[end]} would have more than {MAX_PORTS} ports")
    nodes = [
        Node(name, "switch" if n >= hosts else "host", ports[n]) for n, name in enumerate(names)
    ]
    return nodes, links


def cable_lists(
    nodes: Sequence[NodeSection], links: Sequence[LinkSection], cables: CableSection
) -> tuple[list[Node], list[Link]]:
    _check_count("nodes", len(nodes), MAX_NODES)
    _check_count("links", len(links), MAX_LINKS)
    index: dict[str, int] = {}
    for n, node in enumerate(nodes):
        if index.setdefault(node.name, n) != n:
            raise Mistake(f"nodes[{n}].name: {node.name} already names nodes[{index[node.name]}]")

    ends = []
    for n, link in enumerate(links):
        for side, name, port in (("a", link.a, link.a_port), ("b", link.b, link.b_port)):
            if name not in index:
                raise Mistake(f"links[{n}].{side}: {unknown('node', name, index)}")
            ends.append((f"links[{n}].{side}_port", index[name], port))
        if link.a == link.b:
            raise Mistake(f"links[{n}]: both ends are on {link.a}; a link joins two nodes")

    # By node and port, the key that claims it. Ports that the file names are claimed first.
    taken: list[dict[int, str]] = [{} for _ in nodes]
    lowest = [count() for _ in nodes]
    port_of: dict[str, int] = {}
    for key, at, port in sorted(ends, key=lambda end: end[2] is None):
        name, limit = nodes[at].name, nodes[at].ports
        limit = MAX_PORTS if limit is None else limit
        if port is None:
            port = next(free for free in lowest[at] if free not in taken[at])
        if port >= limit:
            raise Mistake(f"{key}: {name} has no port {port}; it has {limit}, numbered from 0")
        if taken[at].setdefault(port, key) != key:
            raise Mistake(f"{key}: port {port} of {name} is already used by {taken[at][port]}")
        port_of[key] = port

    made = []
    for n, link in enumerate(links):
        figures = {
            key: getattr(link if key in link.model_fields_set else cables, key)
            for key in CableSection.model_fields
        }
        a_port, b_port = port_of[f"links[{n}].a_port"], port_of[f"links[{n}].b_port"]
        made.append(Link(index[link.a], a_port, index[link.b], b_port, **figures))
    return [
        Node(node.name, node.kind, node.ports or max(used, default=-1) + 1)
        for node, used in zip(nodes, taken, strict=True)
    ], made


def _check_count(what: str, number: int, limit: int) -> None:
    if number > limit:
        raise Mistake(f"there would be more than {limit} {what}, which is the most in a fabric")
