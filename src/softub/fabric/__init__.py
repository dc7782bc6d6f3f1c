"""Managed fabrics: software switches under a fabric manager."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from softub._lazy import exports as _exports

__all__ = ["Capture", "Fabric", "connect", "start"]

if _TYPE_CHECKING:
    from softub.fabric._capture import Capture
    from softub.fabric._fabric import Fabric
    from softub.fabric._live._start import connect, start
else:
    __getattr__, __dir__ = _exports(
        __name__,
        {
            "Capture": "_capture",
            "Fabric": "_fabric",
            "connect": "_live._start",
            "start": "_live._start",
        },
    )
