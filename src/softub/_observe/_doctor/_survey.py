"""A snapshot of a managed fabric: its nodes' state, and the state that its UBFM intends."""

from dataclasses import dataclass

import softub
from softub._base import SECOND
from softub._core import control
from softub._observe._status import PART_TIMEOUT, Record
from softub._topology import Topology
from softub.fabric import LiveBackend


@dataclass(frozen=True)
class Survey:
    name: str
    topology: Topology
    # The UBFM's description, if it gave one.
    described: Record | None
    # As `with_rates` gives them.
    nodes: Record

    def command(self, words: str) -> str:
        return f"`softub fabric {words} --name {self.name}`"

    def endpoint(self, eid: str) -> Record | None:
        endpoints = self.described["endpoints"] if self.described else ()
        return next((each for each in endpoints if each["eid"] == eid), None)

    def place(self, eid: str) -> tuple[str, int] | None:
        """The node that has it now, and its UPI."""
        places = ((name, each) for name, node in self.nodes.items() for each in node["entities"])
        return next(((name, each["upi"]) for name, each in places if each["eid"] == eid), None)

    def joins(self, a: str, b: str) -> bool:
        """Whether links that are up lead from one node to the other."""
        reached, edge = {a}, [a]
        while edge:
            ports = self.nodes.get(edge.pop(), {}).get("ports", ())
            edge += (new := {port["to"] for port in ports if port["up"]} - reached)
            reached |= new
        return b in reached


def ask_ubfm(part: LiveBackend) -> Record | str:
    """Its description with the checksums of its tables, or else why there is none."""
    try:
        pid = part.inspect()["ubfm_pid"]
        if part.plan.part is None and control.is_stopped(pid):
            return f"its process, {pid}, is stopped"
        reply = part.ask({"op": "describe", "checksums": True}, int(PART_TIMEOUT * SECOND))
    except softub.Error as error:
        return str(error)
    if reply is None:
        return f"none answered in {PART_TIMEOUT:g} s; this host's is process {pid}"
    return str(reply["message"]) if "error" in reply else reply
