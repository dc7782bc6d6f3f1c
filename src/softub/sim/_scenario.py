"""What a simulation runs. Times are integer picoseconds, and nodes index the topology's."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from softub._topology import Routes, Topology, Wiring
from softub.sim._model import Model

Operation = Literal["write", "read", "send", "store", "load", "compute"]


class Task(NamedTuple):
    """One transfer. It starts `delay` after every task of the phases in `after` has completed.

    In a read or load the data moves from `destination` to `source`. A "compute" task moves
    nothing, and completes as it starts.
    """

    id: int
    source: int
    destination: int
    size: int
    op: Operation = "write"
    priority: int = 0
    delay: int = 0
    phase: int = 0
    after: tuple[int, ...] = ()
    label: str = ""
    # Which of the scenario's `channels` carry it. With -1 the route tables choose the ports.
    channels: int = -1


class Channels(NamedTuple):
    """A group of two-way transport channels. Each is a port of `a` and a port of `b`."""

    a: int
    b: int
    priority: int
    ports: tuple[tuple[int, int], ...]


class Fault(NamedTuple):
    """A change to the link with this index in the topology. `value` is a rate or an error rate."""

    at: int
    link: int
    change: Literal["down", "up", "rate", "error_rate"]
    value: float = 0.0
    # The directions whose rate changes: 0 is from the link's `a`, and 1 from its `b`.
    sides: tuple[int, ...] = (0, 1)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    name: str
    topology: Topology
    tasks: Sequence[Task]
    faults: Sequence[Fault] = ()
    model: Model = field(default_factory=Model)
    # None has them computed, and computed again after each link goes down or up.
    routes: Routes | None = None
    channels: Sequence[Channels] = ()
    # By node, where it differs from the topology's setting.
    allocation_times: Mapping[int, int] = field(default_factory=dict)
    mode: Literal["packet", "flow"] = "packet"
    seed: int = 0
    # Whether its author knows the nodes by number alone, as in an ns-3-UB case.
    numbered: bool = False
    # What was asked for and is not modelled.
    warnings: Sequence[str] = ()

    def computed_routes(self, down: Container[int] = ()) -> Routes:
        """Routes that avoid the links with these indexes."""
        # Here, since a case that brings its own routes should not wait for the graph library.
        from softub._topology import compute_routes

        nodes, links = self.topology.nodes, self.topology.links
        wiring = Wiring(
            range(1, len(nodes) + 1),
            [node.kind == "switch" for node in nodes],
            [link[:4] for index, link in enumerate(links) if index not in down],
        )
        return Routes(wiring.numbers, compute_routes(wiring, self.topology.settings))
