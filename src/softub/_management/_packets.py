"""Management packets (CFG 6), from the NTH16 to the ICRC. What they carry is in _messages.py."""

import struct
import zlib
from enum import IntEnum
from typing import NamedTuple

from softub._base import Opcode

UBFM_UPI = 0x7FFF
SHORT_EID = (1 << 20) - 1

_NTH = struct.Struct(">HHHBB")
_MANAGEMENT_BIT = 0x08
_ROUTED, _SOURCE_ROUTED = 0, 1

# UPIH, two zero bytes, and the first word of the Scan Header.
_SCAN_HEADER = struct.Struct(">H2xxBBB")
_STEP_OFFSET = 15
_HAS_RETURN_PATH = 0x10
_SCAN_PDU = struct.Struct(">BBBBBBH16s")
_SCAN_VERSION = 1
# Length counts words in 8 bits.
MAX_SCAN_BODY = 255 * 4 - _SCAN_PDU.size

# CTPH, UPIH, EIDH, BTAH and MGMTETAH.
_CONFIG_HEADERS = struct.Struct(">BH5sBBHIBBH")
_SHORT_HEADERS_FOLLOW = 2
_ORDINARY_ENVIRONMENT = 0x10
MAX_CONFIG_BODY = 1024


class Malformed(ValueError):
    """The bytes are not a valid packet or message."""


class Status(IntEnum):
    SUCCESS = 0x00
    NOT_AUTHORISED = 0x01
    NO_SUCH_TARGET = 0x02
    BAD_CODE = 0x03
    BAD_LENGTH = 0x04
    OUT_OF_RESOURCES = 0x20
    PERMISSION_DENIED = 0x21
    BAD_ADDRESS = 0x22
    BUSY = 0x23
    NO_SUCH_OBJECT = 0x25
    BAD_PARAMETER = 0x26
    EXECUTION_FAILED = 0x27


class Refusal(Exception):
    """A request is to be answered with this status."""

    def __init__(self, status: Status) -> None:
        self.status = status


class Scan(NamedTuple):
    """An enumeration message. It is source-routed, so it needs no address and no route."""

    command: int
    # 0 in a response.
    opcode: int
    # A slice number in a topology query, and the status in a response.
    x: int = 0
    guid: int = 0
    body: bytes = b""
    # Egress ports, there and back. A response has no way back.
    path: tuple[int, ...] = ()
    back: tuple[int, ...] | None = None
    queue: int = 0
    msn: int = 0
    management: bool = True
    upi: int = UBFM_UPI

    @property
    def is_response(self) -> bool:
        return self.opcode == 0

    @property
    def status(self) -> int:
        return self.x

    def answer(self, status: int, body: bytes = b"") -> "Scan":
        path = self.back or ()
        return self._replace(opcode=0, x=status, body=body, path=path, back=None, management=False)


class Config(NamedTuple):
    """A configuration message. It is routed by its destination's CNA."""

    # The code, then four bits of sub-code.
    kind: int
    body: bytes = b""
    source: int = 0
    destination: int = 0
    source_eid: int = 0
    destination_eid: int = 0
    is_response: bool = False
    status: int = 0
    queue: int = 0
    msn: int = 0
    management: bool = True
    upi: int = UBFM_UPI

    def answer(self, status: int, body: bytes = b"") -> "Config":
        return self._replace(
            body=body,
            source=self.destination,
            destination=self.source,
            source_eid=self.destination_eid,
            destination_eid=self.source_eid,
            is_response=True,
            status=status,
            management=not self.management,
        )


def encode(message: Scan | Config) -> bytes:
    flags = message.management * _MANAGEMENT_BIT
    if isinstance(message, Scan):
        packet = _NTH.pack(0, 0, 0, 0, flags | _SOURCE_ROUTED) + _scan_bytes(message)
    else:
        nth = _NTH.pack(message.source, message.destination, 0, 0, flags | _ROUTED)
        packet = nth + _config_bytes(message)
    return packet + _icrc(packet)


def decode(packet: bytes) -> Scan | Config:
    """Raises Malformed for what must be dropped unanswered."""
    covered = packet[:-4]
    try:
        source, destination, _, _, flags = _NTH.unpack_from(covered)
        if len(covered) <= _STEP_OFFSET or packet[-4:] != _icrc(covered):
            raise Malformed("bad ICRC")
        management = bool(flags & _MANAGEMENT_BIT)
        if flags & 7 == _SOURCE_ROUTED:
            return _scan_from(covered[_NTH.size :], management)
        if flags & 7 == _ROUTED:
            return _config_from(covered[_NTH.size :], source, destination, management)
    except struct.error:
        raise Malformed("the packet ends inside a header") from None
    raise Malformed("reserved NLP")


