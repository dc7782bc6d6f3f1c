"""What engines say to each other over TCP: one request and its answer, on a new connection.

A request has addresses. The answer describes the engine, and has a record for each registration
that holds one of them.
"""

import functools
import socket
import struct
from collections.abc import Sequence

from softub._coord import Envelope, Location, Message, RangeServer, call_over_tcp
from softub._core import Trust

TRANSFER = Envelope(
    "transfer",
    version=2,
    max_request=1 << 20,
    max_answer=64 << 20,
    if_mismatched="both ends must use softub's engine, and the same softub",
    version_key="softub_transfer",
)
MAX_ADDRESSES = 32_768


def ask(location: Location, addresses: Sequence[int], deadline: float, trust: Trust) -> Message:
    return call_over_tcp(location, TRANSFER, trust, RangeServer.request(addresses), deadline)


def serve(listeners: Sequence[socket.socket], trust: Trust) -> RangeServer:
    return RangeServer(listeners, TRANSFER, trust, max_callers=64)


@functools.cache
def record_format(devices: int) -> struct.Struct:
    """A registration's, which travels in hexadecimal.

    Its start, its length, its `time.monotonic()`, whether it is writable and its UBA, and then for
    each device a TokenID and a TokenValue.
    """
    return struct.Struct(f">QQd?Q{2 * devices}I")
