"""The directory's records. They have no secret: tickets go from lender to borrower in-band.

softub 0.1 rewrites these records, and refuses a field that it does not know. So a GPU's lender has
its device in its id, and its size is written as a negative number, which to softub 0.1 is no room.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from softub._core import HOST
from softub.memory._pool._records._devices import kind_of

# The unit of placement, accounting and access counts: the decoder's granule.
PAGE = 1 << 20
MAX_LENDERS = 1024
MAX_REGIONS = 131_072
MAX_QUOTAS = 4096
# What the names of a store's regions start with.
SHARD_PREFIX = "st."

# A lender's pages, the regions that start on it, and a tenant's bytes.
Measure: TypeAlias = Literal["used", "count", "charged"]
Totals: TypeAlias = Counter[tuple[Measure, str]]


def new_id() -> str:
    return secrets.token_hex(8)


def new_lender_id(device: str, transient: bool = False) -> str:
    own = f"{new_id()}{'t' if transient else ''}r"
    return own if device == HOST else f"{device}-{own}"


def is_transient(lender: str) -> bool:
    """Whether the lender with this id ends with its starter, so that nobody awaits it."""
    return lender.endswith("tr")


def remembers(lender: str) -> bool:
    """Whether the lender with this id rebuilds a directory, unlike one of softub 0.1."""
    return lender.endswith("r")


def device_of(lender: str) -> str:
    """What the lender with this id lends, as in "cpu" or "cuda:0"."""
    return lender.rpartition("-")[0] or HOST


def granule(kind: str) -> int:
    """The pages of the smallest allocation."""
    return 1 if kind == HOST else 2


def pages(nbytes: int, kind: str = HOST) -> int:
    """How many pages an allocation of `nbytes` takes."""
    unit = granule(kind)
    return -(-nbytes // (unit * PAGE)) * unit


class Peer(NamedTuple):
    """A lender or a borrower. Its id is never used again."""

    id: str
    # As `locator_of` gives it.
    eid: str
    # The same for processes that share a kernel, a loopback and their pids.
    host: str
    hostname: str
    pid: int
    # On a managed fabric.
    node: str

    @property
    def label(self) -> str:
        return f"process {self.pid} on {self.node or self.hostname}"


class Replica(NamedTuple):
    """One copy of a stripe, which is one segment. Its id is never used again."""

    id: str
    lender: str


class Move(NamedTuple):
    """A new copy that is being made. Removing this from its stripe cancels it."""

    source: Replica
    target: Replica


@dataclass(frozen=True)
class Stripe:
    offset: int
    nbytes: int
    # Reads and atomics go to the first.
    copies: tuple[Replica, ...]
    move: Move | None = None

    @property
    def kind(self) -> str:
        return kind_of(device_of(self.copies[0].lender))

    @property
    def footprint(self) -> int:
        """The pages that each copy takes."""
        return pages(self.nbytes, self.kind)

    @property
    def pages(self) -> range:
        return range(self.offset // PAGE, pages(self.offset + self.nbytes))

    @property
    def reserved(self) -> tuple[Replica, ...]:
        """The copies, and the target of a move."""
        return (*self.copies, self.move.target) if self.move else self.copies

    def without(self, unwanted: Callable[[Replica], bool]) -> Self:
        move = None if self.move is None or any(map(unwanted, self.move)) else self.move
        return replace(self, copies=tuple(p for p in self.copies if not unwanted(p)), move=move)


@dataclass(frozen=True)
class LenderRecord:
    name: str
    peer: Peer
    pages: int
    draining: bool = False
    # A peer got no answer from it. Its data stays listed, and it clears this if it is alive.
    lost: bool = False
    # Why its last move failed, until a round of moves succeeds.
    problem: str = ""

    @property
    def device(self) -> str:
        return device_of(self.peer.id)

    @property
    def kind(self) -> str:
        return kind_of(self.device)

    @classmethod
    def read(cls, written: dict[str, Any]) -> Self:
        parsed: dict[str, Any] = {"peer": Peer(*written["peer"]), "pages": abs(written["pages"])}
        return cls(**written | parsed)


@dataclass(frozen=True)
class RegionRecord:
    id: str
    name: str | None
    tenant: str
    size: int
    copies: int
    creator: Peer
    lease: float
    stripes: tuple[Stripe, ...]
    ready: bool = False

    @property
    def label(self) -> str:
        return self.name or self.id

    @property
    def kind(self) -> str:
        return self.stripes[0].kind

    @property
    def lenders(self) -> set[str]:
        """Those that have a copy, or are the target of a move."""
        return {replica.lender for stripe in self.stripes for replica in stripe.reserved}

    @property
    def is_moving(self) -> bool:
        return any(stripe.move for stripe in self.stripes)

    @property
    def owner(self) -> Peer | None:
        """Whose lease it ends with. A named region has none once it is made."""
        return None if self.name and self.ready else self.creator

    @classmethod
    def read(cls, written: dict[str, Any]) -> Self:
        stripes = tuple(
            Stripe(
                each["offset"],
                each["nbytes"],
                tuple(Replica(*replica) for replica in each["copies"]),
                each["move"] and Move(*(Replica(*replica) for replica in each["move"])),
            )
            for each in written["stripes"]
        )
        parsed: dict[str, Any] = {"creator": Peer(*written["creator"]), "stripes": stripes}
        return cls(**written | parsed)


class Identity(NamedTuple):
    """A directory's. It is new with every rebuild."""

    id: str = ""
    # How many rebuilds there have been.
    generation: int = 0
    # It was rebuilt by a lender that had followed it until the loss, so it lacks a second at most.
    is_recent: bool = True
    # The lenders that have yet to report since.
    awaited: frozenset[str] = frozenset()
    # Pairs of lenders. Only the second knows whether the first's copies have missed writes.
    doubts: frozenset[tuple[str, str]] = frozenset()

    @classmethod
    def read(cls, note: list[Any] | None) -> Self:
        if note is None:
            return cls()
        key, generation, is_recent, awaited, doubts = note
        return cls(key, generation, is_recent, frozenset(awaited), frozenset(map(tuple, doubts)))

    def as_note(self) -> list[Any]:
        return [*self[:3], sorted(self.awaited), sorted(map(list, self.doubts))]

    def precedes(self, seen: "Identity") -> bool:
        """Whether a directory that has this cannot have followed from one that had `seen`."""
        return bool(seen.id) and self.id != seen.id and self.generation <= seen.generation


