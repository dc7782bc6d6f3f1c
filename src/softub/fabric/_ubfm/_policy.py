"""What the fabric's operator decides, and the UBFM is told. It includes no wiring."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from softub._base import AccessDenied
from softub._topology import EidPlan, EndpointRule, Settings, Topology, guid_of


@dataclass(frozen=True)
class Policy:
    fabric: str
    settings: Settings
    eids: EidPlan
    rules: Mapping[str, EndpointRule]
    # By GUID.
    names: Mapping[int, str]

    @classmethod
    def of(cls, topology: Topology) -> Self:
        names = {guid_of(topology, n): node.name for n, node in enumerate(topology.nodes)}
        return cls(topology.name, topology.settings, topology.eids, topology.endpoints, names)

    def name(self, guid: int) -> str:
        return self.names.get(guid) or f"{guid:032x}"

    def allowed(self, name: str) -> list[str] | None:
        patterns = self.rules[name].allow if name in self.rules else None
        return None if patterns is None else list(patterns)

    def partition(self, name: str | None, wanted: str | None) -> str:
        if name is None or name not in self.rules:
            return wanted or "default"
        ruled = self.rules[name].partition
        if wanted not in (None, ruled):
            raise AccessDenied(
                f"open of {name!r} in partition {wanted!r}: the topology puts that endpoint in "
                f"{ruled!r}; leave the partition out, or change the topology"
            )
        return ruled
