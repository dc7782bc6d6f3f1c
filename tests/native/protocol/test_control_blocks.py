"""The data link's framing, against literal bytes."""

import pytest

from softub._core import _testing

RETRY_REQ, CRD_ACK, PARAM_EXCHG, INIT = 0x11, 0x24, 0x30, 0xC8
GUID = 0x0F0E0D0C_0B0A0908_07060504_03020100


def block(kind, *, grains=(0,) * 16, number=0):
    return _testing.encode_control_block(kind, list(grains), number, GUID)


def flits(data):
    return [data[start : start + 20] for start in range(0, len(data), 20)]


def test_crc30_has_its_check_values():
    assert _testing.crc30(b"123456789", 72) == 0x3C103723
    # A Null block, with the two flag bits before its CRC.
    assert _testing.crc30(b"\x02" + bytes(16), 130) == 0x3D3B4DD6


@pytest.mark.parametrize(
    ("size", "count"),
    [(10, 1), (13, 2), (17, 2), (33, 3), (632, 32), (633, 33), (4150, 210), (10142, 512)],
)
def test_a_packet_takes_whole_flits(size, count):
    assert _testing.flits_of(size) == count


def test_a_crd_ack_gives_lane_15_first():
    data = block(CRD_ACK, grains=[1, *[0] * 13, 2, 63], number=0x1234)
    assert data[:36] == bytes.fromhex("0600 24 00 1234 fc2000 000000 000000 000001") + bytes(18)
    assert int.from_bytes(data[36:]) == _testing.crc30(data, 36 * 8 + 2)


def test_a_retry_request_has_the_receivers_pointer():
    assert block(RETRY_REQ, number=0xABCD)[:16] == bytes.fromhex("0200 11 0000000000 abcd") + bytes(
        6
    )


def test_a_neighbour_advertisement_gives_the_port_and_then_the_guid_low_word_first():
    words = [flit[8:12].hex() for flit in flits(block(PARAM_EXCHG, number=7))]
    assert words == ["00000007", "03020100", "07060504", "0b0a0908", "0f0e0d0c"]


def test_an_init_block_offers_the_default_sizes():
    first, second, third, fourth, _ = flits(block(INIT, number=0x8000))
    assert first[:18] == bytes.fromhex("1200 c8 00000000 0001 00 20 01 08 ffff 00 8000")
    assert second[4:18] + third[16:18] == b"\1" * 16
    assert third[4:16] + fourth[14:18] == b"\4" * 16


@pytest.mark.parametrize("kind", [RETRY_REQ, CRD_ACK, PARAM_EXCHG, INIT])
def test_any_wrong_bit_or_length_is_noticed(kind):
    data = block(kind, number=5)
    assert _testing.is_control_block(data)
    whole = int.from_bytes(data)
    for bit in range(8 * len(data)):
        assert not _testing.is_control_block((whole ^ 1 << bit).to_bytes(len(data)))
    assert not any(_testing.is_control_block(data[:size]) for size in range(len(data)))
