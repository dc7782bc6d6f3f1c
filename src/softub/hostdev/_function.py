"""Finding models."""

import math
import operator
from dataclasses import dataclass, field
from ipaddress import IPv6Address
from typing import Any

from softub._base import eid_text, matches, public
from softub._core import Device
from softub._management import Status
from softub._management import messages as msg
from softub._management import registers as cfg0
from softub.fabric import connect
from softub.hostdev import _layout as at
from softub.hostdev import _wire
from softub.hostdev._claim import Claim
from softub.hostdev._layout import Kind
from softub.hostdev._target import Target, read_request

# Endpoints queried at a time, so that all their responses fit in a mailbox.
_AT_ONCE = 512
_IDENTITY = (*range(cfg0.GUID, cfg0.GUID + 4), at.CLASS_CODE, at.VECTORS)


@public("softub.hostdev")
@dataclass(frozen=True, kw_only=True, repr=False)
class Function:
    """A model as a host has found it. Get them from `scan`."""

    name: str | None
    node: str
    eid: str
    guid: int
    vendor_id: int
    device_id: int
    revision: int
    serial: int
    class_code: int
    vectors: int
    # The bytes of its register space.
    size: int
    _target: Target = field(compare=False)

    def read_config(self, address: int) -> int:
        """Return the word at a word address of its configuration space."""
        if not 0 <= operator.index(address) <= at.WORD_MASK:
            raise ValueError(f"address must be from 0 to {at.WORD_MASK:#x}, got {address:#x}")
        return self._target.read(address)

    def claim(self) -> Claim:
        """Reset it, and become the one host that uses it."""
        return Claim(self)

    def __repr__(self) -> str:
        return (
            f"<Function {self.vendor_id:04x}:{self.device_id:04x} of class {self.class_code:#06x}, "
            f"{self._target.name} on {self.node}>"
        )


@public("softub.hostdev")
def scan(
    host: Device,
    *,
    class_code: int | None = None,
    vendor_id: int | None = None,
    device_id: int | None = None,
    name: str | None = None,
    timeout: float | None = None,
) -> list[Function]:
    """Return the models that `host` may reach and that match all that is given, by EID.

    A `class_code` below 0x100 matches every subclass. One that does not answer within `timeout`,
    which by default is the host's, is left out.
    """
    _wire.check_managed("scan", host)
    wanted = {"class_code": class_code, "vendor_id": vendor_id, "device_id": device_id}
    for key, value in wanted.items():
        if value is not None and not 0 <= operator.index(value) <= 0xFFFF:
            raise ValueError(f"{key} must be from 0 to 0xffff, got {value:#x}")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be text, got {type(name).__name__}")
    if timeout is None:
        timeout = host.timeout
    elif not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout}")
    endpoints = [each for each in _neighbours(host) if name in (None, each["name"])]
    found = []
    for first in range(0, len(endpoints), _AT_ONCE):
        found += _identify(host, endpoints[first : first + _AT_ONCE], timeout)
    class_bits = 0xFF if class_code is not None and class_code <= 0xFF else 0xFFFF
    return [
        each
        for each in found
        if class_code in (None, each.class_code & class_bits)
        and vendor_id in (None, each.vendor_id)
        and device_id in (None, each.device_id)
    ]


def _neighbours(host: Device) -> list[dict[str, Any]]:
    """The Entities that the UBFM has registered, less those that would drop this host's packets."""
    if fabric := host._opened_by():
        description = fabric.describe()
    else:
        with connect(host._fabric) as connected:
            description = connected.describe()
    reachable = {node["name"] for node in description["nodes"] if node["reachable"]}
    own = next((each for each in description["endpoints"] if each["eid"] == host.eid), None)
    return [
        each
        for each in description["endpoints"]
        if own
        and each is not own
        and each["node"] in reachable
        and not each["ip"]  # a NIC takes only IP packets
        and each["upi"] == own["upi"]
        and (each["allow"] is None or matches(own["name"], each["allow"]))
    ]


def _identify(host: Device, endpoints: list[dict[str, Any]], timeout: float) -> list[Function]:
    eids = [int(IPv6Address(each["eid"])) for each in endpoints]
    requests = []
    for eid in eids:
        requests += [read_request(eid, address) for address in _IDENTITY]
        requests.append(_wire.Request(eid, Kind.RESOURCE_SPACES, msg.WORD.pack(0)))
    answers = iter(_wire.ask(host, requests, timeout))

    found = []
    for eid, endpoint in zip(eids, endpoints, strict=True):
        own = [next(answers) for _ in range(len(_IDENTITY) + 1)]
        words = [answer.pdu[:4] for answer in own if answer and answer.status == Status.SUCCESS]
        if len(words) != len(own):
            continue
        guid = int.from_bytes(b"".join(words[:4]))
        class_code, vectors, size = map(int.from_bytes, words[4:])
        found.append(
            Function(
                name=endpoint["name"],
                node=endpoint["node"],
                eid=eid_text(eid),
                guid=guid,
                vendor_id=guid >> 112,
                device_id=guid >> 96 & 0xFFFF,
                revision=guid >> 92 & 0xF,
                serial=guid & (1 << 64) - 1,
                class_code=class_code,
                vectors=vectors,
                size=size,
                _target=Target(host, eid, endpoint["name"]),
            )
        )
    return found
