"""How a store's size is divided among lenders. Nothing here does I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from softub._base import checked_size
from softub._core import StoreShard
from softub.memory import Listed, Place

_MIB = 1 << 20
_MIN_SHARD, _MAX_SHARD = 4 * _MIB, 64 << 30
MAX_SHARDS = 256
# Every call asks every shard, so a store takes one more lender than these only for each GiB.
_FEW_LENDERS, _BYTES_PER_LENDER = 4, 1 << 30
# The size of a store that takes all the room that there is.
_ALL = 1 << 62


@dataclass(frozen=True)
class Sizing:
    """With `block_bytes`, `size` counts only the bytes of blocks, and their index comes on top."""

    size: int
    block_bytes: int = 0
    # With 2, no lender takes more than half, so that the rest is left for a second one.
    copies: int = field(default=1, compare=False)

    @classmethod
    def of(cls, size: int | str, copies: int) -> Self:
        return cls(_ALL if size == "all" else checked_size("size", size), copies=copies)

    @property
    def takes_all(self) -> bool:
        return self.size == _ALL

    def __str__(self) -> str:
        size = "size='all'" if self.takes_all else f"size={self.size}"
        return f"block_bytes={self.block_bytes} and {size}" if self.block_bytes else size

    def missing(self, regions: Sequence[Listed]) -> int:
        """The bytes of the one region that would complete these."""
        if not self.block_bytes:
            return _whole_mib(max(0, self.size - sum(each.size for each in regions)))
        blocks = self._blocks_missing(regions)
        return self._region_for(blocks) if blocks else 0

    def capacity(self, region: Listed, earlier: Sequence[Listed]) -> int:
        """The most that objects may take of a shard."""
        if not self.block_bytes:
            return StoreShard.room_in(region.size)
        return max(1, min(self._blocks_in(region.size), self._blocks_missing(earlier))) * self._cost

    def next_shard(
        self, regions: Sequence[Listed], offers: Mapping[Place, int]
    ) -> tuple[Place, int] | None:
        """Where to make one more, and its size. All in turn give each lender an even share."""
        if not (missing := self.missing(regions)) or len(regions) >= MAX_SHARDS:
            return None
        smallest = self._region_for(1) if self.block_bytes else _MIB
        least = min(missing, smallest if self.takes_all else max(smallest, _MIN_SHARD))
        taken: Counter[str] = Counter()
        for each in regions:
            taken[each.place.id] += each.size
        if self.copies == 2:
            half = _whole_mib(-(-self.size // 2))
            least = min(least, half)
            offers = {place: min(free, half - taken[place.id]) for place, free in offers.items()}
        places = [
            place for place, free in offers.items() if place.id not in taken and free >= least
        ]
        if not places:
            # Scraps that other regions leave are not worth a shard each.
            total = sum(each.size for each in regions)
            least = min(missing, max(least, total // 16))
            places = [place for place, free in offers.items() if free >= least]
        if not places:
            return None
        wanted = max(_FEW_LENDERS, self.size // _BYTES_PER_LENDER) - len(taken)
        chosen = _far_apart(places, regions, offers)[: max(1, min(wanted, missing // least))]
        # The one with the least room first, so that the others make up for it.
        place = min(chosen, key=offers.__getitem__)
        return place, min(offers[place], _whole_mib(-(-missing // len(chosen))), _MAX_SHARD)

    @property
    def _cost(self) -> int:
        return StoreShard.cost_of(0, self.block_bytes)

    def _blocks_in(self, region_size: int) -> int:
        return StoreShard.room_in(region_size) // self._cost

    def _blocks_missing(self, regions: Sequence[Listed]) -> int:
        held = sum(self._blocks_in(each.size) for each in regions)
        return max(0, self.size // self.block_bytes - held)

    def _region_for(self, blocks: int) -> int:
        size = _whole_mib(blocks * self._cost)
        while (short := blocks * self._cost - StoreShard.room_in(size)) > 0:
            size += _whole_mib(short)
        return size


def _whole_mib(nbytes: int) -> int:
    return -(-nbytes // _MIB) * _MIB


def _far_apart(
    places: list[Place], regions: Sequence[Listed], offers: Mapping[Place, int]
) -> list[Place]:
    """A lender of each host in turn, the nearest and emptiest first."""
    per_host = Counter(each.place.domains[:-1] for each in regions)
    turns = {}
    for place in sorted(places, key=lambda each: (each.distance, -offers[each], each.name)):
        turns[place] = per_host[place.domains[:-1]]
        per_host[place.domains[:-1]] += 1
    return sorted(turns, key=turns.__getitem__)
