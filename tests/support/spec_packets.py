"""A second packet encoder, made from the specification's tables of offsets and widths.

It shares nothing with the native codec but the names of the fields.
"""

import struct
import zlib

IPV4, CNA16, CNA24, BYPASS = 3, 6, 7, 9
RTP, CTP, UTP, NO_TRANSPORT = range(4)
UTP_DATA, DATA, ACK, ACK_CC, SACK, SACK_CC, CNP = 0, 1, 2, 3, 5, 6, 8

SEND, SEND_IMMEDIATE, WRITE, WRITE_IMMEDIATE, WRITE_NOTIFY, READ = 0, 1, 3, 4, 5, 6
ATOMICS = range(0x07, 0x10)
MANAGEMENT, TAACK, READ_RESPONSE, ATOMIC_RESPONSE = 0x10, 0x11, 0x12, 0x13

# Each header's bytes, and each field as name:offset/bits. A name in capitals is computed.
_TABLE = {
    "LPH": (4, "link", "credit:0/1 ack:1/1 credit_vl:2/4 vl:7/4 CFG:12/4 shortest_only:16/1 "
            "per_packet:17/1 PLENGTH:18/14"),
    "NTH16": (8, "network", "source:0/16 destination:16/16 cci:32/16 lbf:48/8 sl:56/4 "
              "management:60/1 NTH_NLP:61/3"),
    "NTH24": (10, "network", "source:0/24 destination:24/24 cci:48/16 lbf:64/8 sl:72/4 "
              "NTH_NLP:77/3"),
    "IP-NTH": (6, "network", "cci:0/16 npi:23/25"),
    "RTPH": (16, "transport", "last:0/1 TP_OPCODE:1/7 PADDING:10/2 NLP:12/4 source_tpn:16/24 "
             "destination_tpn:40/24 wants_ack:64/1 FAKE:65/1 psn:72/24 response.status:96/3 "
             "response.info:99/5 msn:104/24"),
    "UTPH": (16, "transport", "PADDING:10/2 NLP:12/4"),
    "CTPH": (1, "transport", "CTP_OPCODE:0/2 PADDING:2/2 NLP:4/4"),
    "CETPH": (8, "transport", "congestion:0/64"),
    "CNP": (16, "transport", "congestion:0/64"),
    "SAETPH": (4, "transport", "BITMAP_SIZE:5/3 max_received_psn:8/24"),
    "UPIH32": (4, "entity", "upi:8/24"),
    "UPIH16": (2, "entity", "upi:1/15"),
    "EIDH256": (32, "entity", "source.high:0/64 source.low:64/64 destination.high:128/64 "
                "destination.low:192/64"),
    "EIDH40": (5, "entity", "source.low:0/20 destination.low:20/20"),
    "BTAH": (8, "transaction", "OPCODE:0/8 EE:10/2 TV_EN:12/1 poison:13/1 UD_FLAG:15/1 "
             "tassn:16/16 no_taack:32/1 ordered_completion:33/1 order:34/2 MT_EN:36/1 "
             "solicited:37/1 retry:38/1 wants_context:39/1 exclusive:41/1 requester:42/2 "
             "requester_id:44/20"),
    "compact BTAH": (4, "transaction", "OPCODE:0/8 EE:10/2 TV_EN:12/1 poison:13/1 UD_FLAG:15/1 "
                     "tassn:16/16"),
    "ATAH": (8, "transaction", "OPCODE:0/8 grants_context:12/1 poison:13/1 tassn:16/16 "
             "response.status:32/3 response.info:35/5 requester:42/2 requester_id:44/20"),
    "compact ATAH": (4, "transaction", "OPCODE:0/8 STATUS:10/2 poison:13/1 tassn:16/16"),
    "MAETAH": (16, "transaction", "address:0/64 token_id:68/20 length:96/32"),
    "compact MAETAH": (12, "transaction", "LINE:0/58 SO:60/1 SIZE_CODE:61/3 token_id:76/20"),
    "MTETAH": (4, "transaction", "hint:0/8 TC_TYPE:10/2 target_id:12/20"),
    "TVETAH": (4, "transaction", "token_value:0/32"),
    "OFSTETAH": (4, "transaction", "offset_kib:8/24"),
    "IMMETAH": (16, "transaction", "extra:0/64 extra_token_value:64/32 message_length:96/32"),
    "NTFETAH": (24, "transaction", "notify_address:0/64 notify_token_id:68/20 "
                "extra_token_value:96/32 extra:128/64"),
    "UDETAH": (4, "transaction", "function:8/4"),
    "MGMTETAH": (4, "transaction", "management:0/16 PDU_LENGTH:20/12"),
}  # fmt: skip

