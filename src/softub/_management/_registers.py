"""Word addresses in configuration space."""

from collections.abc import Iterator

# CFG0. A GUID or an EID takes four words.
VERSION = 0x00
COUNTS = 0x01
FEATURES = 0x0A
GUID = 0x0E
EID = 0x12
UBFM_EID = 0x16
CNA = 0x1A
UPI = 0x1F
MTU = 0x23
UBFM_CNA = 0x26

# Each port's slice begins at PORTS + port * PORT_STRIDE.
PORTS = 0x2_0000
PORT_STRIDE = 0x1_0000
PORT_INDEX = 0x09
NEIGHBOUR_PORT = 0x0A
NEIGHBOUR_GUID = 0x0B

ROUTES = 0xF000_0000
ROUTE_CAPACITY = ROUTES + 0x1
EXACT_ROUTES_ON = ROUTES + 0x2
# The default entry, and after it one for each 16-bit DCNA.
ROUTE_ENTRIES = ROUTES + 0x10

# A vendor extension: two words, in which bit n says that Entity n is registered. The registers of
# whole tables are in _images.Block.
ENTITIES = 0xF700_0000


def words(address: int, value: int, count: int = 4) -> Iterator[tuple[int, int]]:
    return ((address + n, value >> 32 * (count - 1 - n) & 0xFFFF_FFFF) for n in range(count))
