"""What a simulation found. Times are integer picoseconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from softub.sim._scenario import Scenario


class Traffic(NamedTuple):
    """What one port sent. `stalled` is how long packets waited there for the far end's room."""

    node: int
    port: int
    bytes: int
    frames: int
    first: int
    last: int
    stalled: int
    peak_queue: int


class Sample(NamedTuple):
    """A port in the interval that ends at `time`: its queue then, its bytes and stalls in it."""

    time: int
    node: int
    port: int
    queue: int
    bytes: int
    stalled: int


@dataclass(frozen=True, kw_only=True)
class Result:
    scenario: Scenario
    # In the order of the scenario's tasks.
    starts: Sequence[int]
    completions: Sequence[int]
    # Ports that sent nothing are left out, and so are idle ports from the samples.
    traffic: Sequence[Traffic]
    samples: Sequence[Sample] = ()
    # 0 in flow mode.
    packet_hops: int = 0
    counters: dict[str, int] = field(default_factory=dict)
