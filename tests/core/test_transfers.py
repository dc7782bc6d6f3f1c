"""Bytes arrive whole, and only where they were sent, while the Home sleeps."""

import time
import zlib

import pytest
from support.homes import Home, pattern
from support.processes import MAX_WAIT, wait_until

import softub

KIB, MIB = 1 << 10, 1 << 20
# Around a word, a cache line, each MTU, a transaction's segment and a direct copy's chunk.
EDGES = (1, 8, 64, KIB, 4 * KIB, 8 * KIB, 16 * KIB, 64 * KIB, MIB, 4 * MIB)
SIZES = sorted({edge + step for edge in EDGES for step in (-1, 0, 1)})
GUARD = b"\xa5" * 128


def test_every_size_at_odd_alignments(spawn, device, memory):
    home = spawn().make(Home, memory, 5 * MIB)
    remote = device.import_segment(home.grant())
    for size in SIZES:
        for shift, offset in ((0, 4096), (1, 4096 + 3), (7, 8191)):
            data = pattern(size + shift, seed=size + shift)[shift:]
            home.poke(GUARD, offset - len(GUARD))
            home.poke(GUARD, offset + size)

            remote.write(data, offset)

            expected = zlib.crc32(GUARD + data + GUARD)
            assert home.checksum(size + 2 * len(GUARD), offset - len(GUARD)) == expected, size
            out = bytearray(GUARD + bytes(size + shift) + GUARD)
            remote.read_into(memoryview(out)[len(GUARD) + shift : -len(GUARD)], offset)
            assert zlib.crc32(out) == zlib.crc32(GUARD + bytes(shift) + data + GUARD), size
            assert zlib.crc32(remote.read(size, offset)) == zlib.crc32(data), size


@pytest.mark.parametrize("size", [16 * MIB + 5, 256 * MIB])
def test_large_transfers(spawn, device, memory, size):
    home = spawn().make(Home, memory, size + 16)
    remote = device.import_segment(home.grant())
    data = pattern(size + 1)[1:]
    expected = zlib.crc32(data)

    remote.write(data, 13)

    assert home.checksum(size, 13) == expected
    assert home.peek(13) + home.peek(3, size + 13) == bytes(16)
    data[:] = bytes(size)
    remote.read_into(data, 13)
    assert zlib.crc32(data) == expected


def test_both_ends_of_a_segment_are_reachable(home, remote):
    remote.write(b"a")
    remote.write(b"z", remote.size - 1)
    remote.write(b"", remote.size)
    assert remote.read(0, remote.size) == b""
    assert home.peek() == b"a" + bytes(remote.size - 2) + b"z"


def test_a_device_reaches_its_own_memory(device, path):
    segment = device.alloc(MIB)
    remote = device.import_segment(segment.grant())
    remote.write(pattern(MIB))
    assert remote.path == path
    assert segment.buffer == pattern(MIB)


class Spinner(Home):
    def count_torn(self, size, rounds):
        """Spin on the last byte, check the rest at once, and show the round in the byte after."""
        torn = 0
        deadline = time.monotonic() + MAX_WAIT
        for value in range(1, rounds + 1):
            while self.buffer[size - 1] != value:
                assert time.monotonic() < deadline
            seen = bytes(self.buffer[:size])
            torn += seen.count(value) != size
            self.buffer[size] = value
        return torn


@pytest.mark.parametrize(
    ("path", "size", "faults"),
    [
        ("direct", 4099, None),
        ("direct", 300_001, None),
        ("direct", 16 * MIB + 3, None),
        ("wire", 300_001, None),
        ("wire", 300_001, "loss=0.05,reorder=0.3,seed=1"),
    ],
)
def test_the_last_byte_lands_last(spawn, memory, path, size, faults):
    home = spawn().make(Spinner, memory, size + 1)
    rounds = 20 if size < MIB else 3
    with softub.open(path=path, faults=faults, timeout=MAX_WAIT) as device:
        remote = device.import_segment(home.grant())
        home.start("count_torn", size, rounds)
        for value in range(1, rounds + 1):
            remote.write(bytes([value]) * size)
            wait_until(lambda value=value: remote.read(1, size)[0] == value)
    assert home.process.result() == 0
