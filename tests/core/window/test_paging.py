"""Faults, read-ahead, the cap, and pages that others than the CPU touch."""

import errno
import os
import random
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from support.homes import pattern
from support.windows import MIB, PAGE, as_array, mapped

import softub


def test_a_stray_load_fetches_its_page_and_no_more(home, connect):
    window = connect(home.grant()).map()
    assert window.counters()["resident"] == 0
    assert window.buffer[77 * PAGE] == pattern(MIB)[77 * PAGE]
    counters = window.counters()
    assert (counters["faults"], counters["bytes_fetched"], counters["resident"]) == (1, PAGE, PAGE)


@pytest.mark.parametrize("step", [1, -1])
def test_a_scan_is_read_ahead_and_so_are_its_stores(new_home, connect, step):
    home = new_home(8 * MIB)
    window = connect(home.grant()).map()
    firsts = as_array(window)[::PAGE][::step]
    assert firsts.tolist() == list(pattern(8 * MIB)[::PAGE][::step])
    for n in range(len(firsts)):
        firsts[n] = 0
    counters = window.counters()
    assert counters["bytes_fetched"] == 8 * MIB
    assert counters["faults"] < len(firsts) / 20


def resident_pages(window):
    """As the kernel counts them."""
    with open("/proc/self/pagemap", "rb", buffering=0) as page_map:
        entries = os.pread(page_map.fileno(), window.size // PAGE * 8, window.address // PAGE * 8)
    return int((np.frombuffer(entries, np.uint64) >> 63).sum())


@pytest.mark.parametrize("cap", [MIB, pytest.param(16 * MIB, marks=pytest.mark.slow)])
def test_threads_work_through_eight_times_the_cap(new_home, connect, cap):
    home = new_home(8 * cap)
    window = connect(home.grant()).map(max_resident=cap)
    words = as_array(window, np.uint64)

    def add(n):
        # Every page is shared by all four, two of which go backwards.
        mine = words[n::4][:: 1 if n < 2 else -1]
        for part in np.array_split(mine, 64):
            part += n + 1
            assert resident_pages(window) * PAGE <= 2 * cap  # the look is not instantaneous

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(4)))
    assert resident_pages(window) * PAGE <= cap
    expected = np.frombuffer(pattern(8 * cap), np.uint64).reshape(-1, 4) + np.uint64([1, 2, 3, 4])
    assert zlib.crc32(window.buffer) == zlib.crc32(expected)
    window.flush()
    assert home.checksum() == zlib.crc32(expected)
    counters = window.counters()
    assert counters["peak_resident"] <= cap < counters["bytes_evicted"]


def test_many_scans_at_once_keep_to_the_cap(new_home, connect):
    window = connect(new_home(32 * MIB).grant()).map(max_resident=2 * MIB)
    parts = np.split(as_array(window), 32)
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda part: np.add(part, 1, out=part), parts))
    assert window.counters()["peak_resident"] <= 2 * MIB
    assert as_array(window).data == (np.array(pattern(32 * MIB)) + 1).data


