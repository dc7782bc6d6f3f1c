"""The keys of a topology file, with the range of each. Defaults are those of the data types."""

from ipaddress import IPv4Address, IPv6Address
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from softub._base import MAX_DEPTH, SIZE, TIME, checked_patterns, is_flat
from softub._topology._loading._values import (
    Delay,
    ErrorRate,
    Name,
    Port,
    Rate,
    Section,
    amount,
    real,
    whole,
)
from softub._topology._model import MAX_PORTS, EidPlan, EndpointRule, Link
from softub._topology._settings import VIRTUAL_LANES, Settings

VERSION = 1


def _read_weights(written: object) -> object:
    weights = written.split("/") if isinstance(written, str) else written
    if isinstance(weights, list) and len(weights) > VIRTUAL_LANES:
        raise ValueError(f"has {len(weights)} weights, and there are 16 service levels")
    return weights


def _read_prefix(written: object) -> int:
    try:
        prefix = int(IPv6Address(str(written)))
    except ValueError:
        raise ValueError(
            f'must be written like an IPv6 address, such as "fd55:4200::", not {written!r}'
        ) from None
    if is_flat(prefix):
        raise ValueError("must not begin with 5542, which marks the EIDs of flat fabrics")
    return prefix


def _check_address(address: str) -> str:
    host, _, port = address.rpartition(":")
    try:
        if not IPv4Address(host).is_unspecified and port.isdecimal() and 0 < int(port) < 1 << 16:
            return address
    except ValueError:
        pass
    raise ValueError(
        "must be a host's IPv4 address and a port from 1 to 65535, "
        f'such as "192.0.2.1:4800", not {address!r}'
    )


def _check_patterns(patterns: tuple[str, ...]) -> tuple[str, ...]:
    checked_patterns(list(patterns))
    return patterns


class SettingsSection(Section):
    mtu: Annotated[
        Literal[1024, 4096, 8192], BeforeValidator(lambda written: round(SIZE.read(written)))
    ] = Settings.mtu
    balancing: Literal["flow", "packet", "adaptive"] = Settings.balancing
    paths: Literal["shortest", "all"] = Settings.paths
    channels: Annotated[int, whole(1, 64)] = Settings.channels
    congestion: Literal["none", "dcqcn", "caqm", "ldcp"] = Settings.congestion
    scheduler: Literal["priority", "dwrr"] = Settings.scheduler
    weights: Annotated[
        tuple[Annotated[int, whole(1, 255)], ...], BeforeValidator(_read_weights)
    ] = Settings.weights
    layers: Annotated[int, whole(1, VIRTUAL_LANES)] = Settings.layers
    flow_control: Literal["credits", "shared", "none"] = Settings.flow_control
    buffer: Annotated[int, amount(SIZE, "1KiB", "1GiB")] = Settings.buffer
    allocation_time: Annotated[int, amount(TIME, "0", "1ms")] = Settings.allocation_time
    timeout: Annotated[int, amount(TIME, "1us", "86400s")] | None = Settings.timeout
    max_registered: Annotated[int, amount(SIZE, "1B", "1024TiB")] | None = Settings.max_registered
    queue_depth: Annotated[int, whole(1, MAX_DEPTH)] = Settings.queue_depth
    moderation: Annotated[int, amount(TIME, "0", "1s")] = Settings.moderation
    eid_cache: Annotated[int, whole(1, 1 << 20)] = Settings.eid_cache
    credit_share: Annotated[
        float, real(lambda share: 0 < share <= 0.9, "above 0 and at most 0.9")
    ] = Settings.credit_share


class CableSection(Section):
    rate: Rate = Link._field_defaults["rate"]
    delay: Delay = Link._field_defaults["delay"]
    error_rate: ErrorRate = Link._field_defaults["error_rate"]


class NodeSection(Section):
    name: Name
    kind: Literal["host", "switch"]
    ports: Annotated[int, whole(0, MAX_PORTS)] | None = None


class LinkSection(CableSection):
    a: str
    b: str
    a_port: Port | None = None
    b_port: Port | None = None


class EidSection(Section):
    prefix: Annotated[int, BeforeValidator(_read_prefix)] = EidPlan().prefix
    node_bits: Annotated[int, whole(1, 32)] = EidPlan().node_bits
    entity_bits: Annotated[int, whole(1, 32)] = EidPlan().entity_bits

    @model_validator(mode="after")
    def _fields_are_apart(self) -> Self:
        if self.prefix % (1 << (bits := self.node_bits + self.entity_bits)):
            raise ValueError(f"prefix must end in {bits} zero bits, for node_bits and entity_bits")
        return self


class EndpointSection(Section):
    partition: Name = EndpointRule().partition
    allow: Annotated[tuple[str, ...], AfterValidator(_check_patterns)] | None = None


class PartSection(Section):
    address: Annotated[str, AfterValidator(_check_address)]
    # Names, with * and ? as wildcards.
    nodes: list[str]


class File(Section):
    version: Annotated[int, whole(1, VERSION)] = VERSION
    name: str | None = None
    notes: tuple[str, ...] = ()
    shape: str | None = None
    nodes: list[NodeSection] = Field(default_factory=list)
    links: list[LinkSection] = Field(default_factory=list)
    cables: CableSection = Field(default_factory=CableSection)
    settings: SettingsSection = Field(default_factory=SettingsSection)
    eids: EidSection = Field(default_factory=EidSection)
    endpoints: dict[Name, EndpointSection] = Field(default_factory=dict)
    parts: dict[Name, PartSection] = Field(default_factory=dict)
