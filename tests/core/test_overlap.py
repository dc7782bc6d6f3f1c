"""A buffer that is the very memory that its request names is refused, and nothing moves."""

import asyncio

import numpy as np
import pytest
from support.homes import Home, pattern

import softub

SIZE = 1 << 20
DATA = bytes(pattern(SIZE))


def check_refused(remote, jetty, view):
    """`view` shows the memory of `remote`."""
    half = SIZE // 2
    for call in (
        lambda: remote.write(view[:half], 100),
        lambda: remote.write(view[:16], 15),
        lambda: remote.write([b"head", view[:8]]),
        lambda: remote.read_into(view[100:half]),
        lambda: remote.write_reduce(np.frombuffer(view, np.int32, 64), 4),
        lambda: asyncio.run(remote.write_async(view[:half], 100)),
        lambda: jetty.post_write(remote, view[:half], 100),
        lambda: jetty.post_read(remote, view[100:half]),
        lambda: remote.write_many([(half, b"first"), (100, view[:1000])]),
        lambda: remote.write_many([(0, view[half:]), (half, view[:half])]),
        lambda: remote.read_many([(0, view[100:half])]),
    ):
        with pytest.raises(ValueError, match="use a separate buffer"):
            call()
    assert jetty.poll() == []
    assert view == DATA

    remote.write(view)
    remote.write(view[:half], half)
    remote.write_many([(16, view[:16])])
    assert view == DATA[:16] * 2 + DATA[32:half] + DATA[:half]


def test_in_the_process_of_the_home(device, jetty, memory):
    segment = device.alloc(SIZE) if memory == "alloc" else device.register(bytearray(SIZE))
    segment.buffer[:] = DATA
    check_refused(device.import_segment(segment.grant()), jetty, segment.buffer)


def test_through_a_shared_window(spawn, device, jetty):
    home = spawn().make(Home, "alloc")
    home.poke(DATA)
    with softub.open() as other, other.import_segment(home.grant()).map(kind="shared") as window:
        check_refused(device.import_segment(home.grant()), jetty, window.buffer)


def test_a_window_on_another_home_is_an_ordinary_buffer(spawn, device):
    first, second = spawn().make(Home, "alloc"), spawn().make(Home, "alloc")
    first.poke(DATA)
    with softub.open() as other, other.import_segment(first.grant()).map(kind="shared") as window:
        device.import_segment(second.grant()).write(window.buffer[:-100], 100)
    assert second.peek() == bytes(100) + DATA[:-100]
