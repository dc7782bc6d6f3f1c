"""What the UBFM has discovered and decided, as JSON. docs/guides/fabric.md lists the keys."""

from typing import Any

from softub._base import eid_text
from softub._management import LOW_PRIVILEGE, shown
from softub._topology import Table, Ways
from softub.fabric._ubfm._discovery import Cable
from softub.fabric._ubfm._domain import Domain
from softub.fabric._ubfm._state import Endpoint


def describe(domain: Domain) -> dict[str, Any]:
    state, name = domain.state, domain.policy.name
    guids = sorted(domain.kinds, key=state.cna)
    names = {state.cna(guid): name(guid) for guid in guids}
    working = set(domain.cables)
    return {
        "name": domain.policy.fabric,
        "nodes": [
            {
                "name": name(guid),
                "kind": "switch" if domain.kinds[guid] else "host",
                "guid": f"{guid:032x}",
                "cna": state.cna(guid),
                "reachable": guid in domain.nodes,
            }
            for guid in guids
        ],
        "links": [_link(domain, cable, cable in working) for cable in sorted(domain.seen_cables)],
        "endpoints": [_endpoint(domain, state.endpoints[eid]) for eid in sorted(state.endpoints)],
        "routes": {name(guid): _routes(table, names) for guid, table in domain.tables.items()},
    }


def _link(domain: Domain, cable: Cable, up: bool) -> dict[str, Any]:
    a, a_port, b, b_port = cable
    ends = (a, a_port), (b, b_port)
    port = next((domain.nodes[g].ports.get(n) for g, n in ends if g in domain.nodes), None)
    return {
        "a": domain.policy.name(a),
        "a_port": a_port,
        "b": domain.policy.name(b),
        "b_port": b_port,
        "up": up if port else None,
        "lmsm": port.lmsm if port else None,
        "dll": port.dll if port else None,
    }


def _endpoint(domain: Domain, endpoint: Endpoint) -> dict[str, Any]:
    allowed = domain.allowed(endpoint)
    return {
        "name": endpoint.name,
        "eid": eid_text(endpoint.eid),
        "node": domain.policy.name(endpoint.node) if endpoint.node else None,
        "cna": domain.cna(endpoint) if endpoint.node else None,
        "partition": endpoint.partition,
        "upi": domain.state.upis[endpoint.partition],
        "allow": None if allowed is None else list(allowed),
        "labels": sorted(endpoint.labels),
        "ip": [shown(prefix) for prefix in endpoint.ip],
        "npi": endpoint.npi % LOW_PRIVILEGE or None,
        "low_privilege": endpoint.npi >= LOW_PRIVILEGE,
    }


def _routes(table: Table, names: dict[int, str]) -> list[dict[str, Any]]:
    """In the order in which they are tried."""
    prefixes = sorted(table.prefixes.items(), key=lambda route: (-route[0][1], route[0][0]))
    routes: list[tuple[str, Ways]] = [
        (f"{cna:#08x}/{bits}", ways) for (cna, bits), ways in prefixes
    ]
    routes += [(names.get(cna, f"{cna:#08x}"), table.exact[cna]) for cna in sorted(table.exact)]
    if table.default is not None:
        routes.append(("default", table.default))
    return [
        {"to": to, **{kind: list(ports) for kind, ports in ways._asdict().items()}}
        for to, ways in routes
    ]