# What follows the BTAH or ATAH. A BEETAH is the start of the payload.
EXTENSIONS = {
    SEND: ["MTETAH", "OFSTETAH", "TVETAH"],
    SEND_IMMEDIATE: ["MTETAH", "OFSTETAH", "IMMETAH", "TVETAH"],
    WRITE_IMMEDIATE: ["MTETAH", "MAETAH", "IMMETAH", "TVETAH"],
    WRITE_NOTIFY: ["MAETAH", "NTFETAH", "TVETAH"],
    READ: ["OFSTETAH", "MAETAH", "TVETAH"],
    MANAGEMENT: ["MGMTETAH"],
    TAACK: [],
    READ_RESPONSE: ["OFSTETAH"],
    ATOMIC_RESPONSE: [],
    0x15: ["MAETAH"],
    0x19: ["MAETAH", "NTFETAH", "TVETAH"],
    **{opcode: ["MAETAH", "TVETAH"] for opcode in (WRITE, *ATOMICS, 0x14, 0x17, 0x18)},
}


def _fields_of(header):
    _, group, text = _TABLE[header]
    for entry in text.split():
        name, place = entry.split(":")
        offset, bits = map(int, place.split("/"))
        yield name if name.isupper() else f"{group}.{name}", offset, bits


def _pack(header, values):
    size = _TABLE[header][0]
    number = 0
    for name, offset, bits in _fields_of(header):
        value = values.get(name, 0)
        assert 0 <= value < 1 << bits, name
        number |= value << 8 * size - offset - bits
    return number.to_bytes(size)


def _transaction_headers(packet):
    opcode = packet["transaction.opcode"]
    base = "ATAH" if TAACK <= opcode <= ATOMIC_RESPONSE else "BTAH"
    names = [base, *EXTENSIONS[opcode]]
    if base == "BTAH" and packet.get("transaction.has_function"):
        names.insert(1, "UDETAH")
    if not packet.get("transaction.has_token"):
        names = [name for name in names if name != "TVETAH"]
    if packet["link.cfg"] == BYPASS:
        names = [name for name in names if name != "OFSTETAH"]
        names = [f"compact {name}" if f"compact {name}" in _TABLE else name for name in names]
    return names


def headers(packet):
    """The names of the packet's headers in order, but for IP and UDP."""
    cfg, opcode = packet["link.cfg"], packet["transport.opcode"]
    names = ["LPH", {IPV4: "IP-NTH", CNA24: "NTH24"}.get(cfg, "NTH16")]
    names += {RTP: ["RTPH"], CTP: ["CTPH"], UTP: ["UTPH"]}.get(packet["transport.mode"], [])
    if packet.get("entity.present"):
        names += ["UPIH16", "EIDH40"] if cfg == CNA16 else ["UPIH32", "EIDH256"]
    if opcode in (UTP_DATA, DATA):
        return names + ([] if packet.get("transport.fake") else _transaction_headers(packet))
    after = {ACK_CC: ["CETPH"], SACK: ["SAETPH"], SACK_CC: ["CETPH", "SAETPH"], CNP: ["CNP"]}
    return names + after.get(opcode, [])


def free_fields(packet):
    """The largest value of each field that this shape of packet carries."""
    largest = {
        name: (1 << bits) - 1
        for header in headers(packet)
        for name, _, bits in _fields_of(header)
        if not name.isupper()
    }
    if packet["link.cfg"] == IPV4:
        addresses = dict.fromkeys(["network.source", "network.destination"], (1 << 48) - 1)
        largest |= addresses | {"network.sl": 15}
    if packet["link.cfg"] == BYPASS:
        largest["network.management"] = 0
    for name in largest.keys() & {"transaction.order", "transaction.requester"}:
        largest[name] = 2
    return largest


