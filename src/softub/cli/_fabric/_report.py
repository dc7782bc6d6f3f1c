"""`softub fabric show`, for a terminal 100 columns wide."""

import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from softub.cli._fabric._cabling import WIDTH
from softub.cli._fabric._drawing import draw
from softub.cli._output import section

# A full mesh has thousands.
_MAX_ROUTES = 16
# For a terminal that cannot draw boxes.
_PLAIN = dict.fromkeys(range(0x2500, 0x2580), "+") | {
    ord(stroke): plain for stroke, plain in zip("─│┄┆●", "-|.:o", strict=True)
}

_Row = Sequence[object]


def text(found: dict[str, Any]) -> str:
    """`found` is the fabric's description, with its name as "fabric", and "counters" by node."""
    nodes = [(node["name"], node["kind"]) for node in found["nodes"]]
    links = [(link["a"], link["b"], bool(link["up"])) for link in found["links"]]
    sections = [
        _heading(found),
        draw(nodes, links),
        section("Addresses", ["node", "kind", "CNA", "GUID", ""], _addresses(found)),
        section(
            "Endpoints", ["name", "EID", "node", "CNA", "partition", "allow"], _endpoints(found)
        ),
        section("Routes", ["node", "to", "shortest", "other", "backup"], _routes(found)),
        section("Counters", ["node", "those that are not zero"], _counters(found)),
    ]
    if any(each["ip"] for each in found["endpoints"]):
        sections.insert(4, section("NICs", ["IP", "node", "CNA", "NPI", ""], _nics(found)))
    whole = "\n\n".join(sections)
    return whole if sys.stdout.encoding.lower().startswith("utf") else whole.translate(_PLAIN)


def _heading(found: dict[str, Any]) -> str:
    ubfm = found["ubfm"]
    part = f" in the part {ubfm['part']}" if ubfm["part"] else ""
    lines = [
        f"Fabric {found['fabric']}: {found['name']}",
        f"UBFM on {ubfm['node']}{part}, process {ubfm['pid']}, term {ubfm['term']}",
    ]
    return "\n".join([*lines, *([f"Problem: {ubfm['problem']}"] if ubfm["problem"] else [])])


def _addresses(found: dict[str, Any]) -> Iterator[_Row]:
    for node in found["nodes"]:
        notes = [f"part {node['part']}"] if node["part"] else []
        notes += [] if node["reachable"] else ["out of reach"]
        yield node["name"], node["kind"], f"{node['cna']:#08x}", node["guid"], ", ".join(notes)


def _endpoints(found: dict[str, Any]) -> Iterator[_Row]:
    for each in found["endpoints"]:
        place = (each["node"], f"{each['cna']:#08x}") if each["node"] else ("closed", "-")
        allow = "*" if each["allow"] is None else " ".join(each["allow"]) or "nobody"
        yield each["name"] or "-", each["eid"], *place, each["partition"], allow


def _nics(found: dict[str, Any]) -> Iterator[_Row]:
    for each in found["endpoints"]:
        note = "low privilege" if each["low_privilege"] else ""
        for prefix in each["ip"]:
            yield prefix, each["node"], f"{each['cna']:#08x}", each["npi"], note


def _routes(found: dict[str, Any]) -> Iterator[_Row]:
    """Ports go by the neighbours that they lead to."""
    beyond = {}
    for link in found["links"]:
        beyond[link["a"], link["a_port"]] = link["b"]
        beyond[link["b"], link["b_port"]] = link["a"]
    for node, routes in found["routes"].items():
        for number, route in enumerate(routes[:_MAX_ROUTES]):
            ways = [
                " ".join(dict.fromkeys(beyond[node, port] for port in route[kind])) or "-"
                for kind in ("shortest", "other", "backup")
            ]
            yield "" if number else node, route["to"], *ways
        if len(routes) > _MAX_ROUTES:
            yield "", f"{len(routes) - _MAX_ROUTES} more", "(see --json)", "", ""


def _counters(found: dict[str, Any]) -> Iterator[_Row]:
    room = WIDTH - 4 - max(map(len, ["node", *found["counters"]]))
    for node, counters in found["counters"].items():
        counted = [
            f"{key}={value:,}" for key, value in counters.items() if key != "ports" and value
        ]
        for number, line in enumerate(textwrap.wrap("  ".join(counted), room)):
            yield "" if number else node, line
