"""What packets and credit take on a link, in bytes."""

import math

from softub._base import headers

CELL = headers.CELL_SIZE
MAX_CREDIT = 4095 * CELL
FLIT, BLOCK, BLOCK_HEADER = headers.FLIT_SIZE, headers.BLOCK_FLITS * headers.FLIT_SIZE, 6
# The headers of a write's packet, and its answer.
DATA_HEADERS, ANSWER = 98, 90
# The most payload in a management packet.
MANAGEMENT = headers.MAX_MANAGEMENT_SIZE
# More than the headers, CRCs and padding that any packet has.
_OVERHEAD = 256


def on_link(size: int) -> int:
    """A packet of `size` bytes, in whole flits."""
    blocks = -(-size // (BLOCK - BLOCK_HEADER))
    return -(-(size + blocks * BLOCK_HEADER) // FLIT) * FLIT


def in_cells(size: float) -> int:
    return math.ceil(size / CELL) * CELL


def packet_credit(mtu: int) -> int:
    """What a lane must hold before it may send."""
    return in_cells(mtu + _OVERHEAD)
