"""Real tshark on packets from the independent encoder, whole, cut and damaged."""

import random
from ipaddress import IPv6Address

import pytest
from support import spec_packets as spec
from support.captures import NATIVE, RAW_IP, decode, needs_tshark, write_pcap
from support.spec_packets import BYPASS, CNA16, CNA24, CTP, IPV4, NO_TRANSPORT, RTP, UTP, shape

pytestmark = needs_tshark

BAD, GOOD, UNVERIFIED = range(3)
# The dissector's name for each of the encoder's fields. The header decides between alternatives.
_NAMES = {
    "link": "credit=lph.crd ack=lph.ack credit_vl=lph.crd_vl vl=lph.vl cfg=lph.cfg "
    "shortest_only=lph.shortest per_packet=lph.per_packet",
    "network": "source=nth.src destination=nth.dst cci=nth.cci lbf=nth.lbf sl=nth.sl "
    "management=nth.mgmt npi=nth.npi",
    "transport": "last=tp.last source_tpn=tp.src destination_tpn=tp.dst wants_ack=tp.wants_ack "
    "psn=tp.psn response.status=tp.status response.info=tp.info msn=tp.msn fake=tp.fake "
    "congestion=cetph.value max_received_psn=saetph.max_psn",
    "entity": "upi=upih.upi source.low=eidh.short_src destination.low=eidh.short_dst",
    "transaction": "opcode=ta.opcode poison=ta.poison tassn=ta.tassn no_taack=ta.no_taack "
    "ordered_completion=ta.ordered_completion order=ta.order solicited=ta.solicited "
    "retry=ta.retry wants_context=ta.alloc exclusive=ta.exclusive requester=ta.rc_type "
    "requester_id=ta.rc_id grants_context=ta.sv response.status=ta.status response.info=ta.info "
    "address=maetah.address token_id=maetah.token_id length=maetah.length hint=mtetah.hint "
    "target_id=mtetah.jetty token_value=tvetah.token offset_kib=ofstetah.kib "
    "extra=X.data extra_token_value=X.token message_length=immetah.length "
    "notify_address=ntfetah.address notify_token_id=ntfetah.token_id function=udetah.function",
}
NAMES = {
    f"{group}.{entry.partition('=')[0]}": f"ub.{entry.partition('=')[2]}"
    for group, text in _NAMES.items()
    for entry in text.split()
}


def shapes():
    for cfg, mode in [(IPV4, RTP), (IPV4, UTP), (CNA16, CTP), (CNA24, CTP), (CNA24, RTP)]:
        for opcode, extensions in spec.EXTENSIONS.items():
            packet = shape(cfg, mode, opcode) | {"payload": b"abcdefghi"}
            yield packet
            if "TVETAH" in extensions:
                yield packet | {"transaction.has_token": 1, "transaction.has_function": 1}
    for cfg in (IPV4, CNA24):
        yield shape(cfg, RTP, spec.WRITE) | {"entity.present": 1, "payload": bytes(700)}
        yield shape(cfg, RTP) | {"transport.fake": 1}
        for opcode in (spec.ACK, spec.ACK_CC, spec.CNP):
            yield shape(cfg, RTP, transport=opcode)
        for opcode, size in [(spec.SACK, 8), (spec.SACK_CC, 128)]:
            yield shape(cfg, RTP, transport=opcode) | {"payload": bytes(range(size))}
    for cfg in (CNA16, CNA24):
        yield shape(cfg, CTP, transport=spec.CNP)
    for opcode in (spec.WRITE, spec.READ, 0x07, 0x14, 0x15, 0x17, 0x18):
        where = {"address": 0xFEDC_BA98_7654_3240, "length": 512, "has_token": opcode != 0x15}
        yield shape(BYPASS, NO_TRANSPORT, opcode, **where) | {"payload": b"abcdefghi"}
    for opcode in (spec.TAACK, spec.READ_RESPONSE, spec.ATOMIC_RESPONSE):
        yield shape(BYPASS, NO_TRANSPORT, opcode)


def filled(packet, rng):
    return {name: rng.randint(0, most) for name, most in spec.free_fields(packet).items()} | packet


def expected_fields(packet):
    headers, expected = spec.headers(packet), {}
    carried = spec.free_fields(packet).keys() | NAMES.keys()
    values = {name: value for name, value in packet.items() if name in carried}
    if "EIDH256" in headers:
        for end, name in [("source", "src"), ("destination", "dst")]:
            high, low = (values.pop(f"entity.{end}.{half}") for half in ("high", "low"))
            expected[f"ub.eidh.{name}"] = str(IPv6Address(high << 64 | low))
    if "IP-NTH" in headers:
        expected["udp.srcport"] = values.pop("network.source") & 0xFFFF
        del values["network.destination"], values["network.sl"]
    if "MGMTETAH" in headers:
        word = values.pop("transaction.management")
        parts = {"sub_code": word >> 12, "code": word >> 9 & 7, "response": word >> 8 & 1}
        expected |= {f"ub.mgmtetah.{name}": value for name, value in parts.items()}
        expected["ub.mgmtetah.status"] = word & 0xFF
    extra = "immetah" if "IMMETAH" in headers else "ntfetah"
    expected |= {NAMES[name].replace("X", extra): value for name, value in values.items()}

    payload = packet.get("payload", b"")
    if "SAETPH" in headers:
        expected["ub.saetph.bitmap"] = payload
    elif packet.get("transaction.opcode") in (0x14, 0x18):
        expected |= {"ub.beetah": payload[:1], "ub.payload": payload[1:]}
    elif payload:
        expected["ub.payload"] = payload
    return expected | ({} if packet["link.cfg"] == BYPASS else {"ub.icrc.status": GOOD})


