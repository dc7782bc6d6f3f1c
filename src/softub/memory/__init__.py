"""Load/store on remote memory, and pools of it."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

__all__ = [
    "Barrier",
    "Claim",
    "Counter",
    "LeaseExpired",
    "Lock",
    "NameConflict",
    "Ownership",
    "Pool",
    "PoolExhausted",
    "QuotaExceeded",
    "Region",
    "RegionExists",
    "RegionNotFound",
    "SharedWindow",
    "Uncached",
    "Window",
]

if TYPE_CHECKING:
    from softub._core import Claim, Ownership, SharedWindow, Uncached, Window
    from softub.memory._barrier import Barrier
    from softub.memory._counter import Counter
    from softub.memory._lock import Lock
    from softub.memory._pool._borrower._placed import Listed, Listing, Place, PlacedRegion
    from softub.memory._pool._borrower._region import Region
    from softub.memory._pool._borrower._survey import Condition, family_note_of, footprint, note_of
    from softub.memory._pool._foreground import ForegroundLender
    from softub.memory._pool._peers._site import Site
    from softub.memory._pool._pool import Pool
    from softub.memory._pool._records._errors import (
        LeaseExpired,
        NameConflict,
        PoolExhausted,
        QuotaExceeded,
        RegionExists,
        RegionNotFound,
        Silent,
    )
    from softub.memory._pool._records._state import SHARD_PREFIX, State
else:
    __getattr__, __dir__ = lazy_exports(__name__)
