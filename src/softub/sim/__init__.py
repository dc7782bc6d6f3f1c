"""Simulations, and managed fabrics in virtual time."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from softub._lazy import exports as _exports

__all__ = ["start"]

if _TYPE_CHECKING:
    from softub.sim._start import start
else:
    __getattr__, __dir__ = _exports(__name__, {"start": "_start"})
