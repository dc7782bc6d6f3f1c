"""What every part uses: errors, EIDs, addresses, names, units and the C++ headers' numbers."""

from typing import TYPE_CHECKING

from softub._base._errors import *  # noqa: F403
from softub._base._lazy import lazy_exports, public

if TYPE_CHECKING:
    from softub._base import _headers as headers
    from softub._base import _phrases as phrases
    from softub._base._address import is_loopback, join_address, split_address, without_port
    from softub._base._credentials import peer_of
    from softub._base._eid import eid_text, is_flat
    from softub._base._headers import MAX_DEPTH, Loss, Opcode
    from softub._base._host_memory import available_memory
    from softub._base._names import (
        DEFAULT_FABRIC,
        NAME,
        checked_name,
        checked_patterns,
        fabric_name,
        listed,
        matches,
    )
    from softub._base._phrases import count, duration, percent, rate, size
    from softub._base._resource import Resource, close_all
    from softub._base._stopwatch import TICK, Stopwatch
    from softub._base._text import read_text
    from softub._base._units import RATE, SECOND, SIZE, TIME, Quantity, checked_size
else:
    __getattr__, __dir__ = lazy_exports(__name__)
