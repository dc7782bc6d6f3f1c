"""Managed fabrics: software switches under a fabric manager."""

from softub.fabric._fabric import Fabric

__all__ = ["Fabric"]

Fabric.__module__ = __name__
