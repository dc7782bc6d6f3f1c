"""Load/store on remote memory, and pools of it."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from softub._lazy import exports as _exports

__all__ = [
    "Barrier",
    "Claim",
    "Counter",
    "LeaseExpired",
    "Lock",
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

if _TYPE_CHECKING:
    from softub.memory._barrier import Barrier
    from softub.memory._claim import Claim
    from softub.memory._counter import Counter
    from softub.memory._lines import Uncached
    from softub.memory._lock import Lock
    from softub.memory._ownership import Ownership, SharedWindow
    from softub.memory._pool._errors import (
        LeaseExpired,
        PoolExhausted,
        QuotaExceeded,
        RegionExists,
        RegionNotFound,
    )
    from softub.memory._pool._pool import Pool
    from softub.memory._pool._region import Region
    from softub.memory._window import Window
else:
    __getattr__, __dir__ = _exports(
        __name__,
        {
            "Barrier": "_barrier",
            "Claim": "_claim",
            "Counter": "_counter",
            "LeaseExpired": "_pool._errors",
            "Lock": "_lock",
            "Ownership": "_ownership",
            "Pool": "_pool._pool",
            "PoolExhausted": "_pool._errors",
            "QuotaExceeded": "_pool._errors",
            "Region": "_pool._region",
            "RegionExists": "_pool._errors",
            "RegionNotFound": "_pool._errors",
            "SharedWindow": "_ownership",
            "Uncached": "_lines",
            "Window": "_window",
        },
    )
