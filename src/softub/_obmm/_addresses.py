"""The addresses of exports, and how an importer finds the Home of one.

Bits 62 to 44 of an address are its host's tag, which no other host on the machine has. An export
is aligned to its size rounded up to a power of two, so any address inside it leads to its start by
clearing low bits. Its tickets are published under that start.
"""

import errno
import os
import secrets
import socket
from pathlib import Path

from softub._base import AccessDenied
from softub._coord import keepers
from softub._core import Device, OtherUser, Ticket
from softub._obmm._types import UNIT, Refusal

_SPAN_BITS = 44
_SPAN = 1 << _SPAN_BITS
_TAGS = 1 << 19


def keeper_name(host: str) -> str:
    return f"obmm-{host}"


def memory_label(address: int) -> str:
    return f"obmm-1/{address:x}"


def rights_label(address: int) -> str:
    return f"obmm-1/{address:x}/rights"


class Addresses:
    """Gives no address twice, so that an old descriptor never leads to a newer export."""

    def __init__(self, host: str) -> None:
        while True:
            tag = 1 + secrets.randbelow(_TAGS - 1)
            if host_of(tag << _SPAN_BITS) is None:
                break
        # Nobody connects to this: its name is how the machine's other hosts look the tag up.
        self._marker = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._marker.bind(f"\0{_marker_prefix(tag)}{host}")
        self._end = (tag + 1) << _SPAN_BITS
        # A later host may draw the same tag.
        self._next = self._end - _SPAN + secrets.randbelow(_SPAN // 2 // UNIT) * UNIT

    def take(self, size: int) -> int:
        alignment = 1 << (size - 1).bit_length()
        address = -(-self._next // alignment) * alignment
        if address + size > self._end:
            raise Refusal(
                errno.ENOSPC,
                "this host has used up its addresses; remove its regions, so that it starts anew",
                loud=True,
            )
        self._next = address + size
        return address


def host_of(address: int) -> str | None:
    """The host on this machine that gives out such addresses."""
    marker = f" @{_marker_prefix(address >> _SPAN_BITS)}".encode()
    _, found, rest = Path("/proc/net/unix").read_bytes().partition(marker)
    return rest.partition(b"\n")[0].decode() if found else None


def find_export(device: Device, eid: str, address: int) -> tuple[int, Ticket] | None:
    """The start of the export on `eid` that holds `address`, and the ticket to its memory."""
    starts = {address >> bits << bits for bits in range(UNIT.bit_length() - 1, _SPAN_BITS + 1)}
    for start in sorted(starts, reverse=True):
        try:
            ticket = device.fetch(eid, memory_label(start))
        except OtherUser:
            raise
        except AccessDenied:
            continue
        return (start, ticket) if address < start + ticket.size else None
    return None


def _marker_prefix(tag: int) -> str:
    return f"softub-obmm-{os.geteuid()}-{keepers.namespace()}/{tag:x}/"
