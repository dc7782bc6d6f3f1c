"""Collective operations among processes."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from softub import _lazy

__all__ = ["Group", "Mismatch"]

# The simulator imports the schedules, and needs no device.
if _TYPE_CHECKING:
    from softub.collectives._calls import Mismatch
    from softub.collectives._group import Group
else:
    __getattr__, __dir__ = _lazy.exports(__name__, {"Group": "_group", "Mismatch": "_calls"})
