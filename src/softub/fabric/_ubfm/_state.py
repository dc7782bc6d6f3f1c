"""What a UBFM's successor must know: addresses, endpoints and policy. It holds no secret."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from softub._base import Error, InvalidSetting, LimitReached
from softub._management import UBFM_UPI
from softub._topology import ENTITY_BITS, MAX_ENDPOINTS, EidPlan, cna_of
from softub.fabric._ubfm._store import Store

VERSION = 1
# Management messages carry CNAs of 16 bits.
_MAX_NUMBER = (1 << 16 - ENTITY_BITS) - 1
_GUID_SERIAL = (1 << 64) - 1


@dataclass
class Address:
    number: int
    # The serial in the last EID that was made for this node.
    serial: int = 0


@dataclass
class Endpoint:
    eid: int
    name: str | None
    partition: str = ""
    # The GUID of its node, and its Entity there. Both are 0 while it is detached.
    node: int = 0
    entity: int = 0
    # By label: the slot of its Entity that holds the ticket, and who may fetch it.
    labels: dict[str, tuple[int, list[str]]] = field(default_factory=dict)
    # Orders the detached ones by when they left.
    left: int = 0
    # Of a NIC, while it is attached: the IP prefixes that lead to it, and its NPI.
    ip: list[str] = field(default_factory=list)
    npi: int = 0


@dataclass
class AccessList:
    """One that was set while the fabric ran, and the topology's at that time."""

    patterns: list[str] | None
    replaces: list[str] | None