@pytest.mark.slow
def test_eviction_races_with_every_other_call(home, new_home, connect):
    remote = connect(home.grant())
    window = remote.map(max_resident=MIB // 4)
    sink = remote._device.import_segment(new_home().grant())
    words = as_array(window, np.uint64).reshape(-1, 4)
    expected = np.frombuffer(pattern(MIB), np.uint64).reshape(-1, 4).copy()

    def work(n):
        rng = random.Random(n)
        for _ in range(120):
            start, count = rng.randrange(len(words) - 2000), rng.randrange(1, 2000)
            rows, span = slice(start, start + count), (32 * start, 32 * count)
            with window.own("write", *span) if rng.random() < 0.3 else nullcontext():
                words[rows, n] += 1
            expected[rows, n] += 1
            rng.choice([window.flush, window.invalidate, window.prefetch])(*span)
            if rng.random() < 0.2:
                sink.write(words[rows])
            assert np.array_equal(words[rows, n], expected[rows, n])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    window.flush()
    assert home.peek() == expected.tobytes()
    assert window.counters()["bytes_evicted"] > MIB


def test_the_least_cap_still_lets_a_copy_within_the_window_finish(home, connect):
    window = connect(home.grant()).map(max_resident=32 * PAGE)
    window.buffer[MIB // 2 + 1 :] = window.buffer[: MIB // 2 - 1]
    window.flush()
    assert home.peek(offset=MIB // 2 + 1) == pattern(MIB)[: MIB // 2 - 1]


def test_an_explicit_window_keeps_to_its_cap(home, connect):
    window = connect(home.grant()).map(kind="explicit", max_resident=MIB // 4)
    with window.own("read", 0, 10):
        for start in range(10, MIB, 50_001):
            with window.own("write", start, min(50_001, MIB - start)):
                as_array(window)[start : start + 50_001] += 1
        assert window.buffer[:10] == pattern(MIB)[:10]
    assert home.peek(offset=10) == (np.array(pattern(MIB)[10:]) + 1).tobytes()
    assert window.counters()["peak_resident"] <= MIB // 4
    for too_much in (window.prefetch, window.own("read").__enter__):
        with pytest.raises(softub.LimitReached, match="max_resident is 262144"):
            too_much()


def test_system_calls_need_their_pages_prefetched(home, connect, tmp_path):
    window = connect(home.grant()).map()
    with open(tmp_path / "file", "w+b", buffering=0) as file:
        with pytest.raises(OSError, match=os.strerror(errno.EFAULT)):
            file.write(window.buffer)
        window.prefetch(0, MIB // 2)
        assert file.write(window.buffer[: MIB // 2]) == MIB // 2
        file.seek(0)
        window.prefetch(MIB // 2, write=True)
        assert file.readinto(window.buffer[MIB // 2 :]) == MIB // 2
    window.flush()
    assert home.peek() == 2 * bytes(pattern(MIB)[: MIB // 2])


@pytest.mark.parametrize(
    ("path", "memory"), [("wire", "alloc"), ("direct", "alloc"), ("direct", "register")]
)
@pytest.mark.parametrize("size", [100, 200_000])
def test_requests_use_a_cache_of_their_own_device(
    new_home, home, connect, cache_kind, path, memory, size
):
    """A fault here, under the device's lock, would never be served."""
    remote = connect(home.grant(), path=path)
    window, device = remote.map(kind=cache_kind), remote._device
    other = new_home(MIB, memory, seed=1)
    third, jetty = device.import_segment(other.grant()), device.create_jetty()
    part = [window.buffer[n * MIB // 4 + 1 :][:size] for n in range(4)]
    before = [pattern(MIB)[n * MIB // 4 + 1 :][:size] for n in range(4)]

    third.write(part[0])
    jetty.post_write(third, [part[1]], size)
    assert jetty.wait()[0].ok
    assert other.peek(2 * size) == bytes(before[0]) + before[1]
    third.read_into(part[2])
    jetty.post_recv(part[3])
    other.jetty.post_send(other.device.import_jetty(jetty.grant()), b"message")
    assert jetty.wait()[0].ok
    window.flush()
    assert home.peek(size, MIB // 2 + 1) == before[0]
    assert home.peek(7, 3 * MIB // 4 + 1) == b"message"


@pytest.mark.parametrize("coherent", [True, False])
def test_a_posted_buffer_outlasts_eviction_flush_and_invalidate(home, connect, coherent):
    remote = connect(home.grant())
    window = mapped(remote, max_resident=MIB // 8, coherent=coherent)
    jetty = remote._device.create_jetty()
    jetty.post_recv(window.buffer[:7])
    assert window.buffer == pattern(MIB)
    window.flush()
    home.poke(b"!", 7)
    window.invalidate()
    home.jetty.post_send(home.device.import_jetty(jetty.grant()), b"message")
    assert jetty.wait()[0].ok
    window.flush()
    assert home.peek(8) == window.buffer[:8] == b"message!"
    if coherent:
        remote.write(window.buffer[: MIB // 2], MIB // 2)
        assert home.peek(offset=MIB // 2) == home.peek(MIB // 2)
        assert window.counters()["peak_resident"] <= MIB // 8
    else:
        with pytest.raises(softub.LimitReached, match="max_resident"):
            remote.write(window.buffer)


def test_a_cache_cannot_be_registered(home, connect, cache_kind):
    window = mapped(connect(home.grant()), kind=cache_kind)
    with pytest.raises(ValueError, match="cannot register a cached window"):
        home.device.register(as_array(window)[100:200])
