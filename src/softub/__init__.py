"""UnifiedBus in software: remote memory between processes and hosts."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from softub import _lazy
from softub._errors import (
    AccessDenied,
    Closed,
    Error,
    Flushed,
    InvalidScenario,
    InvalidSetting,
    InvalidTicket,
    InvalidTopology,
    KeyMismatch,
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
    "KeyMismatch",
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

# Tracebacks and pickles should name the public place, which will not move.
for _name in globals().keys() & __all__:
    globals()[_name].__module__ = __name__

# The rest loads on first use, since a short simulation would spend a tenth of its time on it.
if _TYPE_CHECKING:
    from softub import collectives as collectives
    from softub import fabric as fabric
    from softub import hostdev as hostdev
    from softub import kv as kv
    from softub import memory as memory
    from softub import nic as nic
    from softub import sim as sim
    from softub import transfer as transfer
    from softub._completion import Completion
    from softub._completion_queue import CompletionQueue
    from softub._device import Device, open
    from softub._events import Event
    from softub._group import JettyGroup
    from softub._jetty import Jetty
    from softub._receive_queue import ReceiveQueue
    from softub._remote import RemoteJetty, RemoteSegment
    from softub._segment import Segment
    from softub._ticket import Ticket
else:
    _find, __dir__ = _lazy.exports(
        __name__,
        {
            "Completion": "_completion",
            "CompletionQueue": "_completion_queue",
            "Device": "_device",
            "open": "_device",
            "Event": "_events",
            "JettyGroup": "_group",
            # These two are whole only once `_device` has given them their shortcuts.
            "Jetty": "_device",
            "RemoteSegment": "_device",
            "ReceiveQueue": "_receive_queue",
            "RemoteJetty": "_remote",
            "Segment": "_segment",
            "Ticket": "_ticket",
        },
    )

    def __getattr__(name: str) -> object:
        packages = "collectives", "fabric", "hostdev", "kv", "memory", "nic", "sim", "transfer"
        return _import_module(f"softub.{name}") if name in packages else _find(name)
