"""A node's response to a topology query, as type-length-value records (TLVs)."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from softub._management._packets import Malformed

PORTS_PER_SLICE = 28
LMSM_STATES = (
    "Link_Idle",
    "Probe",
    "RXEQ_Optimize",
    "Discovery",
    "Config",
    "Send_NullBlock",
    "Link_Active",
    "Retrain",
    "Change_Speed",
    "Equalization",
)
DLL_STATES = ("DLL_Disabled", "DLL_Param_Init", "DLL_Credit_Init", "DLL_Normal")
MTUS = (1024, 4096, 8192)
SWITCH_CLASS = 3

_SLICE, _PORT_COUNT, _PORT, _CAPABILITY, _SUMMARY, _PORT_STATE = 0, 1, 2, 4, 128, 129
# What follows the type and the length.
_LAYOUTS = {
    _SLICE: struct.Struct(">BB"),
    _PORT_COUNT: struct.Struct(">HH2x"),
    _PORT: struct.Struct(">BxHH4x16s"),
    _CAPABILITY: struct.Struct(">Bx2xH"),
    _SUMMARY: struct.Struct(">HIIIIQ"),
    # Of the port TLV before it.
    _PORT_STATE: struct.Struct(">BB"),
}
_LINK_UP, _BOUNDARY = 1, 2


class Port(NamedTuple):
    number: int
    up: bool = False
    neighbour: int = 0
    neighbour_port: int = 0
    lmsm: str = LMSM_STATES[0]
    dll: str = DLL_STATES[0]
    boundary: bool = False


class Summary(NamedTuple):
    """A vendor TLV, from which the UBFM can tell what it need not write."""

    # The nodes of one part share a directory.
    part: int
    ubfm: int
    # The checksums of the routes, the access lists and the directory.
    checksums: tuple[int, int, int]
    # Bit n is set if Entity n is registered.
    entities: int


class Slice(NamedTuple):
    total: int
    number: int
    port_count: int
    class_code: int
    mtu: int
    summary: Summary
    ports: Sequence[Port]


def slices_for(port_count: int) -> int:
    return max(1, -(-port_count // PORTS_PER_SLICE))


def encode(piece: Slice) -> bytes:
    summary = piece.summary
    out = [
        _tlv(_SLICE, piece.total, piece.number),
        _tlv(_PORT_COUNT, piece.port_count, len(piece.ports)),
        _tlv(_CAPABILITY, (len(MTUS) - 1) << 4 | MTUS.index(piece.mtu), piece.class_code),
        _tlv(_SUMMARY, summary.part, summary.ubfm, *summary.checksums, summary.entities),
    ]
    for port in piece.ports:
        flags = port.up * _LINK_UP | port.boundary * _BOUNDARY
        out.append(
            _tlv(_PORT, flags, port.number, port.neighbour_port, port.neighbour.to_bytes(16))
        )
        out.append(_tlv(_PORT_STATE, LMSM_STATES.index(port.lmsm), DLL_STATES.index(port.dll)))
    return b"".join(out)


def decode(body: bytes) -> Slice:
    """TLVs of unknown types are passed over."""
    found = {}
    ports: list[Port] = []
    at = 0
    try:
        while at < len(body):
            kind, size = body[at], body[at + 1]
            if size == 0 or size % 4 or at + size > len(body):
                raise Malformed("a TLV has the wrong length")
            if kind in _LAYOUTS:
                fields = found[kind] = _LAYOUTS[kind].unpack(body[at + 2 : at + size])
            if kind == _PORT:
                flags, number, far_port, guid = fields
                up, boundary = bool(flags & _LINK_UP), bool(flags & _BOUNDARY)
                ports.append(Port(number, up, int.from_bytes(guid), far_port, boundary=boundary))
            elif kind == _PORT_STATE:
                ports[-1] = ports[-1]._replace(
                    lmsm=LMSM_STATES[fields[0]], dll=DLL_STATES[fields[1]]
                )
            at += size
        total, number = found[_SLICE]
        mtus, class_code = found[_CAPABILITY]
        part, ubfm, routes, access, directory, entities = found[_SUMMARY]
        summary = Summary(part, ubfm, (routes, access, directory), entities)
        port_count, listed = found[_PORT_COUNT]
        if listed != len(ports):
            raise Malformed("the port TLVs are not as many as announced")
        return Slice(total, number, port_count, class_code, MTUS[mtus & 7], summary, ports)
    except (LookupError, struct.error):
        raise Malformed("a TLV is missing or makes no sense") from None


def _tlv(kind: int, *fields: int | bytes) -> bytes:
    layout = _LAYOUTS[kind]
    return bytes([kind, layout.size + 2]) + layout.pack(*fields)
