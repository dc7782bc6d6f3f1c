"""A live fabric as an HTML page, drawn as the simulator's report draws a run."""

import heapq
from collections.abc import Callable
from datetime import datetime
from ipaddress import IPv6Address

from softub._base import Error, count, percent, rate, size
from softub._observe._status import Record, Watcher, stalled
from softub._topology import Topology
from softub.sim import picture, templates

_ROWS = 10
_SECONDS = 1.0


def fabric_page(found: Record) -> str:
    """`found` is the fabric's description, with its name as "fabric"."""
    name = found["fabric"]
    watcher = Watcher(None, name, every_part=True, devices=False)
    view = next(watcher.views(_SECONDS))
    if not (view["fabrics"] and view["fabrics"][0]["nodes"]):
        raise Error(f"the fabric {name!r} stopped answering; look at it with `softub doctor`")
    contents = _contents(found, watcher.parts[name].plan.topology, view)
    return templates().get_template("fabric.html").render(contents)


def _contents(found: Record, topology: Topology, view: Record) -> dict[str, object]:
    nodes, names = view["fabrics"][0]["nodes"], [node.name for node in topology.nodes]
    ports = {(name, port["port"]): port for name in nodes for port in nodes[name]["ports"]}
    ways, loads, down = [], [], {}
    for index, link in enumerate(topology.links):
        ends = [(names[link.a], link.a_port), (names[link.b], link.b_port)]
        own = [_way(end[0], ports[end], link.rate) for end in ends if end in ports]
        ways += own
        loads.append(max((way["load"] for way in own), default=0.0))
        if not own or not all(way["up"] for way in own):
            down[index] = f"The link between {ends[0][0]} and {ends[1][0]} is down."

    def rows(key: Callable[[Record], float]) -> list[list[str]]:
        return [_row(way) for way in heapq.nlargest(_ROWS, filter(key, ways), key=key)]

    ubfm = found["ubfm"]
    hosts = sum(node.kind == "host" for node in topology.nodes)
    opened = [each for each in found["endpoints"] if each["node"]]
    drops = [(name, *each) for name in nodes for each in nodes[name]["counters"].items()]
    drops += [(way["name"], "dropped", way["dropped"]) for way in ways]
    return {
        "name": found["fabric"],
        "about": [
            topology.name,
            f"{count(hosts, 'host')}, {count(len(names) - hosts, 'switch', 'switches')}",
            f"UBFM on {ubfm['node']}",
            f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}",
        ],
        "span": f"{view['seconds']:.1f} s",
        "figures": {
            "Open devices": f"{len(opened):,}",
            "Links up": f"{len(loads) - len(down):,} of {len(loads):,}",
            "Highest throughput": rate(max((way["bits"] for way in ways), default=0)),
            "Highest link load": percent(max(loads, default=0)),
            "Most stalled": percent(max(map(stalled, ways), default=0)),
            "Packets dropped": f"{sum(packets for *_, packets in drops):,}",
        },
        "warnings": [
            *([f"The UBFM has a problem: {ubfm['problem']}."] if ubfm["problem"] else []),
            *(f"The UBFM cannot reach {n['name']}." for n in found["nodes"] if not n["reachable"]),
            *down.values(),
        ],
        "picture": picture(topology.nodes, topology.links, loads, down),
        "busiest": rows(lambda way: way["load"]),
        "stalled": rows(stalled),
        "drops": [(where, cause, f"{packets:,}") for where, cause, packets in drops if packets],
        "endpoints": [
            (each["name"] or "-", each["node"], each["partition"], IPv6Address(each["eid"]))
            for each in opened
        ],
    }


def _way(node: str, port: Record, capacity: float) -> Record:
    bits = 8 * port["rates"]["bytes_sent"]
    return port | {"name": f"{node} → {port['to']}", "bits": bits, "load": min(1, bits / capacity)}


def _row(way: Record) -> list[str]:
    queues = size(way["queued_bytes"]), size(way["peak_queued_bytes"])
    return [way["name"], rate(way["bits"]), percent(way["load"]), percent(stalled(way)), *queues]
