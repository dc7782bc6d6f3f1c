"""The algorithms of collectives, for live groups and the simulator alike."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

if TYPE_CHECKING:
    from softub._schedules._algorithms import (
        Algorithm,
        Collective,
        Step,
        Transfer,
        extent,
        max_transfers,
        schedule,
    )
    from softub._schedules._choice import Network, choose_algorithm
else:
    __getattr__, __dir__ = lazy_exports(__name__)
