"""Managed fabrics: software switches under a fabric manager."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

__all__ = ["Capture", "Fabric", "connect", "start"]

if TYPE_CHECKING:
    from softub.fabric import _requests as requests
    from softub.fabric._capture import Capture
    from softub.fabric._fabric import DEFAULT_WAIT, Fabric
    from softub.fabric._live._backend import LiveBackend
    from softub.fabric._live._plan import Plan
    from softub.fabric._live._protocol import address_of
    from softub.fabric._live._start import bring_down, connect, launch, start
    from softub.fabric._node._hardware import build, open_virtual
    from softub.fabric._node._part import Part
    from softub.fabric._requests import Reply, Request
    from softub.fabric._ubfm._discovery import MAX_NODES, too_many_nodes
    from softub.fabric._ubfm._exchange import round_trip_bound
    from softub.fabric._ubfm._manager import Manager
    from softub.fabric._ubfm._policy import Policy
    from softub.fabric._ubfm._store import Store
else:
    __getattr__, __dir__ = lazy_exports(__name__)