def plength(size):
    """PLENGTH, by laying the bytes out block by block in CRC mode."""
    blocks, header = 0, 4
    while size > 636 - header:
        blocks, size, header = blocks + 1, size - (636 - header), 2
    block = "h" * header + "d" * size + "crc."
    flits = [block[start : start + 20] for start in range(0, len(block), 20)]
    if "d" in flits[-1]:
        code = flits[-1].count("d") - 1
    else:
        tail = flits[-2].count("d")
        code = tail + 11 if tail <= 16 else tail - 1
    return blocks << 10 | (len(flits) - 1) << 5 | code


def _ip_udp(packet, size, *, masked):
    source, destination = packet.get("network.source", 0), packet.get("network.destination", 0)
    tos, ttl = (0xFF, 0xFF) if masked else (packet.get("network.sl", 0) << 2, 64)
    before = struct.pack(">BBHHHBB", 0x45, tos, 28 + size, 0, 0x4000, ttl, 17)
    after = struct.pack(">II", source >> 16, destination >> 16)
    checksum = 0xFFFF if masked else -sum(struct.unpack(">9H", before + after)) % 0xFFFF
    udp = struct.pack(">4H", source & 0xFFFF, destination & 0xFFFF, 8 + size, 0xFFFF * masked)
    return before + checksum.to_bytes(2) + after + udp


def _computed(packet, names):
    get, payload = packet.get, packet.get("payload", b"")
    upper_size = sum(_TABLE[name][0] for name in names[2:]) + len(payload)
    return {
        "CFG": packet["link.cfg"],
        "NTH_NLP": 2 if packet["transport.mode"] == RTP else 0,
        "TP_OPCODE": packet["transport.opcode"],
        "CTP_OPCODE": packet["transport.opcode"] == CNP,
        "PADDING": 0 if packet["link.cfg"] == BYPASS else -upper_size % 4,
        "NLP": 2 if "UPIH16" in names else "UPIH32" in names,
        "FAKE": get("transport.fake", 0),
        "BITMAP_SIZE": (len(payload) // 8).bit_length() - 1,
        "OPCODE": get("transaction.opcode", 0),
        "EE": 1,
        "TV_EN": get("transaction.has_token", 0),
        "UD_FLAG": "UDETAH" in names,
        "MT_EN": "MTETAH" in names,
        "STATUS": get("transaction.response.status", 0) != 0,
        "LINE": get("transaction.address", 0) >> 6,
        "SO": get("transaction.order") == 2,
        "SIZE_CODE": (get("transaction.length", 64) // 64).bit_length() - 1,
        "TC_TYPE": 2 * get("transaction.to_group", 0),
        "PDU_LENGTH": len(payload),
    }


def encode(packet):
    """The frame from LPH to ICRC."""
    names = headers(packet)
    values = packet | _computed(packet, names)
    upper = b"".join(_pack(name, values) for name in names[2:])
    upper += packet.get("payload", b"") + bytes(values["PADDING"])
    network = _pack(names[1], values)
    if packet["link.cfg"] == IPV4:
        network += _ip_udp(packet, len(upper) + 4, masked=False)
        covered = _ip_udp(packet, len(upper) + 4, masked=True)
    else:
        covered = _pack(names[1], values | {"network.cci": 0xFFFF, "network.lbf": 0xFF})
    if packet["link.cfg"] != BYPASS:
        upper += zlib.crc32(covered + upper).to_bytes(4, "little")
    return _pack("LPH", {**values, "PLENGTH": plength(len(network + upper))}) + network + upper


def shape(cfg, mode, opcode=None, *, transport=None, **transaction):
    """The fields that decide which headers a packet has."""
    default = UTP_DATA if mode == UTP else DATA
    packet = {"link.cfg": cfg, "transport.mode": mode, "transport.opcode": transport or default}
    if mode in (CTP, UTP):
        packet["entity.present"] = 1
    if opcode is not None:
        packet["transaction.opcode"] = opcode
    return packet | {f"transaction.{name}": value for name, value in transaction.items()}