def as_written(record: object) -> dict[str, Any]:
    """The fields of a record, for `json.dumps`."""
    if isinstance(record, LenderRecord) and record.kind != HOST:
        return vars(record) | {"pages": -record.pages}
    return vars(record)


def tally(regions: Iterable[RegionRecord], less: Iterable[RegionRecord] = ()) -> Totals:
    totals: Totals = Counter()
    for sign, some in (1, regions), (-1, less):
        for region in some:
            kind = region.kind
            # A copy that is missing is charged, since it will be made again.
            totals["charged", region.tenant] += (
                sign * pages(region.size, kind) * PAGE * region.copies
            )
            totals["count", region.stripes[0].copies[0].lender] += sign
            for stripe in region.stripes:
                for replica in stripe.reserved:
                    totals["used", replica.lender] += sign * pages(stripe.nbytes, kind)
    return totals


class State:
    """Lenders and regions by id, and quotas in bytes by tenant.

    Notes are JSON values other than null, which softub 0.1 neither sees nor changes. Replace one
    to change it. Look regions and notes up by key: only that costs the same in any pool. The
    directory's own states have indexes for `named`, `moving` and `total`.
    """

    lenders: MutableMapping[str, LenderRecord]
    regions: MutableMapping[str, RegionRecord]
    quotas: MutableMapping[str, int]
    notes: MutableMapping[str, Any]
    identity = Identity()
    # That of the store, if it was read from one.
    revision: str | None = None

    def __init__(self) -> None:
        self._set_tables({}, {}, {}, {})

    def _set_tables(self, lenders: Any, quotas: Any, regions: Any, notes: Any) -> None:
        """Those of a state that is only for reading need not be mutable."""
        self.lenders, self.quotas, self.regions, self.notes = lenders, quotas, regions, notes

    def put_note(self, key: str, value: object) -> None:
        """Set one, or remove it with None. In an edit this reads nothing, and is not seen."""
        self.notes.pop(key, None)
        if value is not None:
            self.notes[key] = value

    def stripes(
        self, regions: Iterable[str] | None = None
    ) -> Iterator[tuple[RegionRecord, int, Stripe]]:
        """Those of the regions with these ids that there are, or of all."""
        for key in self.regions if regions is None else regions:
            if region := self.regions.get(key):
                for index, stripe in enumerate(region.stripes):
                    yield region, index, stripe

    def stripe(self, region: str, index: int) -> Stripe | None:
        return self.regions[region].stripes[index] if region in self.regions else None

    def named(self, name: str) -> RegionRecord | None:
        return next((each for each in self.regions.values() if each.name == name), None)

    def moving(self) -> Iterable[str]:
        """Ids, among which are those of all the regions that have a move."""
        return list(self.regions)

    def total(self, measure: Measure, name: str | None = None) -> Counter[str]:
        """By lender or tenant. With `name`, the others may be missing."""
        totals = tally(self.regions.values())
        return Counter({key: n for (of, key), n in totals.items() if of == measure})

    def used(self) -> Counter[str]:
        """The pages of each lender."""
        return self.total("used")

    def charged(self, tenant: str | None = None) -> Counter[str]:
        """The bytes of each tenant. Those of one that has a quota are known at little cost."""
        return self.total("charged", tenant)

    def is_lost(self, lender: str) -> bool:
        return lender not in self.lenders or self.lenders[lender].lost

    def live_copies(self, stripe: Stripe) -> list[Replica]:
        live = (replica for replica in stripe.copies if not self.is_lost(replica.lender))
        return [replica for replica in live if not self.is_in_doubt(stripe, replica)]

    def is_in_doubt(self, stripe: Stripe, replica: Replica) -> bool:
        """It may have missed writes, and the other copy's lender has yet to say."""
        doubts = self.identity.doubts
        return bool(doubts) and any((replica.lender, p.lender) in doubts for p in stripe.copies)

    def live_lenders(self, region: RegionRecord) -> set[str]:
        return {each.lender for stripe in region.stripes for each in self.live_copies(stripe)}

    def set_stripe(self, region: str, index: int, stripe: Stripe) -> None:
        old = self.regions[region].stripes
        stripes = (*old[:index], stripe, *old[index + 1 :])
        self.regions[region] = replace(self.regions[region], stripes=stripes)

    def cancel_move(self, move: Move) -> None:
        for region, index, stripe in list(self.stripes(self.moving())):
            if stripe.move == move:
                self.set_stripe(region.id, index, replace(stripe, move=None))

    def mark_lost(self, lender: str) -> None:
        if lender not in self.lenders:
            return
        self.lenders[lender] = replace(self.lenders[lender], lost=True)
        for region, index, stripe in list(self.stripes(self.moving())):
            if stripe.move and any(replica.lender == lender for replica in stripe.move):
                self.set_stripe(region.id, index, replace(stripe, move=None))

    def drop_replica(self, region: str, replica: Replica) -> None:
        """Drop a copy that has missed a write, unless it is the last."""
        for index, stripe in enumerate(self.regions[region].stripes):
            if replica in stripe.copies and len(stripe.copies) > 1:
                self.set_stripe(region, index, stripe.without(lambda each: each == replica))

    def withdraw(self, lender: str, region: str) -> None:
        """Take a lender's replicas out of a region, which ends if that leaves a hole in it."""
        old = self.regions[region]
        stripes = tuple(s.without(lambda replica: replica.lender == lender) for s in old.stripes)
        changed = ((was, now) for was, now in zip(old.stripes, stripes, strict=True) if was != now)
        if all(any(not self.is_in_doubt(was, p) for p in now.copies) for was, now in changed):
            self.regions[region] = replace(old, stripes=stripes)
        else:
            del self.regions[region]

    def remove_lender(self, lender: str) -> None:
        for region in [each for each in self.regions.values() if lender in each.lenders]:
            self.withdraw(lender, region.id)
        self.lenders.pop(lender, None)

    def depends_on(self, lender: str) -> list[RegionRecord]:
        """The regions that have bytes on it, and on no other lender that answers."""
        return [
            region
            for region in self.regions.values()
            if any(
                any(replica.lender == lender for replica in stripe.copies)
                and all(replica.lender == lender for replica in self.live_copies(stripe))
                for stripe in region.stripes
            )
        ]
