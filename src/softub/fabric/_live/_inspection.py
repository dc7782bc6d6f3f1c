"""What a part's nodes really hold, read without the UBFM, for `softub top` and `doctor`."""

from typing import Any

from softub._base import eid_text
from softub._management import Block
from softub._management import registers as reg
from softub.fabric._live._nodes import Nodes


def inspect(nodes: Nodes, node: int) -> dict[str, Any]:
    part = nodes.part
    space = part.agents[node].space
    return {
        "cna": space.read(reg.CNA),
        "checksums": {block.name.lower(): space.read(block.commit) for block in Block},
        "entities": [
            {
                "entity": entity,
                "eid": eid_text(registration.eid),
                "upi": registration.upi,
                "pid": nodes.pids.get((node, entity)),
            }
            for entity, registration in space.entities.registered.items()
        ],
        "counters": nodes.network.node_counters(node),
        "ports": [
            {"port": number, "up": state["up"], "stalled_seconds": state["stalled_seconds"], **port}
            for number, port in enumerate(part.counters(node)["ports"])
            if port["to"] is not None and (state := nodes.network.port(node, number))
        ],
    }
