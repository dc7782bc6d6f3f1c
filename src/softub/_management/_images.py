"""Tables as they are written to configuration space: whole, and then committed by checksum.

An image is a word that holds its length in bytes, then its content, padded to a word.
"""

import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import islice

from softub._management._ip import IpRoute
from softub._management._packets import UBFM_UPI, Malformed
from softub._topology import Table, Ways

MAX_IMAGE = 4 << 20
_DIRECTORY_ENTRY = struct.Struct(">16sII")
_LIST_HEADER = struct.Struct(">HH")
# In place of a prefix length.
_EXACT, _DEFAULT = 0xFE, 0xFF
checksum = zlib.crc32


class Block(IntEnum):
    ROUTES = 0
    ACCESS = 1
    DIRECTORY = 2

    @property
    def commit(self) -> int:
        """The register that takes the checksum of the image, and reads as the one in force."""
        return 0xF800_0000 + (self << 24)

    @property
    def image(self) -> int:
        return self.commit + 0x10


def image_of(content: bytes) -> bytes:
    return len(content).to_bytes(4) + content + bytes(-len(content) % 4)


def content_of(image: bytes) -> bytes:
    return image[4 : 4 + int.from_bytes(image[:4])]


def encode_routes(table: Table) -> bytes:
    """16-bit numbers: port lists, routes and VL steps, each led by their count.

    A list is its length and its ports. A route is its prefix length in 8 bits and its CNA in 24,
    then the indexes of its shortest, other and backup lists. A step is a port and a list's index.
    """
    routes = [(length, cna, ways) for (cna, length), ways in sorted(table.prefixes.items())]
    routes += [(_EXACT, cna, ways) for cna, ways in sorted(table.exact.items())]
    if table.default is not None:
        routes.append((_DEFAULT, 0, table.default))
    lists: dict[tuple[int, ...], int] = {}
    rest = [len(routes)]
    for length, cna, ways in routes:
        rest += length << 8 | cna >> 16, cna & 0xFFFF
        rest += [lists.setdefault(ports, len(lists)) for ports in ways]
    rest.append(len(table.steps))
    for port, ports in sorted(table.steps.items()):
        rest += port, lists.setdefault(ports, len(lists))
    numbers = [len(lists), *(n for ports in lists for n in (len(ports), *ports)), *rest]
    return struct.pack(f">{len(numbers)}H", *numbers)


def decode_routes(content: bytes, port_count: int) -> Table:
    prefixes, exact, default, steps = {}, {}, None, {}
    try:
        numbers = iter(struct.unpack(f">{len(content) // 2}H", content))
        lists = [tuple(islice(numbers, next(numbers))) for _ in range(next(numbers))]
        for _ in range(next(numbers)):
            high, low, shortest, other, backup = islice(numbers, 5)
            length, cna = high >> 8, (high & 0xFF) << 16 | low
            ways = Ways(lists[shortest], lists[other], lists[backup])
            if length == _EXACT:
                exact[cna] = ways
            elif length == _DEFAULT:
                default = ways
            else:
                prefixes[cna, length] = ways
        for _ in range(next(numbers)):
            port, index = islice(numbers, 2)
            steps[port] = lists[index]
    except (StopIteration, IndexError, ValueError, struct.error):
        raise Malformed("the route table is cut short, or names a list that it lacks") from None
    if any(port >= port_count for ports in (*lists, steps) for port in ports):
        raise Malformed("the route table names a port that the node lacks")
    if any(length > 24 for _, length in prefixes) or next(numbers, None) is not None:
        raise Malformed("the route table has too long a prefix, or goes on past its end")
    return Table(prefixes, exact, default, steps)


def encode_access(lists: Mapping[int, Sequence[int]]) -> bytes:
    """For each Entity that has a list: its index and a count in 16 bits each, then the EIDs."""
    return b"".join(
        _LIST_HEADER.pack(entity, len(eids)) + b"".join(eid.to_bytes(16) for eid in eids)
        for entity, eids in sorted(lists.items())
    )


def decode_access(content: bytes) -> dict[int, list[int]]:
    lists = {}
    end = 0
    while end + _LIST_HEADER.size <= len(content):
        entity, count = _LIST_HEADER.unpack_from(content, end)
        start = end + _LIST_HEADER.size
        end = start + 16 * count
        lists[entity] = [int.from_bytes(content[at : at + 16]) for at in range(start, end, 16)]
    if end != len(content):
        raise Malformed("an access list is cut short")
    return lists


def encode_directory(entries: Mapping[int, tuple[int, int]]) -> bytes:
    """For each attached endpoint: its EID, a word with its CNA and a word with its UPI."""
    pack = _DIRECTORY_ENTRY.pack
    return b"".join(pack(eid.to_bytes(16), *entries[eid]) for eid in sorted(entries))


def decode_directory(content: bytes) -> dict[int, tuple[int, int]]:
    if len(content) % _DIRECTORY_ENTRY.size:
        raise Malformed("a directory entry is cut short")
    entries = _DIRECTORY_ENTRY.iter_unpack(content)
    return {
        int.from_bytes(eid): (cna, upi & UBFM_UPI) for eid, cna, upi in entries if not cna >> 24
    }


def encode_ip_routes(routes: Iterable[IpRoute]) -> bytes:
    """They end a directory. Each is a prefix, its length plus 1 above a CNA, and an NPI."""
    return b"".join(
        _DIRECTORY_ENTRY.pack(prefix.to_bytes(16), length + 1 << 24 | cna, npi)
        for prefix, length, cna, npi in sorted(routes)
    )


def decode_ip_routes(content: bytes) -> list[IpRoute]:
    """Those of a directory that `decode_directory` has taken."""
    routes = [
        IpRoute(int.from_bytes(prefix), (word >> 24) - 1, word & 0xFF_FFFF, npi)
        for prefix, word, npi in _DIRECTORY_ENTRY.iter_unpack(content)
        if word >> 24
    ]
    if any(route.length > 128 for route in routes):
        raise Malformed("an IP route has too long a prefix")
    return routes
