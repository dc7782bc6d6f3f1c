"""Route tables for any wiring, free of credit deadlock."""

from softub._topology._routes._compression import tabulate
from softub._topology._routes._deadlock import check
from softub._topology._routes._destinations import Hops, once_and_twice
from softub._topology._routes._graph import Graph
from softub._topology._routes._layers import Layers
from softub._topology._settings import Settings
from softub._topology._tables import Table, Ways, Wiring, validate

# A backup serves only until new tables come. Of two, one is left if the packet came by the other.
_BACKUPS = 2


def compute_routes(wiring: Wiring, settings: Settings) -> list[Table]:
    """A table for each node, in the order of the wiring, which reaches all that it is joined to."""
    validate(wiring)
    graph = Graph(wiring)
    layers = Layers(graph, settings.layers, _shortest(graph))
    spread = [once_and_twice(hops) for hops in layers.hops]
    tables = [_table(graph, layers, spread, node, settings) for node in graph.nodes]
    check(wiring, tables, settings)
    return tables


def _shortest(graph: Graph) -> Hops:
    """Breadth first from every destination at once."""
    hops = [dict.fromkeys(ports, 0) for ports in graph.ports]
    known = [1 << number for number in graph.numbers]
    frontier = dict(enumerate(known))
    while frontier:
        reached: dict[int, int] = {}
        for neighbour, destinations in frontier.items():
            for node in graph.ports[neighbour]:
                if new := destinations & ~known[node]:
                    hops[node][neighbour] |= new
                    reached[node] = reached.get(node, 0) | new
        for node, new in reached.items():
            known[node] |= new
        frontier = {node: new for node, new in reached.items() if graph.relays[node]}
    return hops


def _table(
    graph: Graph, layers: Layers, spread: list[tuple[int, int]], node: int, settings: Settings
) -> Table:
    ports, hops = graph.ports[node], layers.hops[node]
    offers = [(hops[neighbour], Ways(ports[neighbour])) for neighbour in ports]

    # A detour is by a neighbour that never sends back here, or else by one that has a choice.
    # That one will not use the cable that the packet came by, but would use a parallel one.
    aside: dict[int, int] = {}
    behind: dict[int, int] = {}
    for neighbour in ports:
        if graph.relays[neighbour]:
            usable = layers.affordable(node, neighbour) & spread[node][0] & ~hops[neighbour]
            returning = layers.hops[neighbour][node]
            aside[neighbour] = usable & ~returning
            if len(ports[neighbour]) == 1:
                behind[neighbour] = usable & returning & spread[neighbour][1]
    without_aside = ~once_and_twice(aside)[0]

    served = [0] * _BACKUPS
    for neighbour, destinations in aside.items():
        last_resort = behind.get(neighbour, 0) & without_aside
        if settings.paths == "all":
            # Going back and forth between switches adds load and no bandwidth.
            direct = not (graph.is_switch[node] or graph.is_switch[neighbour])
            offers.append(
                (destinations | (last_resort if direct else 0), Ways((), ports[neighbour]))
            )
        backup = (destinations | last_resort) & ~served[-1]
        offers.append((backup, Ways((), (), ports[neighbour])))
        served = [has | (fewer & backup) for has, fewer in zip(served, [-1, *served], strict=False)]

    upward = tuple(sorted(port for neighbour in graph.above[node] for port in ports[neighbour]))
    steps = dict.fromkeys(upward, upward) if graph.relays[node] else {}
    return tabulate([offer for offer in offers if offer[0]], set(upward), steps)
