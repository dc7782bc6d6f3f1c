"""UnifiedBus in software: remote memory between processes and hosts."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from softub._completion import Completion
from softub._completion_queue import CompletionQueue
from softub._device import Device, open
from softub._errors import (
    AccessDenied,
    Closed,
    Error,
    Flushed,
    InvalidScenario,
    InvalidSetting,
    InvalidTicket,
    InvalidTopology,
    LimitReached,
    LockLost,
    MemberLost,
    OutOfMemory,
    PathUnavailable,
    PeerLost,
    ReceiverNotReady,
    RequestFailed,
    SimulationStuck,
    Timeout,
)
from softub._events import Event
from softub._group import JettyGroup
from softub._jetty import Jetty
from softub._receive_queue import ReceiveQueue
from softub._remote import RemoteJetty, RemoteSegment
from softub._segment import Segment
from softub._shortcuts import install as _install_shortcuts
from softub._ticket import Ticket

__all__ = [
    "AccessDenied",
    "Closed",
    "Completion",
    "CompletionQueue",
    "Device",
    "Error",
    "Event",
    "Flushed",
    "InvalidScenario",
    "InvalidSetting",
    "InvalidTicket",
    "InvalidTopology",
    "Jetty",
    "JettyGroup",
    "LimitReached",
    "LockLost",
    "MemberLost",
    "OutOfMemory",
    "PathUnavailable",
    "PeerLost",
    "ReceiveQueue",
    "ReceiverNotReady",
    "RemoteJetty",
    "RemoteSegment",
    "RequestFailed",
    "Segment",
    "SimulationStuck",
    "Ticket",
    "Timeout",
    "open",
]

_install_shortcuts(RemoteSegment, Jetty)

# Tracebacks and pickles should name the public place, which will not move.
for _name in __all__:
    globals()[_name].__module__ = __name__

if _TYPE_CHECKING:
    from softub import fabric as fabric
    from softub import memory as memory
    from softub import sim as sim
else:

    def __getattr__(name: str) -> object:
        """Load these packages on first use, since they are slow to import."""
        if name not in ("fabric", "memory", "sim"):
            raise AttributeError(f"module 'softub' has no attribute {name!r}")
        return _import_module(f"softub.{name}")
