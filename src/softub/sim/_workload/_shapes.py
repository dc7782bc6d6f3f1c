"""A topology as collectives see it: the grid in which its hosts lie, and what joins them."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from softub._schedules import Network
from softub._topology import Link, Topology, neighbours_of

# Of a fabric that spreads packets over many ports. More ranks would make too many tasks.
_SPRAYED_CLIQUE = 128


def shape_of(topology: Topology) -> tuple[int, ...]:
    """The sides of a mesh or torus, or leaves by hosts on each, or else one line of all hosts."""
    hosts = [n for n, node in enumerate(topology.nodes) if node.kind == "host"]
    neighbours = neighbours_of(topology.nodes, topology.links)

    sides: list[int] = []
    while (stride := math.prod(sides)) < len(hosts):
        line = hosts[::stride]
        side = 1
        while side < len(line) and line[side] in neighbours[line[side - 1]]:
            side += 1
        if side == 1:
            break
        sides.insert(0, side)
    if sides and math.prod(sides) == len(hosts):
        return tuple(sides)

    leaves = Counter(len(list(run)) for _, run in groupby(hosts, neighbours.__getitem__))
    if len(leaves) == 1 and min(shape := leaves.popitem()[::-1]) > 1:
        return shape
    return (len(hosts),)


def is_torus(topology: Topology, ranks: Sequence[int], shape: tuple[int, ...]) -> bool:
    """Whether the first rank is cabled only to hosts, and to fewer than a full mesh would give."""
    first = ranks[0]
    near = {link.a + link.b - first for link in topology.links if first in (link.a, link.b)}
    direct = all(topology.nodes[node].kind == "host" for node in near)
    return direct and len(near) < sum(side - 1 for side in shape)


def network_of(topology: Topology, ranks: Sequence[int], *, torus: bool) -> Network:
    """As the first rank sees it. A step lasts a full packet's round trip to the farthest rank."""
    settings, first = topology.settings, ranks[0]
    hops: list[list[tuple[int, Link]]] = [[] for _ in topology.nodes]
    for link in topology.links:
        hops[link.a].append((link.b, link))
        hops[link.b].append((link.a, link))
    picoseconds, reached = {first: 0.0}, [first]
    for node in reached:
        for far, link in hops[node]:
            if far not in picoseconds:
                hop = settings.allocation_time + settings.mtu * 8e12 / link.rate + link.delay
                picoseconds[far] = picoseconds[node] + hop
                reached.append(far)

    own = hops[first]
    if torus:
        clique = 1
    elif len(own) > 1 and settings.balancing != "flow":
        clique = _SPRAYED_CLIQUE
    else:
        clique = 1 + len({far for far, _ in own} & set(ranks))
    latency = 2e-12 * max(picoseconds.get(rank, 0) for rank in ranks)
    return Network(latency, sum(link.rate for _, link in own) / 8, clique)


def part_of(shape: tuple[int, ...], stride: int, count: int) -> tuple[int, ...]:
    """The shape of `count` ranks that are `stride` apart: one line, unless they make a block."""
    sides: list[int] = []
    left = count
    for side in reversed(shape):
        skipped = math.gcd(stride, side)
        stride, side = stride // skipped, side // skipped
        if side == 1 or left == 1:
            continue
        taken = min(side, left)
        if stride > 1 or left % taken:
            return (count,)
        sides.insert(0, taken)
        left //= taken
    return tuple(sides) if sides and left == 1 else (count,)
