"""A task and a port of `Results`. They are no tuples, so that they can gain fields."""

from dataclasses import dataclass

from softub._base import public
from softub.sim._scenario import Operation


@public("softub.sim")
@dataclass(frozen=True, slots=True, kw_only=True)
class TaskResult:
    """One task. In a read or load the data moves from `destination` to `source`."""

    id: int
    source: str
    destination: str
    size: int
    op: Operation
    phase: int
    label: str
    start_us: float
    completion_us: float


@public("softub.sim")
@dataclass(frozen=True, slots=True, kw_only=True)
class PortResult:
    """What one port sent. `stalled_us` is how long it waited for room at the far end."""

    node: str
    port: int
    bytes: int
    frames: int
    first_us: float
    last_us: float
    stalled_us: float
    peak_queue_bytes: int
