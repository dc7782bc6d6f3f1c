"""Managed fabrics in virtual time."""

from softub.sim._start import start

__all__ = ["start"]

start.__module__ = __name__
