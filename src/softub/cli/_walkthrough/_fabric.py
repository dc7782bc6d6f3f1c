"""The demo's managed fabric: what its links and its UBFM did, and the walkthrough across it."""

from dataclasses import dataclass

import softub.fabric
from softub.cli._failure import Failure
from softub.cli._walkthrough._home import WRITTEN
from softub.cli._walkthrough._walk import Walk, walk

TOPOLOGY = "clos:hosts=4,leaves=2,spines=2"


@dataclass(frozen=True)
class FabricFigures:
    """All read from the running fabric."""

    topology: str
    # Those in Link_Active, and the fewest cells that any port was granted for a virtual lane.
    links: int
    credits: int
    # The management requests that it took to discover and configure the nodes.
    requests: int
    cnas: int
    routes: int
    eids: int
    spine_packets: int


def walk_across() -> tuple[Walk, FabricFigures]:
    with softub.fabric.start(TOPOLOGY, key="") as fabric:
        assert fabric.name is not None
        found = fabric.describe()
        granted = [port["credits"] for node in fabric.counters().values() for port in node["ports"]]
        states = {(link["lmsm"], link["dll"]) for link in found["links"]}
        _expect(states == {("Link_Active", "DLL_Normal")}, "a link has not trained")
        _expect(min(granted) > 0, "a port has no credit")
        cnas = {node["cna"] for node in found["nodes"]}
        _expect(len(cnas) == len(found["nodes"]), "two nodes have one CNA")

        eids: set[str] = set()
        done = walk("wire", fabric.name, lambda: eids.update(_eids(fabric)))
        spines = [fabric.counters(name) for name in ("spine0", "spine1")]
        carried = sum(spine["bytes_sent"] for spine in spines)
        _expect(carried > 2 * WRITTEN, "the spines did not carry what was written and read")
    return done, FabricFigures(
        topology=TOPOLOGY,
        links=len(found["links"]),
        credits=min(granted),
        requests=found["ubfm"]["counters"]["requests"],
        cnas=len(cnas),
        routes=sum(map(len, found["routes"].values())),
        eids=len(eids),
        spine_packets=sum(spine["packets_sent"] for spine in spines),
    )


def _eids(fabric: softub.fabric.Fabric) -> list[str]:
    return [endpoint["eid"] for endpoint in fabric.describe()["endpoints"]]


def _expect(fact: bool, otherwise: str) -> None:
    if not fact:
        raise Failure(f"a check failed on the fabric: {otherwise}")
