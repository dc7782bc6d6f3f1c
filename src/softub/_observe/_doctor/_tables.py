"""Whether the nodes' EID and route tables agree with the UBFM's."""

from collections.abc import Iterator

from softub._base import listed
from softub._observe._doctor._findings import Finding
from softub._observe._doctor._survey import Survey
from softub._observe._status import Record, port_name

_TABLES = {
    "routes": ("route_table", "its route table is not the one that the UBFM computed"),
    "access": ("eid_table", "its access lists are not those that the UBFM holds"),
    "directory": ("eid_table", "its directory of EIDs is not the one that the UBFM holds"),
    "entities": ("eid_table", "its CNA or its Entities are not those that the UBFM assigned"),
}


def _comparable(first: Record | str | None, second: Record) -> set[str]:
    """The tables that the UBFM has left alone between two descriptions."""
    if not isinstance(first, dict):
        return set()
    before, after = first["ubfm"], second["ubfm"]
    if before == after and not after["busy"]:
        return set(_TABLES)
    # Devices that come and go change no route; only a survey does.
    surveys = [(ubfm["term"], ubfm["counters"]["surveys"]) for ubfm in (before, after)]
    return {"routes"} if surveys[0] == surveys[1] and not before["busy"] else set()


def _disagreements(described: Record, nodes: Record) -> set[tuple[str, str]]:
    """Each is a node and one of its tables."""
    found = set()
    for planned in described["nodes"]:
        name = planned["name"]
        if name not in nodes or name not in described["checksums"]:
            continue
        node, endpoints = nodes[name], [e for e in described["endpoints"] if e["node"] == name]
        held = {(node["cna"] | e["entity"], e["eid"], e["upi"]) for e in node["entities"]}
        assigned = {(each["cna"], each["eid"], each["upi"]) for each in endpoints}
        if node["cna"] != planned["cna"] or held != assigned:
            found.add((name, "entities"))
        wanted = described["checksums"][name]
        found |= {(name, table) for table in wanted if wanted[table] != node["checksums"][table]}
    return found


def check(
    survey: Survey, silence: str | None, first: Record | str | None, earlier: Record
) -> Iterator[Finding]:
    """`silence` is why the UBFM gave no description. `first` and `earlier` are its description
    and the nodes at the start of the interval.
    """
    yield from _links(survey)
    subject = f"the UBFM of {survey.name}"
    if survey.described is None:
        cause = f"{silence}. Traffic goes on, but no device can open and no table can be compared"
        step = "resume it with `kill -CONT`, or kill it to get a successor; check any etcd"
        yield Finding("fault", "ubfm", subject, cause, step)
        return
    ubfm = survey.described["ubfm"]
    if ubfm["problem"] or ubfm["silent"]:
        cause = ubfm["problem"] or f"{listed(ubfm['silent'])} did not answer it"
        yield Finding("fault", "ubfm", subject, cause, f"look at {survey.command('show')}")
    compared = _comparable(first, survey.described)
    # The UBFM learns of a closed device late, so only a mismatch in both samples counts.
    both = _disagreements(survey.described, earlier) & _disagreements(
        survey.described, survey.nodes
    )
    wrong = sorted((name, table) for name, table in both if table in compared)
    for name, table in wrong:
        kind, cause = _TABLES[table]
        ports = survey.nodes[name]["ports"]
        far = next((port["to"] for port in ports if port["up"]), "NEIGHBOUR")
        step = f"have the UBFM survey and write it again: {survey.command(f'link {name} {far} up')}"
        yield Finding("fault", kind, name, cause, step)
    if compared != _TABLES.keys():
        cause = f"it was at work, so {'only routes were' if compared else 'no table was'} compared"
        yield Finding("note", "ubfm", subject, cause, "run this again in a moment")
    elif not wrong:
        count = len(survey.nodes.keys() & survey.described["checksums"].keys())
        cause = f"the EID and route tables of {count} nodes agree with the UBFM's"
        yield Finding("ok", "tables", survey.name, cause)


def _links(survey: Survey) -> Iterator[Finding]:
    parts = {node.name: node.part for node in survey.topology.nodes}
    down = {
        frozenset((name, port["to"])): (name, port)
        for name, node in reversed(survey.nodes.items())
        for port in node["ports"]
        if not port["up"]
    }
    for name, port in reversed(down.values()):
        subject, part = port_name(name, port), parts[port["to"]]
        restore = survey.command(f"link {name} {port['to']} up")
        if "key_mismatches" not in port:
            yield Finding("fault", "link_down", subject, "its cable is out", restore)
            continue
        trunk = f"the trunk to the part {part}, at {survey.topology.parts[part]}, is down"
        if port["rates"]["key_mismatches"]:
            cause = f"{trunk}: one end has another fabric key, or none"
            yield Finding("fault", "wrong_key", subject, cause, "start both with the same --key")
        elif port["rates"]["send_errors"]:
            cause = f"{trunk}: this host cannot send to that address"
            step = "correct the part's address in the topology, or add a route to it"
            yield Finding("fault", "wrong_address", subject, cause, step)
        else:
            step = f"check that the part runs there and that UDP reaches it, or {restore}"
            if port["key_mismatches"]:
                trunk += ". Its far end has had another fabric key, but not during the interval"
            yield Finding("fault", "link_down", subject, trunk, step)
