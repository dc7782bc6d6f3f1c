"""What the scheduler and the workers tell each other at each step."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


class Transfer(NamedTuple):
    hashes: list[bytes]
    blocks: list[int]


@dataclass
class Step(KVConnectorMetadata):
    # How often the prefix cache has been reset.
    resets: int
    # No block has been filled since the start, or since a reset that succeeded.
    empty: bool
    # The model does not run.
    idle: bool
    loads: dict[str, Transfer]
    saves: dict[int, Transfer]


@dataclass
class Report(KVConnectorWorkerMetadata):
    # Of the step that it answers.
    resets: int
    # By rank, where it is news: what the rank's keys start with, or None while it shares nothing.
    prefixes: dict[int, bytes | None] = field(default_factory=dict)
    # How many ranks have ended each save.
    saved: Counter[int] = field(default_factory=Counter)

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.resets, self.prefixes | other.prefixes, self.saved + other.saved)