class State:
    """Each method that changes it writes to the store before it returns."""

    def __init__(self, store: Store, plan: EidPlan) -> None:
        self._store = store
        self._plan = plan
        self.addresses: dict[int, Address] = {}
        self.endpoints: dict[int, Endpoint] = {}
        self.upis: dict[str, int] = {}
        self.allowed: dict[str, AccessList] = {}
        # How many UBFMs have led the fabric.
        self.term = self._load(store.load()) + 1
        self._put({"ubfm": {"version": VERSION, "term": self.term, "plan": list(plan)}})

    def cna(self, guid: int) -> int:
        return cna_of(self.addresses[guid].number)

    def eid(self, guid: int, serial: int = 0) -> int:
        """Serial 0 is the node's own."""
        return self._plan.prefix | self.addresses[guid].number << self._plan.entity_bits | serial

    def attached(self) -> list[Endpoint]:
        return [endpoint for endpoint in self.endpoints.values() if endpoint.node]

    def named(self, name: str) -> Endpoint | None:
        return next((e for e in self.endpoints.values() if e.name == name), None)

    def number_nodes(self, guids: Iterable[int]) -> None:
        """A new node gets its GUID's serial if it can, so addresses do not depend on timing."""
        new = [guid for guid in guids if guid not in self.addresses]
        limit = min(_MAX_NUMBER, (1 << self._plan.node_bits) - 1)
        free = set(range(1, limit + 1)) - {address.number for address in self.addresses.values()}
        if len(new) > len(free):
            raise LimitReached(
                f"the fabric has had more than {limit} nodes, which is all that its addresses can "
                "number; raise node_bits in the EID plan, or start with an empty store"
            )
        for guid in sorted(new, key=lambda guid: (guid & _GUID_SERIAL not in free, guid)):
            number = guid & _GUID_SERIAL if guid & _GUID_SERIAL in free else min(free)
            free.remove(number)
            self.addresses[guid] = Address(number)
        self._put({f"node/{guid:x}": asdict(self.addresses[guid]) for guid in new})

    def attach(
        self,
        name: str | None,
        partition: str,
        node: int,
        entity: int,
        ip: Iterable[str] = (),
        npi: int = 0,
    ) -> Endpoint:
        """The name must not be attached, nor any of the prefixes in use."""
        changes: dict[str, Any] = {}
        if partition not in self.upis and len(self.upis) == UBFM_UPI - 1:
            raise LimitReached(f"open: the fabric has had {UBFM_UPI - 1:,} partitions; reuse one")
        endpoint = self.named(name) if name else None
        if endpoint is None:
            endpoint = Endpoint(self._new_eid(node, changes), name)
            self.endpoints[endpoint.eid] = endpoint
        if partition not in self.upis:
            changes[f"partition/{partition}"] = self.upis[partition] = len(self.upis) + 1
        endpoint.partition, endpoint.node, endpoint.entity = partition, node, entity
        endpoint.ip, endpoint.npi = list(ip), npi
        self._put(changes | {_key(endpoint): asdict(endpoint)})
        return endpoint

    def detach(self, endpoint: Endpoint) -> None:
        endpoint.node = endpoint.entity = endpoint.npi = 0
        endpoint.labels, endpoint.ip = {}, []
        if endpoint.name is None:
            del self.endpoints[endpoint.eid]
            self._put({_key(endpoint): None})
        else:
            endpoint.left = max(other.left for other in self.endpoints.values()) + 1
            self.save(endpoint)

    def save(self, endpoint: Endpoint) -> None:
        self._put({_key(endpoint): asdict(endpoint)})

    def allow(self, name: str, access: AccessList) -> None:
        if name not in self.allowed and len(self.allowed) == MAX_ENDPOINTS:
            raise LimitReached(
                f"allow: the fabric has access lists for {MAX_ENDPOINTS:,} names; reuse a name"
            )
        self.allowed[name] = access
        self._put({f"allow/{name}": asdict(access)})

    def _new_eid(self, node: int, changes: dict[str, Any]) -> int:
        """Serials rotate, so that peers seldom mistake a new endpoint for one that has left."""
        address = self.addresses[node]
        count = (1 << self._plan.entity_bits) - 1
        serials = ((address.serial + n) % count + 1 for n in range(count))
        serial = next((s for s in serials if self.eid(node, s) not in self.endpoints), None)
        if serial is None:
            ours = [self.endpoints[self.eid(node, s)] for s in range(1, count + 1)]
            problem = f"the EID plan has only {count} EIDs for a node; raise its entity_bits"
            serial = self._forget_one(ours, problem, changes) & count
        elif len(self.endpoints) >= MAX_ENDPOINTS:
            problem = f"the fabric has {MAX_ENDPOINTS:,} endpoints attached; close one"
            self._forget_one(self.endpoints.values(), problem, changes)
        address.serial = serial
        changes[f"node/{node:x}"] = asdict(address)
        return self.eid(node, serial)

    def _forget_one(self, among: Iterable[Endpoint], problem: str, changes: dict[str, Any]) -> int:
        """Take back the EID of the name that has been away the longest."""
        oldest = min((e for e in among if not e.node), key=lambda e: e.left, default=None)
        if oldest is None:
            raise LimitReached(f"open: {problem}")
        del self.endpoints[oldest.eid]
        changes[_key(oldest)] = None
        return oldest.eid

    def _put(self, changes: Mapping[str, Any]) -> None:
        if changes:
            self._store.put({k: v if v is None else json.dumps(v) for k, v in changes.items()})

    def _load(self, stored: Mapping[str, str]) -> int:
        """Return the last term."""
        try:
            header = json.loads(stored["ubfm"]) if "ubfm" in stored else None
            if header is not None and header["version"] != VERSION:
                raise Error(
                    f"the fabric's stored state has format version {header['version']}, and this "
                    f"softub reads version {VERSION}; upgrade softub, or start with an empty store"
                )
            for key, text in sorted(stored.items()):
                match key.partition("/"):
                    case "node", _, guid:
                        self.addresses[int(guid, 16)] = Address(**json.loads(text))
                    case "endpoint", _, eid:
                        self.endpoints[int(eid, 16)] = Endpoint(**json.loads(text))
                    case "partition", _, name:
                        self.upis[name] = int(text)
                    case "allow", _, name:
                        self.allowed[name] = AccessList(**json.loads(text))
            term, plan = (int(header["term"]), EidPlan(*header["plan"])) if header else (0, None)
        except (ValueError, TypeError, KeyError) as cause:
            raise Error(
                f"the fabric's stored state is damaged ({cause!r}); start with an empty store"
            ) from None
        if plan not in (None, self._plan):
            raise InvalidSetting(
                "the fabric's stored EIDs were made under another plan than the topology's [eids]; "
                "put that back, or start with an empty store"
            )
        return term


def _key(endpoint: Endpoint) -> str:
    return f"endpoint/{endpoint.eid:x}"
