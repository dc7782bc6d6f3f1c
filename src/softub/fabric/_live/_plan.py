"""What a part and its UBFM are told when they start. Reading it needs no TOML parser."""

import hashlib
import json
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from softub._base import SECOND
from softub._topology import EidPlan, EndpointRule, Link, Node, Settings, Topology
from softub.fabric._ubfm._exchange import round_trip_bound


def now() -> int:
    """Picoseconds. Unlike the native clock's, they do not wrap."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) * 1000


@dataclass(frozen=True, kw_only=True)
class Plan:
    topology: Topology
    name: str
    # The pid of the process whose end is also the fabric's.
    starter: int
    # The path of an SQLite store, or with `part`, any store's URL.
    store: str = field(repr=False)
    part: str | None = None
    # A folder that goes when the fabric does.
    scratch: str | None = None
    # The absolute path of the fabric's key, if it has one.
    key: str = ""
    # The level from which the part logs to its stderr, or 0 if that is its starter's.
    logs: int = 0

    @property
    def shared_name(self) -> str:
        """The fabric's name in the store. What follows an @ tells parts on one host apart."""
        return self.name.partition("@")[0]

    @property
    def response_timeout(self) -> int:
        """The first wait for a management response, which takes two busy processes a turn each."""
        return SECOND // 10 + round_trip_bound(self.topology)

    @property
    def digest(self) -> str:
        """Of all that the parts of a fabric must agree on."""
        shared = asdict(replace(self.topology, name="", notes=()))
        return hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()

    def runs(self, node: int) -> bool:
        return self.part in (None, self.topology.nodes[node].part)

    def remove_scratch(self) -> None:
        """Any of the fabric's processes may be the last to go."""
        if self.scratch:
            import shutil  # which would delay the UBFM's start

            shutil.rmtree(self.scratch, ignore_errors=True)

    def write(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def read(cls, written: dict[str, Any]) -> Self:
        fields: dict[str, Any] = written | {"topology": _read_topology(written["topology"])}
        return cls(**fields)


def _read_topology(written: dict[str, Any]) -> Topology:
    settings = written["settings"]
    return Topology(
        name=written["name"],
        nodes=tuple(Node(*node) for node in written["nodes"]),
        links=tuple(Link(*link) for link in written["links"]),
        settings=Settings(**settings | {"weights": tuple(settings["weights"])}),
        eids=EidPlan(*written["eids"]),
        endpoints={
            name: EndpointRule(partition, None if allow is None else tuple(allow))
            for name, (partition, allow) in written["endpoints"].items()
        },
        parts=written["parts"],
        notes=tuple(written["notes"]),
    )
