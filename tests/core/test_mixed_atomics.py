"""Atomics of different widths, and reductions, are atomic with each other from every side."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import MAX_WAIT, wait_until

import softub

STOP = 128
ROUNDS = 1000


def add_until_told(ticket, offset):
    """Return how often it added 1, as a CPU atomic where it could."""
    with softub.open() as device:
        remote, count = device.import_segment(ticket), 0
        while not any(remote.read(1, STOP)):
            for _ in range(1000):
                remote.fetch_add(offset, 1)
            count += 1000
        return count


def start_adders(spawn, segment, offsets):
    adders = [spawn() for _ in offsets]
    for adder, offset in zip(adders, offsets, strict=True):
        adder.start(add_until_told, str(segment.grant()), offset)
        wait_until(lambda offset=offset: segment.buffer.cast("Q")[offset // 8])
    return adders


def ones(width):
    """1 in each 8 bytes."""
    return sum(1 << bit for bit in range(0, 8 * width, 64))


def add_by_swapping(remote, width):
    seen = 0
    while seen != (
        seen := remote.atomic("compare_swap", 0, seen + ones(width), expected=seen, width=width)
    ):
        pass


def add_with_a_write(remote, _):
    with remote._device.create_jetty(depth=1) as jetty:
        jetty.post_write(remote, b"x", 256, add=(remote, 0, 1))
        assert jetty.wait()[0].ok


WAYS = {
    "add": lambda remote, width: remote.atomic("add", 0, ones(width), width=width),
    "swap": add_by_swapping,
    "reduce": lambda remote, width: remote.write_reduce(np.ones(width // 8, np.int64)),
    "write with add": add_with_a_write,
}


@pytest.mark.parametrize("through", ["its device", "another device"])
@pytest.mark.parametrize(
    ("way", "width"), [("add", 16), ("add", 64), ("reduce", 64), ("write with add", 8)]
)
def test_no_add_of_a_direct_user_is_lost(spawn, device, way, width, through):
    with softub.open() as home, softub.open() as second:
        segment = home.alloc(4096)
        served = segment if through == "its device" else second.register(segment.buffer)
        remote = device.import_segment(served.grant())
        (adder,) = start_adders(spawn, segment, [0])
        for _ in range(ROUNDS):
            WAYS[way](remote, width)
        segment.buffer[STOP] = 1
        expected = [ROUNDS + adder.result()] + [ROUNDS] * (width // 8 - 1)
        assert segment.buffer.cast("Q")[: width // 8].tolist() == expected


def test_devices_that_serve_one_memory_take_turns(device):
    words = np.frombuffer(device.alloc(4096).buffer, np.uint64)

    def work(way):
        with softub.open() as home, softub.open() as user:
            remote = user.import_segment(home.register(words).grant())
            for _ in range(ROUNDS):
                WAYS[way](remote, 64)

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, ["add", "swap", "swap", "reduce"]))
    assert words[:8].tolist() == [4 * ROUNDS] * 8


def test_a_wide_swap_takes_each_add_once(spawn, device):
    with softub.open() as home:
        segment = home.alloc(4096)
        remote, taken = device.import_segment(segment.grant()), np.zeros(4, np.uint64)
        adders = start_adders(spawn, segment, [0, 24])
        for _ in range(ROUNDS):
            seen = remote.atomic("swap", 0, 0, width=32)
            if remote.atomic("compare_swap", 0, ones(32), expected=0, width=32) == 0:
                taken -= np.uint64(1)
            taken += np.frombuffer(seen.to_bytes(32, "little"), np.uint64)
        segment.buffer[STOP] = 1
        first, last = (adder.result() for adder in adders)
        assert (taken + np.frombuffer(segment.buffer, np.uint64, 4)).tolist() == [first, 0, 0, last]


def test_a_user_that_is_stopped_or_killed_holds_nothing_up(spawn):
    with softub.open() as home, softub.open(timeout=MAX_WAIT / 2) as device:
        segment = home.alloc(4096)
        remote, words = device.import_segment(segment.grant()), segment.buffer.cast("Q")
        adder, victim = start_adders(spawn, segment, [0, 64])
        victim.stop()
        victim.kill()
        # About one stop in four finds it between the gate and its instruction.
        for _ in range(40):
            adder.stop()
            for way in ("add", "swap", "reduce"):
                WAYS[way](remote, 64)
            before = words[0]
            adder.resume()
            wait_until(lambda before=before: words[0] > before + 1000)
        segment.buffer[STOP] = 1
        assert words[:8].tolist()[1:] == [120] * 7
        assert adder.result() + 120 == words[0]
