"""The codec against the specification's example, tables and offsets."""

import random

import pytest
from softub._core._testing import decode_packet, encode_packet, plength
from support import spec_packets as spec
from support.spec_packets import BYPASS, CNA16, CNA24, CTP, IPV4, NO_TRANSPORT, RTP, UTP, shape

CARRIAGES = [(IPV4, RTP), (IPV4, UTP), (CNA16, CTP), (CNA24, CTP), (CNA24, RTP)]


def assert_agree(packet):
    frame = spec.encode(packet)
    assert encode_packet(packet).hex(" ") == frame.hex(" ")
    decoded = decode_packet(frame)
    assert {name: decoded[name] for name in packet} == packet


def assert_agree_on_every_field(packet):
    """Each field alone at its largest shows its place, and random values show its bit order."""
    largest = spec.free_fields(packet)
    blank = dict.fromkeys(largest, 0) | packet
    for name, value in largest.items():
        assert_agree(blank | {name: value})
    rng = random.Random(0)
    for _ in range(3):
        assert_agree(blank | {name: rng.randint(0, value) for name, value in largest.items()})


def test_the_worked_example():
    packet = shape(CNA24, RTP, spec.WRITE, has_token=1, tassn=7, order=1, requester_id=0x12345) | {
        "link.shortest_only": 1,
        "network.source": 1,
        "network.destination": 2,
        "network.lbf": 0x5A,
        "transport.last": 1,
        "transport.source_tpn": 0x11,
        "transport.destination_tpn": 0x22,
        "transport.wants_ack": 1,
        "transport.psn": 0x100,
        "transport.msn": 1,
        "transaction.address": 0x1000,
        "transaction.token_id": 0xABCDE,
        "transaction.length": 4,
        "transaction.token_value": 0x11223344,
        "payload": bytes.fromhex("deadbeef"),
    }
    assert encode_packet(packet) == bytes.fromhex(
        "00 07 80 65"
        "00 00 01 00 00 02 00 00 5a 02"
        "81 00 00 00 11 00 00 22 80 00 01 00 00 00 00 01"
        "03 18 00 07 10 01 23 45"
        "00 00 00 00 00 00 10 00 0a bc de 00 00 00 00 04"
        "11 22 33 44 de ad be ef"
    ) + (0x3C1E54C9).to_bytes(4, "little")
    assert_agree(packet)


@pytest.mark.parametrize(("cfg", "transport"), CARRIAGES)
@pytest.mark.parametrize("opcode", spec.EXTENSIONS)
def test_every_opcode_in_every_carriage(cfg, transport, opcode):
    packet = shape(cfg, transport, opcode) | {"payload": b"abcde"}
    assert_agree(packet | {"link.shortest_only": 1})
    if "TVETAH" in spec.EXTENSIONS[opcode]:
        packet |= {"transaction.has_token": 1, "transaction.has_function": 1}
    if "MTETAH" in spec.EXTENSIONS[opcode]:
        packet |= {"transaction.to_group": 1}
    assert_agree_on_every_field(packet)


@pytest.mark.parametrize("cfg", [IPV4, CNA24])
def test_rtp_with_entity_headers(cfg):
    assert_agree_on_every_field(shape(cfg, RTP, spec.WRITE) | {"entity.present": 1})


@pytest.mark.parametrize("opcode", [spec.WRITE, spec.READ, 0x07, 0x14, 0x15, 0x17, 0x18])
@pytest.mark.parametrize(("order", "length"), [(1, 64), (2, 128), (1, 8192)])
def test_compact_requests(opcode, order, length):
    address = 0xFEDC_BA98_7654_3240
    packet = shape(BYPASS, NO_TRANSPORT, opcode, address=address, order=order, length=length)
    assert_agree_on_every_field(packet | {"payload": b"abc"})


@pytest.mark.parametrize("opcode", [spec.TAACK, spec.READ_RESPONSE, spec.ATOMIC_RESPONSE])
@pytest.mark.parametrize(("status", "info"), [(0, 0), (3, 2)])
def test_compact_responses(opcode, status, info):
    response = {"transaction.response.status": status, "transaction.response.info": info}
    assert_agree_on_every_field(shape(BYPASS, NO_TRANSPORT, opcode) | response)


@pytest.mark.parametrize("cfg", [IPV4, CNA24])
def test_transport_responses_and_fake_packets(cfg):
    for opcode in (spec.ACK, spec.ACK_CC, spec.CNP):
        assert_agree_on_every_field(shape(cfg, RTP, transport=opcode))
    for opcode in (spec.SACK, spec.SACK_CC):
        for bits in (64, 128, 256, 512, 1024):
            bitmap = bytes(range(bits // 8))
            assert_agree_on_every_field(shape(cfg, RTP, transport=opcode) | {"payload": bitmap})
    assert_agree_on_every_field(shape(cfg, RTP) | {"transport.fake": 1})


@pytest.mark.parametrize("cfg", [CNA16, CNA24])
def test_a_cnp_over_ctp(cfg):
    assert_agree_on_every_field(shape(cfg, CTP, transport=spec.CNP))


def test_32_bytes_precede_a_management_pdu():
    frame = encode_packet(shape(CNA16, CTP, spec.MANAGEMENT) | {"payload": b"PDU!"})
    assert frame.index(b"PDU!") == 32


@pytest.mark.parametrize(("cfg", "transport"), CARRIAGES)
def test_padding(cfg, transport):
    for size in (*range(9), 1023, 8191, 8192):
        packet = shape(cfg, transport, spec.WRITE) | {"payload": b"\xff" * size}
        assert_agree(packet | {"link.shortest_only": 1})


@pytest.mark.parametrize(
    ("size", "code"),
    [
        (10, 0x0009),
        (13, 0x0038),
        (17, 0x0020),
        (33, 0x0050),
        (632, 0x03EF),
        (633, 0x0400),
        (647, 0x043A),
        (4150, 0x1A29),
        (10142, 0x3FEF),
    ],
)
def test_the_plength_table(size, code):
    assert plength(size) == spec.plength(size) == code


def test_plength_at_every_size():
    sizes = range(1, 10143)
    assert list(map(plength, sizes)) == list(map(spec.plength, sizes))