def _icrc(covered: bytes) -> bytes:
    # What changes on the way counts as all ones: CCI and LBF, and a Scan Header's Step.
    masked = bytearray(covered)
    masked[4:7] = b"\xff\xff\xff"
    if masked[7] & 7 == _SOURCE_ROUTED:
        masked[_STEP_OFFSET] = 0xFF
    return zlib.crc32(masked).to_bytes(4, "little")


def _scan_bytes(scan: Scan) -> bytes:
    paths = [scan.path] if scan.back is None else [scan.path, scan.back]
    wide = any(port > 0xFF for path in paths for port in path)
    flags = (2 if wide else 1) | (0 if scan.back is None else _HAS_RETURN_PATH)
    out = _SCAN_HEADER.pack(scan.upi, flags, len(scan.path), 0)
    for path in paths:
        entries = struct.pack(f">{len(path)}{'H' if wide else 'B'}", *path)
        out += entries + bytes(-len(entries) % 4)
    words = (_SCAN_PDU.size + len(scan.body)) // 4
    fields = scan.command, scan.opcode, scan.x, scan.queue, words, scan.msn, scan.guid.to_bytes(16)
    return out + _SCAN_PDU.pack(_SCAN_VERSION, *fields) + scan.body


def _scan_from(data: bytes, management: bool) -> Scan:
    upi, flags, hops, _ = _SCAN_HEADER.unpack_from(data)
    if flags & 0xF > 2:
        raise Malformed("reserved path type")
    digits = 1 << (flags & 0xF)
    size = -(-hops * digits // 8) * 4
    paths = 2 if flags & _HAS_RETURN_PATH else 1
    pdu = data[_SCAN_HEADER.size + paths * size :]
    version, command, opcode, x, queue, words, msn, guid = _SCAN_PDU.unpack_from(pdu)
    if version != _SCAN_VERSION or words * 4 != len(pdu):
        raise Malformed("the Scan PDU has the wrong version or length")

    def path_at(offset: int) -> tuple[int, ...]:
        text = data[offset : offset + size].hex()
        return tuple(int(text[at : at + digits], 16) for at in range(0, hops * digits, digits))

    path = path_at(_SCAN_HEADER.size)
    back = path_at(_SCAN_HEADER.size + size) if paths == 2 else None
    head = command, opcode, x, int.from_bytes(guid), pdu[_SCAN_PDU.size :]
    return Scan(*head, path, back, queue, msn, management, upi & UBFM_UPI)


def _config_bytes(config: Config) -> bytes:
    padding = -len(config.body) % 4
    code, sub_code = divmod(config.kind, 16)
    headers = _CONFIG_HEADERS.pack(
        padding << 4 | _SHORT_HEADERS_FOLLOW,
        config.upi,
        (config.source_eid << 20 | config.destination_eid).to_bytes(5),
        Opcode.MANAGEMENT,
        _ORDINARY_ENVIRONMENT,
        config.msn,
        config.queue,
        sub_code << 4 | code << 1 | config.is_response,
        config.status,
        len(config.body),
    )
    return headers + config.body + bytes(padding)


def _config_from(data: bytes, source: int, destination: int, management: bool) -> Config:
    ctph, upi, eids, opcode, _, msn, queue, codes, status, size = _CONFIG_HEADERS.unpack_from(data)
    if ctph & 0xCF != _SHORT_HEADERS_FOLLOW or opcode != Opcode.MANAGEMENT:
        raise Malformed("not a configuration message")
    size &= 0xFFF
    rest = data[_CONFIG_HEADERS.size :]
    if size > MAX_CONFIG_BODY or size + (ctph >> 4) != len(rest):
        raise Malformed("the PDU has the wrong length")
    source_eid, destination_eid = divmod(int.from_bytes(eids), 1 << 20)
    return Config(
        kind=(codes >> 1 & 7) << 4 | codes >> 4,
        body=rest[:size],
        source=source,
        destination=destination,
        source_eid=source_eid,
        destination_eid=destination_eid,
        is_response=bool(codes & 1),
        status=status,
        queue=queue & 0xF_FFFF,
        msn=msn,
        management=management,
        upi=upi & UBFM_UPI,
    )
