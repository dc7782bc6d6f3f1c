"""Collective operations among processes."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

__all__ = ["Group", "Mismatch"]

if TYPE_CHECKING:
    from softub.collectives._calls import Mismatch
    from softub.collectives._group import Group
    from softub.collectives._offload import Pending
    from softub.collectives._pairs import Request
else:
    __getattr__, __dir__ = lazy_exports(__name__)
