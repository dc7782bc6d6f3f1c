"""How a fabric's switches and devices behave. Times are integer picoseconds."""

from dataclasses import dataclass
from typing import Literal

from softub._base import headers

VIRTUAL_LANES = headers.VIRTUAL_LANES


@dataclass(frozen=True, kw_only=True)
class Settings:
    mtu: Literal[1024, 4096, 8192] = 4096
    balancing: Literal["flow", "packet", "adaptive"] = "flow"
    paths: Literal["shortest", "all"] = "shortest"
    # The most channels in the TPG between two devices.
    channels: int = 4
    congestion: Literal["none", "dcqcn", "caqm", "ldcp"] = "none"
    scheduler: Literal["priority", "dwrr"] = "priority"
    # By service level, for DWRR. Levels left out weigh 1.
    weights: tuple[int, ...] = ()
    # The virtual lanes that each service level has, for routes to step up through.
    layers: int = 2
    flow_control: Literal["credits", "shared", "none"] = "credits"
    # The bytes that a port can hold for each virtual lane.
    buffer: int = 256 << 10
    allocation_time: int = 10_000
    # The silence after which a peer is lost. None is 5 s live and 50 ms in virtual time.
    timeout: int | None = None

    # The five that operators tune.
    max_registered: int | None = None
    queue_depth: int = 4096
    moderation: int = 0
    eid_cache: int = 1024
    credit_share: float = 0.8

    def lane_of(self, service_level: int) -> int:
        """Its first virtual lane. The highest levels share the last class."""
        return min(service_level, VIRTUAL_LANES // self.layers - 1) * self.layers
