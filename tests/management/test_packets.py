"""Management packets and their PDUs, against bytes written out from the specification."""

import random
import zlib

import pytest

from softub._core import _testing
from softub._management import _images, _tlvs
from softub._management import _messages as msg
from softub._management._messages import Command, Kind
from softub._management._packets import Config, Malformed, Scan, decode, encode
from softub._topology._tables import Table, Ways

GUID = 0x00112233_44556677_8899AABB_CCDDEEFF
GUID_HEX = "00112233 44556677 8899aabb ccddeeff"


def sealed(text):
    packet = bytes.fromhex(text)
    masked = packet[:4] + b"\xff\xff\xff" + packet[7:]
    if packet[7] & 7 == 1:
        masked = masked[:15] + b"\xff" + masked[16:]
    return packet + zlib.crc32(masked).to_bytes(4, "little")


QUERY = Scan(Command.TOPOLOGY, 1, 2, GUID, path=(3, 1), back=(0, 2), queue=5, msn=0x1234)
WRITE = Config(*msg.write(0x26, 0x140), 0x140, 0x40, 0x00141, 0xABCDE, queue=5, msn=0x1234)
SCAN_START = "00000000 00000009 7fff0000"
WRITE_HEX = (
    "01400040 00000008  02 7fff 00141abcde  10101234 00000005  14000010"
    "000000f0 00000026 00000000 00000140"
)
LITERALS = {
    "topology query": (
        QUERY,
        f"{SCAN_START} 00110200 03010000 00020000  01000102 05061234 {GUID_HEX}",
    ),
    "a query of the local node": (
        Scan(Command.TOPOLOGY, 1, back=()),
        f"{SCAN_START} 00110000  01000100 00060000 {'00' * 16}",
    ),
    "set CNA, with 16-bit ports": (
        Scan(Command.SET_CNA, 2, 0, GUID, msg.SET_CNA.pack(0, 0x140), (0x123,), (7,)),
        f"{SCAN_START} 00120100 01230000 00070000  01010200 00080000 {GUID_HEX} 00000000 00000140",
    ),
    "the response to get CNA": (
        QUERY._replace(command=Command.GET_CNA).answer(0, msg.WORD.pack(0x140)),
        f"00000000 00000001 7fff0000 00010200 00020000  01020000 05071234 {GUID_HEX} 00000140",
    ),
    "CFG0 write": (WRITE, WRITE_HEX),
    "a refusal": (
        WRITE.answer(0x26),
        "00400140 00000000  02 7fff abcde00141  10101234 00000005  15260000",
    ),
    "link down": (
        Config(Kind.LINK_DOWN, msg.LINK_EVENT.pack(0x80, 3), 0x80, 0x140, management=False),
        "00800140 00000000  02 7fff 0000000000  10100000 00000000  12000008  00000080 00000003",
    ),
    "a vendor message that needs padding": (
        Config(Kind.VENDOR, b"\xaa"),
        "00000000 00000008  32 7fff 0000000000  10100000 00000000  f6000001  aa000000",
    ),
}


@pytest.mark.parametrize(("message", "text"), LITERALS.values(), ids=LITERALS)
def test_packets_are_these_bytes(message, text):
    assert encode(message) == sealed(text)
    assert decode(sealed(text)) == message


def test_the_native_codec_agrees_on_configuration_packets():
    fields = {
        "link.cfg": 6,
        "network.source": 0x140,
        "network.destination": 0x40,
        "network.sl": 0,
        "network.management": 1,
    }
    packet = encode(WRITE)
    frame = (6 << 16 | _testing.plength(len(packet))).to_bytes(4) + packet
    decoded = _testing.decode_packet(frame)
    assert decoded.items() >= fields.items()
    assert (decoded["entity.upi"], decoded["transaction.tassn"]) == (0x7FFF, 0x1234)
    assert decoded["payload"] == WRITE.body


def test_paths_of_4_bit_entries_are_read():
    packet = sealed(f"{SCAN_START} 00100200 31000000 02000000  01000102 05061234 {GUID_HEX}")
    assert decode(packet) == QUERY


def test_what_changes_on_the_way_is_outside_the_icrc():
    packet = bytearray(encode(QUERY))
    packet[4:7] = b"\x12\x34\x56"
    packet[15] = 2
    assert decode(bytes(packet)) == QUERY


