"""UnifiedBus in software: remote memory between processes and hosts."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from softub._base import (
    AcceleratorError,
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
    Unsupported,
)
from softub._base import lazy_exports as _lazy_exports

__version__ = "0.2.0.dev0"

__all__ = [
    "AcceleratorBuffer",
    "AcceleratorError",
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
    "Pointer",
    "ReceiveQueue",
    "ReceiverNotReady",
    "RemoteJetty",
    "RemoteSegment",
    "RequestFailed",
    "Segment",
    "SimulationStuck",
    "Ticket",
    "Timeout",
    "Unsupported",
    "open",
]

# The rest loads on first use, since a short simulation would spend a tenth of its time on it.
if _TYPE_CHECKING:
    from softub import collectives as collectives
    from softub import fabric as fabric
    from softub import hostdev as hostdev
    from softub import kv as kv
    from softub import memory as memory
    from softub import nic as nic
    from softub import sim as sim
    from softub import store as store
    from softub import transfer as transfer
    from softub._core import (
        AcceleratorBuffer,
        Completion,
        CompletionQueue,
        Device,
        Event,
        Jetty,
        JettyGroup,
        Pointer,
        ReceiveQueue,
        RemoteJetty,
        RemoteSegment,
        Segment,
        Ticket,
        open,
    )
else:
    __getattr__, __dir__ = _lazy_exports(__name__)
