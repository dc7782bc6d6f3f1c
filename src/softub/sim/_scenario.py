"""What a simulation runs. Times are integer picoseconds, and nodes index the topology's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from softub.fabric._topology import Topology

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


class Fault(NamedTuple):
    """A change to the link with this index in the topology. `value` is a rate or an error rate."""

    at: int
    link: int
    change: Literal["down", "up", "rate", "error_rate"]
    value: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Scenario:
    name: str
    topology: Topology
    tasks: Sequence[Task]
    faults: Sequence[Fault] = ()
    mode: Literal["packet", "flow"] = "packet"
    seed: int = 0
    # What was asked for and is not modelled.
    warnings: Sequence[str] = ()
