"""Managed fabrics: software switches under a fabric manager."""

from softub.fabric._fabric import Fabric
from softub.fabric._live._start import connect, start

__all__ = ["Fabric", "connect", "start"]

for _name in __all__:
    globals()[_name].__module__ = __name__
