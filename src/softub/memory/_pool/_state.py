"""What the directory holds. It has no secret: tickets go from lender to borrower in-band."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

# The unit of placement, accounting and access counts: the decoder's granule.
PAGE = 1 << 20
MAX_LENDERS = 1024
MAX_REGIONS = 4096
MAX_QUOTAS = 4096


def new_id() -> str:
    return secrets.token_hex(8)


def pages(nbytes: int) -> int:
    return -(-nbytes // PAGE)


class Peer(NamedTuple):
    """A lender or a borrower. Its id is never used again."""

    id: str
    eid: str
    # The same for processes that share a kernel, a loopback and their pids.
    host: str
    hostname: str
    pid: int
    # On a managed fabric.
    node: str


class Piece(NamedTuple):
    """One copy of a stripe, which is one segment. Its id is never used again."""

    id: str
    lender: str


class Move(NamedTuple):
    """A new copy in the making. Whoever removes this from its stripe calls it off."""

    source: Piece
    target: Piece


@dataclass(frozen=True)
class Stripe:
    offset: int
    nbytes: int
    # Reads and atomics go to the first.
    copies: tuple[Piece, ...]
    move: Move | None = None

    @property
    def pages(self) -> range:
        return range(self.offset // PAGE, pages(self.offset + self.nbytes))

    @property
    def pieces(self) -> tuple[Piece, ...]:
        """All that have room set aside."""
        return (*self.copies, self.move.target) if self.move else self.copies

    def without(self, unwanted: Callable[[Piece], bool]) -> Self:
        move = None if self.move is None or any(map(unwanted, self.move)) else self.move
        return replace(self, copies=tuple(p for p in self.copies if not unwanted(p)), move=move)


@dataclass(frozen=True)
class LenderRecord:
    name: str
    peer: Peer
    pages: int
    draining: bool = False
    # Somebody got no answer from it. That destroys nothing, and it clears this if it is alive.
    lost: bool = False
    # Why its last move failed, until none does.
    problem: str = ""

    @classmethod
    def read(cls, written: dict[str, Any]) -> Self:
        fields: dict[str, Any] = written | {"peer": Peer(*written["peer"])}
        return cls(**fields)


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
    def owner(self) -> Peer | None:
        """Whose lease it ends with. A named region has none once it is made."""
        return None if self.name and self.ready else self.creator

    @classmethod
    def read(cls, written: dict[str, Any]) -> Self:
        stripes = tuple(
            Stripe(
                each["offset"],
                each["nbytes"],
                tuple(Piece(*piece) for piece in each["copies"]),
                each["move"] and Move(*(Piece(*piece) for piece in each["move"])),
            )
            for each in written["stripes"]
        )
        parsed: dict[str, Any] = {"creator": Peer(*written["creator"]), "stripes": stripes}
        return cls(**written | parsed)


@dataclass
class State:
    """Lenders and regions by id, and quotas in bytes by tenant."""

    lenders: dict[str, LenderRecord] = field(default_factory=dict)
    regions: dict[str, RegionRecord] = field(default_factory=dict)
    quotas: dict[str, int] = field(default_factory=dict)

    def copy(self) -> "State":
        return State(dict(self.lenders), dict(self.regions), dict(self.quotas))

    def stripes(self) -> Iterator[tuple[RegionRecord, int, Stripe]]:
        for region in self.regions.values():
            for index, stripe in enumerate(region.stripes):
                yield region, index, stripe

    def stripe(self, region: str, index: int) -> Stripe | None:
        return self.regions[region].stripes[index] if region in self.regions else None

    def named(self, name: str) -> RegionRecord | None:
        return next((each for each in self.regions.values() if each.name == name), None)

    def used(self) -> Counter[str]:
        """The pages of each lender."""
        used: Counter[str] = Counter()
        for _, _, stripe in self.stripes():
            for piece in stripe.pieces:
                used[piece.lender] += pages(stripe.nbytes)
        return used

    def charged(self) -> Counter[str]:
        """The bytes of each tenant. A copy that is missing counts, since it will be made again."""
        charged: Counter[str] = Counter()
        for region in self.regions.values():
            charged[region.tenant] += pages(region.size) * PAGE * region.copies
        return charged

    def is_lost(self, lender: str) -> bool:
        return lender not in self.lenders or self.lenders[lender].lost

    def sound(self, stripe: Stripe) -> list[Piece]:
        return [piece for piece in stripe.copies if not self.is_lost(piece.lender)]

    def set_stripe(self, region: str, index: int, stripe: Stripe) -> None:
        old = self.regions[region].stripes
        stripes = (*old[:index], stripe, *old[index + 1 :])
        self.regions[region] = replace(self.regions[region], stripes=stripes)

    def call_off(self, move: Move) -> None:
        for region, index, stripe in list(self.stripes()):
            if stripe.move == move:
                self.set_stripe(region.id, index, replace(stripe, move=None))

    def mark_lost(self, lender: str) -> None:
        if lender not in self.lenders:
            return
        self.lenders[lender] = replace(self.lenders[lender], lost=True)
        for region, index, stripe in list(self.stripes()):
            if stripe.move and any(piece.lender == lender for piece in stripe.move):
                self.set_stripe(region.id, index, replace(stripe, move=None))

    def strike(self, region: str, piece: Piece) -> None:
        """Give up a copy that has missed a write, unless it is the last."""
        for index, stripe in enumerate(self.regions[region].stripes):
            if piece in stripe.copies and len(stripe.copies) > 1:
                self.set_stripe(region, index, stripe.without(lambda each: each == piece))

    def withdraw(self, lender: str, region: str) -> None:
        """Take a lender's pieces out of a region, which ends if that leaves a hole in it."""
        old = self.regions[region]
        stripes = tuple(s.without(lambda piece: piece.lender == lender) for s in old.stripes)
        if all(stripe.copies for stripe in stripes):
            self.regions[region] = replace(old, stripes=stripes)
        else:
            del self.regions[region]

    def remove_lender(self, lender: str) -> None:
        for region in list(self.regions):
            self.withdraw(lender, region)
        self.lenders.pop(lender, None)

    def depends_on(self, lender: str) -> list[RegionRecord]:
        """The regions that have bytes on it, and on no other lender that answers."""
        return [
            region
            for region in self.regions.values()
            if any(
                any(piece.lender == lender for piece in stripe.copies)
                and all(piece.lender == lender for piece in self.sound(stripe))
                for stripe in region.stripes
            )
        ]
