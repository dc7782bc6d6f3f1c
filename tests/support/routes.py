"""Wirings to route, and a packet-by-packet reading of route tables."""

import random

from softub._topology._loading._load import load_topology
from softub._topology._tables import Wiring, cna_of


def wiring_of(spec):
    """Nodes are numbered from 1, in the topology's order."""
    topology = load_topology(spec)
    return Wiring(
        range(1, len(topology.nodes) + 1),
        [node.kind == "switch" for node in topology.nodes],
        [link[:4] for link in topology.links],
    )


def wire(kinds, pairs, numbers=None):
    """`kinds` has an h for each host and an s for each switch."""
    used = [0] * len(kinds)
    links = []
    for a, b in pairs:
        links.append((a, used[a], b, used[b]))
        used[a] += 1
        used[b] += 1
    return Wiring(numbers or range(1, len(kinds) + 1), [kind == "s" for kind in kinds], links)


def random_wiring(seed):
    """It may be split, and have parallel cables and gaps in its numbers."""
    rng = random.Random(seed)
    size, switches = rng.randint(2, 18), rng.choice([0, 0.5, 0.7, 1])
    kinds = ["s" if rng.random() < switches else "h" for _ in range(size)]
    pairs = [rng.sample(range(size), 2) for _ in range(rng.randint(0, size))]
    if rng.random() < 0.7:
        pairs += [(node, (node + 1) % size) for node in range(size)]
    return wire(kinds, pairs, rng.sample(range(1, size + 5), size))


class Walker:
    """Follows every choice that a switch could make, with the links in `cut` down."""

    def __init__(self, wiring, tables, settings, cut=()):
        self.wiring, self.tables, self.settings = wiring, tables, settings
        self.far_end = {}
        for link in wiring.links:
            if link not in cut:
                self.far_end |= {link[:2]: link[2:], link[2:]: link[:2]}
        # Pairs of (node, port, layer): a packet that holds the first may wait for the second.
        self.dependencies = set()

    def walks(self, source, target):
        """Each is how it ends, the nodes that it passed, and whether it took a backup."""
        cna = cna_of(self.wiring.numbers[target]) + 5
        pending = [((source,), None, None, 0, self.settings.paths == "all", False)]
        while pending:
            path, held, ingress, layer, may_detour, rerouted = pending.pop()
            node = path[-1]
            assert len(path) <= 2 * self.settings.layers * len(self.tables), f"a loop: {path}"
            if node == target:
                yield "arrived", path, rerouted
                continue
            ways = self.tables[node].lookup(cna)
            ports, backup = self._choices(node, ways, ingress, may_detour) if ways else ([], False)
            if not ports:
                yield "no route", path, rerouted
            for port in ports:
                onto = layer + (port in self.tables[node].steps.get(ingress, ()))
                if onto == self.settings.layers:
                    yield "out of layers", path, rerouted or backup
                    continue
                channel = (node, port, onto)
                if held:
                    self.dependencies.add((held, channel))
                after, entry = self.far_end[node, port]
                may_still = may_detour and port in ways.shortest
                pending.append(
                    ((*path, after), channel, entry, onto, may_still, rerouted or backup)
                )

    def _choices(self, node, ways, ingress, may_detour):
        def up(ports):
            return [port for port in ports if (node, port) in self.far_end]

        if ports := [p for p in up(ways.shortest + ways.other * may_detour) if p != ingress]:
            return ports, False
        return [port for port in up(ways.backup) if port != ingress] or up(ways.backup), True