@pytest.mark.parametrize(
    ("pdu", "kind", "text"),
    [
        (msg.read(0x1F, entity=2), 0x20, "000200f0 0000001f 00000000 00000000"),
        (
            msg.register(2, GUID + 1, 7, GUID, 0x42),
            0x60,
            f"00070002 00112233 44556677 8899aabb ccddef00 {GUID_HEX} 00000042 {'00' * 52}",
        ),
        (msg.deregister(GUID), 0x61, f"{GUID_HEX} 00000000"),
        (msg.write_words(0x12, b"abcd")[0], 0x3F, "01000000 00000012 61626364"),
    ],
)
def test_pdus_are_these_bytes(pdu, kind, text):
    assert pdu == (kind, bytes.fromhex(text))


SLICE = _tlvs.Slice(
    total=2,
    number=1,
    port_count=29,
    class_code=3,
    mtu=4096,
    summary=_tlvs.Summary(1, 0x140, (0xA, 0xB, 0xC), 0b110),
    ports=[_tlvs.Port(28, True, GUID, 4, "Link_Active", "DLL_Normal")],
)
SLICE_BYTES = bytes.fromhex(
    "00040201  0108001d 00010000  04082100 00000003"
    "801c0001 00000140 0000000a 0000000b 0000000c 00000000 00000006"
    f"021c0100 001c0004 00000000 {GUID_HEX}  81040603"
)


def test_tlvs_are_these_bytes():
    assert _tlvs.encode(SLICE) == SLICE_BYTES
    assert _tlvs.decode(SLICE_BYTES) == SLICE
    assert _tlvs.decode(bytes.fromhex("c8080000 00000000") + SLICE_BYTES) == SLICE


@pytest.mark.parametrize(
    "body",
    [b"", SLICE_BYTES[4:], SLICE_BYTES[:-8], SLICE_BYTES[:-32], SLICE_BYTES + bytes(4)],
    ids=["empty", "no slice TLV", "cut in a TLV", "a port short", "length 0"],
)
def test_senseless_tlvs_are_refused(body):
    with pytest.raises(Malformed):
        _tlvs.decode(body)


TABLE = Table({(0x100, 16): Ways((1, 2), (), (0,))}, {0x40: Ways((0,))}, None, {1: (1, 2)})


def test_a_route_table_is_these_bytes():
    content = bytes.fromhex(
        "0003  0002 0001 0002  0000  0001 0000"
        "0002  1000 0100 0000 0001 0002  fe00 0040 0002 0001 0001"
        "0001  0001 0000"
    )
    assert _images.encode_routes(TABLE) == content
    assert _images.decode_routes(content, port_count=3) == TABLE
    for wrong in (*(content[:size] for size in range(len(content))), content + bytes(2)):
        with pytest.raises(Malformed):
            _images.decode_routes(wrong, port_count=3)
    with pytest.raises(Malformed, match="port that the node lacks"):
        _images.decode_routes(content, port_count=2)


@pytest.mark.parametrize("message", [QUERY, WRITE], ids=["enumeration", "configuration"])
def test_damaged_and_short_packets_are_garbled(message):
    packet = encode(message)
    covered = [at for at in range(len(packet)) if at not in (4, 5, 6, 15)]
    damaged = [packet[:at] + bytes([packet[at] ^ 0x10]) + packet[at + 1 :] for at in covered]
    resealed = [sealed(packet[:size].hex()) for size in range(16, len(packet) - 4)]
    for wrong in (*damaged, *resealed, *(packet[:size] for size in range(len(packet)))):
        with pytest.raises(Malformed):
            decode(wrong)


def test_any_bytes_with_a_good_icrc_are_read_or_garbled():
    generator = random.Random(1)
    outcomes = set()
    for _ in range(2000):
        packet = bytearray(encode(generator.choice([QUERY, WRITE]))[:-4])
        for _ in range(3):
            packet[generator.randrange(len(packet))] = generator.randrange(256)
        try:
            outcomes.add(type(decode(sealed(packet.hex()))))
        except Malformed:
            outcomes.add(Malformed)
    assert outcomes == {Scan, Config, Malformed}
