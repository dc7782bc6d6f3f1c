"""Reading captures: strictly, by the pcapng specification, and with real tshark."""

import json
import os
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

import softub

DISSECTOR = Path(softub.__file__).with_name("_capture") / "softub.lua"
INBOUND, OUTBOUND = 1, 2
RAW_IP, NATIVE = 101, 147

needs_tshark = pytest.mark.skipif(
    not os.environ.get("SOFTUB_TEST_TSHARK"), reason="`make test-wireshark` runs it"
)


@dataclass
class Packet:
    interface: str
    flags: int
    nanoseconds: int
    size: int
    bytes: bytes


def _options(data):
    found = {}
    while True:
        code, size = struct.unpack_from("<HH", data)
        if code == 0:
            assert len(data) == 4
            return found
        found[code], data = data[4 : 4 + size], data[4 + size + -size % 4 :]


class Pcapng:
    def __init__(self, path):
        self.interfaces, self.packets, self.dropped = [], [], {}
        data, at = Path(path).read_bytes(), 0
        assert data[:4] + data[8:16] == bytes.fromhex("0a0d0d0a 4d3c2b1a 01000000")
        while at < len(data):
            kind, size = struct.unpack_from("<II", data, at)
            assert data[at + size - 4 : at + size] == data[at + 4 : at + 8]
            self._take(kind, data[at + 8 : at + size - 4])
            at += size

    def _take(self, kind, body):
        if kind == 1:
            self.interfaces.append(_options(body[8:])[2].decode())
        elif kind == 5:
            name = self.interfaces[int.from_bytes(body[:4], "little")]
            self.dropped[name] = int.from_bytes(_options(body[12:])[7], "little")
        elif kind == 6:
            number, high, low, kept, size = struct.unpack_from("<5I", body)
            flags = int.from_bytes(_options(body[20 + kept + -kept % 4 :])[2], "little")
            head = self.interfaces[number], flags, high << 32 | low, size
            self.packets.append(Packet(*head, body[20 : 20 + kept]))

    def on(self, interface, direction):
        return [p for p in self.packets if (p.interface, p.flags & 3) == (interface, direction)]


def write_pcap(path, link_type, packets):
    """Each packet is its bytes, or those and the size that it had."""
    records = [each if isinstance(each, tuple) else (each, len(each)) for each in packets]
    path.write_bytes(
        struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, link_type)
        + b"".join(struct.pack("<4I", 0, 0, len(data), size) + data for data, size in records)
    )
    return path


def tshark(path, *options, load=True, **run):
    # A device's port may by chance be one that another dissector has registered.
    command = ["tshark", "-n", "-o", "udp.try_heuristic_first:TRUE", "-r", path, *options]
    command += ["-X", f"lua_script:{DISSECTOR}"] * load
    # Plugins in the user's own folder stay out of it.
    run.setdefault("env", os.environ | {"HOME": str(Path(path).parent)})
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, **run)
    assert done.returncode == 0, done.stderr
    assert "Lua" not in done.stderr, done.stderr
    return done.stdout


def decode(path, fields, where="frame"):
    """For each packet, those of `fields` that it has, and "info". Numbers become int."""
    names = [*dict.fromkeys(fields), "_ws.col.Info", "_ws.lua.error"]
    options = [word for name in names for word in ("-e", name)]
    rows = []
    for packet in json.loads(tshark(path, "-T", "json", "-Y", where, *options)):
        layers = {name.lower(): values for name, values in packet["_source"]["layers"].items()}
        assert "_ws.lua.error" not in layers, layers
        row = {"info": layers.pop("_ws.col.info", [""])[0]}
        for name, values in layers.items():
            values = [_value(name, text) for text in values]
            row[name] = values[0] if len(values) == 1 else values
        rows.append(row)
    return rows


def _value(name, text):
    if name in ("ub.payload", "ub.beetah", "ub.saetph.bitmap"):
        return bytes.fromhex(text.replace(":", ""))
    try:
        return int(text, 0)
    except ValueError:
        return text
