"""Parts of a cache line under CFG 9, as literal bytes."""

import pytest
from softub._core._testing import decode_packet, encode_packet
from support import spec_packets as spec
from support.spec_packets import BYPASS, NO_TRANSPORT, shape

NTH = "00 41 00 82 00 00 00 00"
MAETAH = "00 00 00 00 00 00 10 00  00 0a bc de"
TVETAH = "11 22 33 44"
OPERANDS = "05 00 00 00 00 00 00 00  00 00 00 00 00 00 00 00"
MASK = "00 00 00 00 00 00 07 00"


def frame(*parts):
    body = bytes.fromhex(NTH + "".join(parts))
    return b"\x00\x09" + (0x8000 | spec.plength(len(body))).to_bytes(2) + body


@pytest.mark.parametrize(
    ("opcode", "fields", "payload", "headers"),
    [
        (0x06, {"address": 0x1000, "length": 64}, "", "06 18 00 07"),
        (0x06, {"address": 0x1009, "length": 3}, "", "06 19 00 07  00 00 12 43"),
        (0x06, {"address": 0x1000, "length": 0}, "", "06 19 00 07  00 00 10 00"),
        (0x0B, {"address": 0x1038, "length": 8}, OPERANDS, "0b 19 00 07  00 00 1e 08"),
        (
            0x0A,
            {"address": 0x103F, "length": 1, "has_function": 1, "function": 6},
            "09 00",
            "0a 19 00 07  00 60 1f c1",
        ),
        (0x08, {"address": 0x1000, "length": 64}, "ab" * 128, "08 18 00 07"),
        (0x14, {"address": 0x1000, "length": 64}, MASK + "cd" * 64, "14 18 00 07"),
    ],
)
def test_requests(opcode, fields, payload, headers):
    common = {"has_token": 1, "tassn": 7, "token_id": 0xABCDE, "token_value": 0x11223344}
    packet = shape(BYPASS, NO_TRANSPORT, opcode, **{"has_function": 0} | common | fields)
    packet |= {"network.source": 0x41, "network.destination": 0x82}
    packet["payload"] = bytes.fromhex(payload)
    wanted = frame(headers, MAETAH, TVETAH, payload)
    assert encode_packet(packet).hex(" ") == wanted.hex(" ")
    decoded = decode_packet(wanted)
    assert {name: decoded[name] for name in packet} == packet


@pytest.mark.parametrize(
    ("udetah", "maetah"),
    [("00 00 1f c2", MAETAH), ("00 00 12 43", "00 00 00 00 00 00 10 01  00 0a bc de")],
)
def test_a_part_must_lie_within_one_line(udetah, maetah):
    with pytest.raises(ValueError, match="malformed"):
        decode_packet(frame("06 19 00 07", udetah, maetah, TVETAH))
