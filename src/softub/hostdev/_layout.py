"""What a model and its host agree on: configuration space, messages and interrupts."""

import struct
from enum import IntEnum

VERSION = 1

# Word addresses in CFG0, beyond those of softub._management._registers.
USER_EID = 0x27
USER_CNA = 0x2B

CFG1 = 0x1_0000
CLASS_CODE = CFG1 + 0x29
DMA_TOKEN_ID = CFG1 + 0x2D
BUS_ACCESS = CFG1 + 0x2E
RESOURCE_ACCESS = CFG1 + 0x2F

# Capability 3 of CFG1. The address takes two words.
INTERRUPTS = CFG1 + 0x300
INTERRUPTS_ON = INTERRUPTS + 1
VECTORS = INTERRUPTS + 2
INTERRUPT_ID = INTERRUPTS + 3
INTERRUPT_ADDRESS = INTERRUPTS + 4
INTERRUPT_TOKEN_ID = INTERRUPTS + 6
MASK = INTERRUPTS + 7
PENDING = INTERRUPTS + 8
MAX_VECTORS = 32

# A vendor register, which reads as 0: the TokenValue for DMA and interrupts.
HOST_TOKEN_VALUE = CFG1 + 0xF000

WORD_MASK = 0xFFFF_FFFF
# Registers lie below this offset.
MAX_SPACE = 1 << 31


class Kind(IntEnum):
    """A configuration message's code and sub-code."""

    READ_CFG0 = 0x20
    WRITE_CFG0 = 0x21
    READ_CFG1 = 0x22
    WRITE_CFG1 = 0x23
    VENDOR = 0x3F
    RESOURCE_SPACES = 0x41
    TOKEN_CHECK = 0x52


# Bit 0 turns the token check on. The version and the host's whole EID are a vendor extension.
CLAIM = struct.Struct(">II16s")
# TokenID, TokenValue.
TOKEN = struct.Struct(">II")
# Three sizes, each with its address. Only the first space exists.
SPACES = struct.Struct(">IQ24x")
# Interrupt ID, vector data.
INTERRUPT = struct.Struct("<II")

# A vendor operation. Its argument is a register's offset or BACKGROUND, and the answer is text.
WHY = 5
MAX_REASON = 512
# Also the vector data of the interrupt that tells of a failure outside any access.
BACKGROUND = WORD_MASK

_RESPONSE = 0x100


def header(kind: int, status: int | None = None) -> int:
    """The first half of a MGMTETAH: a request's, or with a status a response's."""
    code, sub_code = divmod(kind, 16)
    return sub_code << 12 | code << 9 | (0 if status is None else _RESPONSE | status)


def is_response(header: int) -> bool:
    return bool(header & _RESPONSE)


def kind_of(header: int) -> int:
    return (header >> 9 & 7) << 4 | header >> 12


def status_of(header: int) -> int:
    return header & 0xFF