@pytest.fixture(scope="module")
def packets():
    rng = random.Random(0)
    return [filled(packet, rng) for packet in shapes() for _ in range(4)]


def test_every_field_of_every_shape(packets, tmp_path):
    expected = [expected_fields(packet) for packet in packets]
    names = {name for fields in expected for name in fields}
    assert names >= {name for name in NAMES.values() if "X" not in name}
    path = write_pcap(tmp_path / "whole.pcap", NATIVE, map(spec.encode, packets))
    rows = decode(path, [*names, "ub.malformed"])
    for fields, row in zip(expected, rows, strict=True):
        assert {name: row.get(name) for name in fields} == fields, row["info"]
        assert "ub.malformed" not in row, row["info"]


def test_the_icrc_covers_all_but_what_switches_change(tmp_path):
    rng = random.Random(1)
    frame = spec.encode(filled(shape(CNA24, RTP, spec.WRITE) | {"payload": b"data"}, rng))
    # Past the NLP, whose damage would make it another kind of packet.
    offsets = [offset for offset in range(4, len(frame)) if offset not in (13, 15)]
    flipped = [frame[:at] + bytes([frame[at] ^ 0x10]) + frame[at + 1 :] for at in offsets]
    rows = decode(write_pcap(tmp_path / "flipped.pcap", NATIVE, flipped), ["ub.icrc.status"])
    assert [row["ub.icrc.status"] for row in rows] == [
        GOOD if offset in (10, 11, 12) else BAD for offset in offsets
    ]
    assert "[bad ICRC]" in rows[-1]["info"]


@pytest.mark.parametrize("link_type", [NATIVE, RAW_IP])
def test_no_cut_or_damaged_packet_is_a_lua_error(packets, tmp_path, link_type):
    rng = random.Random(2)
    chosen = packets[::4]
    if link_type == RAW_IP:
        on_our_port = {"network.destination": 4792, "network.source": 50000}
        frames = [spec.encode(p | on_our_port)[10:] for p in chosen if p["link.cfg"] == IPV4]
        frames += [frames[0][:28] + start + frames[0][30:] for start in (b"\x7f\1", b"\1\3")]
    else:
        frames = [*map(spec.encode, chosen), bytes.fromhex("060024") + bytes(37)]
        frames.append(bytes.fromhex("00060000 0000000000000009 7fff000000110200") + bytes(40))
    damaged = []
    for frame in frames:
        for size in rng.sample(range(min(len(frame), 140)), 12):
            damaged += [frame[:size], (frame[:size], len(frame))]
        for _ in range(12):
            at = rng.randrange(min(len(frame), 90))
            damaged.append(frame[:at] + rng.randbytes(1) + frame[at + 1 :])
    for frame in frames[-2:]:
        damaged += [(frame[:size], n) for size in range(len(frame)) for n in (size, len(frame))]
    path = write_pcap(tmp_path / "damaged.pcap", link_type, damaged)
    rows = decode(path, ["ub.malformed", "ub.cut", "ub.bad_icrc"])
    assert len(rows) == len(damaged)
    for problem in ("ub.cut", "ub.bad_icrc", "ub.malformed"):
        assert any(problem in row for row in rows), problem


def test_ordinary_ip_goes_to_the_ip_dissectors(tmp_path):
    ping = bytes.fromhex("4500001c 00000000 4001f6dd c0000201 c0000202 0800f7ff 00000000")
    ping6 = bytes.fromhex("60000000 00083a40") + bytes(15) + b"\1" + bytes(15) + b"\2"
    ping6 += bytes.fromhex("80007fba 00000000")
    frames = [bytes([0, cfg, 0, 0]) + (5).to_bytes(6) + ip for cfg, ip in [(3, ping), (4, ping6)]]
    path = write_pcap(tmp_path / "ip.pcap", NATIVE, frames)
    first, second = decode(path, ["ub.nth.npi", "ip.dst", "icmp.type", "icmpv6.type"])
    assert (first["ub.nth.npi"], first["ip.dst"], first["icmp.type"]) == (5, "192.0.2.2", 8)
    assert (second["ub.nth.npi"], second["icmpv6.type"]) == (5, 128)


def test_other_udp_is_not_taken_for_ub(tmp_path):
    rng = random.Random(3)
    ends = {"network.source": 50001, "network.destination": 50002}
    frame = spec.encode(shape(IPV4, RTP, spec.WRITE) | ends | {"payload": bytes(40)})[10:]
    others = [frame[:28] + rng.randbytes(len(frame) - 28) for _ in range(2000)]
    others += [frame[:28] + bytes(len(frame) - 28), frame[:-1] + bytes([frame[-1] ^ 1])]
    path = write_pcap(tmp_path / "other.pcap", RAW_IP, [*others, frame])
    assert [row["frame.number"] for row in decode(path, ["frame.number"], "ub")] == [2003]
