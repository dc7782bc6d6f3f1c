"""The ICRC, and frames that are cut short or garbled."""

import contextlib
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from softub._core._testing import decode_packet, encode_packet
from support import spec_packets as spec
from support.spec_packets import BYPASS, CNA16, CNA24, CTP, IPV4, NO_TRANSPORT, RTP, UTP, shape

SOURCE, DESTINATION = 0x0A000001_C001, 0x0A000002_12B8
WRITE = shape(IPV4, RTP, spec.WRITE, has_token=1) | {
    "network.source": SOURCE,
    "network.destination": DESTINATION,
    "payload": b"hello",
}
SAMPLES = [
    WRITE,
    shape(IPV4, UTP, spec.SEND_IMMEDIATE) | {"payload": b"hello"},
    shape(IPV4, RTP, transport=spec.SACK_CC) | {"payload": bytes(16)},
    shape(CNA16, CTP, spec.MANAGEMENT) | {"payload": b"hello"},
    shape(CNA24, CTP, spec.WRITE_NOTIFY, has_token=1, has_function=1),
    shape(CNA24, RTP, spec.READ_RESPONSE) | {"payload": b"hello"},
]


def survives(frame, *framing):
    try:
        decode_packet(bytes(frame), *framing)
    except ValueError:
        return False
    return True


def flipped(frame, index, mask=1):
    return frame[:index] + bytes([frame[index] ^ mask]) + frame[index + 1 :]


@pytest.mark.parametrize(
    ("packet", "first", "masked"),
    [
        (shape(CNA16, CTP, spec.WRITE), 4, {8, 9, 10}),  # CCI, LBF
        (shape(CNA24, RTP, spec.WRITE), 4, {10, 11, 12}),
        (WRITE, 10, {11, 18, 20, 21, 36, 37}),  # ToS, TTL, both checksums
    ],
)
def test_the_icrc_covers_all_but_what_switches_change(packet, first, masked):
    frame = encode_packet(packet)
    for mask in (0x01, 0x80):
        unnoticed = {i for i in range(first, len(frame)) if survives(flipped(frame, i, mask))}
        assert unnoticed == masked


def test_udp_framing_takes_the_ip_identification_as_zero():
    datagram = encode_packet(WRITE, "udp")
    assert len(datagram) == 56
    assert datagram == encode_packet(WRITE)[38:]
    assert datagram[:-4] == encode_packet(WRITE, "bare")
    covered = bytes.fromhex("45ff 0054 0000 4000 ff11 ffff 0a000001 0a000002 c001 12b8 0040 ffff")
    assert datagram[-4:] == zlib.crc32(covered + datagram[:-4]).to_bytes(4, "little")


def test_a_datagram_is_valid_only_between_its_addresses():
    datagram = encode_packet(WRITE, "udp")
    assert decode_packet(datagram, "udp", SOURCE, DESTINATION)["payload"] == b"hello"
    for addresses in [(SOURCE + 1, DESTINATION), (SOURCE, DESTINATION + (1 << 16))]:
        with pytest.raises(ValueError, match="bad ICRC"):
            decode_packet(datagram, "udp", *addresses)


@pytest.mark.parametrize("packet", SAMPLES)
def test_a_truncated_or_lengthened_frame_is_refused(packet):
    frame = encode_packet(packet)
    assert survives(frame)
    assert not any(survives(frame[:size]) for size in range(len(frame)))
    assert not survives(frame + bytes(4))


@pytest.mark.parametrize("opcode", spec.EXTENSIONS)
def test_truncated_headers_are_refused_without_an_icrc(opcode):
    frame = encode_packet(shape(IPV4, RTP, opcode), "bare")
    assert survives(frame, "bare")
    assert not any(survives(frame[:size], "bare") for size in range(len(frame)))


def test_reserved_opcodes_are_refused():
    frame = encode_packet(WRITE | {"payload": bytes(64)}, "bare")
    for opcode in (0x02, 0x16, *range(0x1A, 0x100)):
        assert not survives(frame[:16] + bytes([opcode]) + frame[17:], "bare")
    for opcode in (4, 7, *range(9, 0x80)):
        assert not survives(bytes([opcode]) + frame[1:], "bare")


def test_a_payload_beyond_the_largest_mtu_is_refused():
    assert not survives(encode_packet(WRITE | {"payload": bytes(8196)}, "bare"), "bare")


# These two framings have no ICRC, so the damage reaches every parser.
UNCHECKED = [(encode_packet(p, "bare"), "bare") for p in SAMPLES if p["transport.mode"] != CTP]
UNCHECKED.append((encode_packet(shape(BYPASS, NO_TRANSPORT, spec.WRITE)), "native"))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(UNCHECKED), st.dictionaries(st.integers(0, 99), st.integers(1, 255)))
def test_a_garbled_frame_is_refused_or_parsed_within_its_bytes(sample, damage):
    frame, framing = sample
    for index, mask in damage.items():
        frame = flipped(frame, index % len(frame), mask)
    with contextlib.suppress(ValueError):
        assert decode_packet(frame, framing)["payload"] in frame
