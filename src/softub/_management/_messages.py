"""The PDUs of enumeration and configuration messages. GUIDs and EIDs go high word first."""

import struct
from enum import IntEnum
from typing import Any, NamedTuple

from softub._management._packets import MAX_SCAN_BODY, Config, Refusal, Scan, Status


class Command(IntEnum):
    """A Scan PDU's CMD."""

    TOPOLOGY = 0
    SET_CNA = 1
    GET_CNA = 2
    # A vendor command. X is the kind of a configuration message, and the body is its PDU.
    CARRY = 0x80


# A Scan PDU's opcodes.
QUERY, PRIMARY, PORT, PRIMARY_AND_PORTS = 1, 2, 3, 4


class Kind(IntEnum):
    """A configuration message's code and sub-code."""

    LINK_UP = 0x10
    LINK_DOWN = 0x11
    PRESENCE = 0x13
    READ = 0x20
    WRITE = 0x21
    VENDOR = 0x3F
    REGISTER = 0x60
    DEREGISTER = 0x61


class Vendor(IntEnum):
    """The first byte of a vendor message."""

    WRITE_WORDS = 1
    ENTITY_GONE = 2
    HOLD_TICKET = 3
    FETCH_TICKET = 4


WORD = struct.Struct(">I")
# Port, CNA.
SET_CNA = struct.Struct(">H2xI")
# Port.
GET_CNA = struct.Struct(">2xH")
# CNA, port.
LINK_EVENT = struct.Struct(">I2xH")
# Slot.
PRESENCE = struct.Struct(">2xH4x")
# Entity, byte enables in the top four bits, word address, data.
ACCESS = struct.Struct(">HxBI4xI")
ALL_BYTES = 0xF0
# Data.
ACCESS_RESPONSE = struct.Struct(">I12x")
# UPI, Entity, EID, GUID, CNA. The user's EID and the resource spaces stay 0.
REGISTER = struct.Struct(">HH16s16sI52x")
# EID, reason.
DEREGISTER = struct.Struct(">16s3xB")
# Operation, Entity, and a word address or a ticket's slot. Data may follow.
VENDOR = struct.Struct(">BxHI")
MAX_VENDOR_DATA = MAX_SCAN_BODY - VENDOR.size


def unpack(layout: struct.Struct, body: bytes) -> tuple[Any, ...]:
    if len(body) != layout.size:
        raise Refusal(Status.BAD_LENGTH)
    return layout.unpack(body)


class Pdu(NamedTuple):
    """A configuration message that has no address yet."""

    kind: Kind
    body: bytes


def read(address: int, entity: int = 0) -> Pdu:
    return Pdu(Kind.READ, ACCESS.pack(entity, ALL_BYTES, address, 0))


def write(address: int, value: int) -> Pdu:
    return Pdu(Kind.WRITE, ACCESS.pack(0, ALL_BYTES, address, value))


def vendor(operation: Vendor, entity: int = 0, argument: int = 0, data: bytes = b"") -> Pdu:
    return Pdu(Kind.VENDOR, VENDOR.pack(operation, entity, argument) + data)


def write_words(address: int, data: bytes) -> list[Pdu]:
    return [
        vendor(Vendor.WRITE_WORDS, 0, address + at // 4, data[at : at + MAX_VENDOR_DATA])
        for at in range(0, len(data), MAX_VENDOR_DATA)
    ]


def register(entity: int, eid: int, upi: int, guid: int, cna: int) -> Pdu:
    return Pdu(Kind.REGISTER, REGISTER.pack(upi, entity, eid.to_bytes(16), guid.to_bytes(16), cna))


def deregister(eid: int) -> Pdu:
    return Pdu(Kind.DEREGISTER, DEREGISTER.pack(eid.to_bytes(16), 0))


def is_report(message: Scan | Config) -> bool:
    """Whether it is an event that a node tells the UBFM of, or the UBFM's answer to one."""
    if isinstance(message, Scan):
        return False
    if message.kind == Kind.VENDOR:
        # The answer to a report repeats its PDU, and no other vendor response begins this way.
        return message.body[:1] == bytes([Vendor.ENTITY_GONE])
    return message.kind in (Kind.LINK_UP, Kind.LINK_DOWN, Kind.PRESENCE)
