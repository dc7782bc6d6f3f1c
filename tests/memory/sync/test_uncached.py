import random
from contextlib import ExitStack

import numpy as np
import pytest
from support.homes import pattern
from support.managed import CLOS

import softub
import softub.fabric
import softub.sim
from softub.memory import Lock


@pytest.fixture(params=["direct", "wire", "virtual", pytest.param("live", marks=pytest.mark.slow)])
def pair(request):
    with ExitStack() as stack:
        if request.param in ("direct", "wire"):
            yield [stack.enter_context(softub.open(path=request.param)) for _ in range(2)]
            return
        start = softub.sim.start if request.param == "virtual" else softub.fabric.start
        fabric = stack.enter_context(start(CLOS))
        yield [stack.enter_context(fabric.open(node)) for node in ("host0", "host3")]


def test_any_access_within_a_ticket_that_starts_and_ends_inside_lines(pair):
    user, home = pair
    size, rng = 10_000, random.Random(1)
    segment = home.alloc(size + 100)
    segment.buffer[:] = model = bytearray(pattern(size + 100))
    lines = user.import_segment(segment.grant(offset=13, nbytes=size)).uncached
    spans = [(0, 1), (size - 1, 1), (0, size), (51, 64), (5, 0), (size, 0)]
    spans += [(rng.randrange(size - 300), rng.randrange(rng.choice([9, 300]))) for _ in range(60)]
    for offset, nbytes in spans:
        assert lines.read(nbytes, offset) == model[13 + offset :][:nbytes]
        model[13 + offset : 13 + offset + nbytes] = data = rng.randbytes(nbytes)
        lines.write(data, offset)
        assert segment.buffer == model
    with pytest.raises(softub.AccessDenied, match="outside"):
        lines.write(b"xx", size - 1)


def test_atomics_do_what_ordinary_ones_do(pair):
    user, home = pair
    segment, rng = home.alloc(256), random.Random(2)
    segment.buffer[:] = 2 * bytes(pattern(128))
    remote = user.import_segment(segment.grant())
    for width in (1, 2, 4, 8, 16, 32, 64):
        for op in (
            "add",
            "sub",
            "and",
            "or",
            "xor",
            "clear",
            "swap",
            "max",
            "umin",
            "compare_swap",
        ):
            offset, value = rng.randrange(0, 128, width), rng.getrandbits(8 * width)
            old = int.from_bytes(segment.buffer[offset : offset + width], "little")
            more = {"width": width, "expected": old if op == "compare_swap" else None}
            assert remote.uncached.atomic(op, offset, value, **more) == old
            remote.atomic(op, 128 + offset, value, **more)
            assert segment.buffer[:128] == segment.buffer[128:]


def test_the_home_checks_rights_and_tokens(pair):
    user, home = pair
    segment = home.alloc(64)
    ticket = segment.grant("r")
    lines = user.import_segment(ticket).uncached
    for refused in (lambda: lines.write(b"x", 3), lambda: lines.fetch_add(8, 1)):
        with pytest.raises(softub.AccessDenied):
            refused()
    assert lines.read(16) == bytes(16)
    segment.revoke(ticket)
    with pytest.raises(softub.AccessDenied):
        lines.read(1, 3)


def test_a_links_counters_show_compact_headers_and_no_acks(fabric, user):
    remote = user()

    def cost(access):
        def totals():
            fabric.sleep(1e-3)
            found = [fabric.counters(host) for host in ("host0", "host3")]
            return np.array([[each["packets_sent"], each["bytes_sent"]] for each in found])

        access()
        before = totals()
        access()
        return (totals() - before).tolist()

    def one_each_way(more_in_request, more_in_answer):
        # LPH, NTH16, BTAH, MAETAH, TVETAH and BCRC; and LPH, NTH16, ATAH and BCRC. In whole flits.
        return [[1, -(-size // 20) * 20] for size in (36 + more_in_request, 20 + more_in_answer)]

    lines, udetah, beetah = remote.uncached, 4, 8
    assert cost(lambda: lines.read(64)) == one_each_way(0, 64)
    assert cost(lambda: lines.read(4, 8)) == one_each_way(udetah, 64)
    assert cost(lambda: lines.write(b"abc", 9)) == one_each_way(beetah + 64, 0)
    assert cost(lambda: lines.fetch_add(8, 1)) == one_each_way(udetah + 16, 8)
    assert cost(lambda: remote.fetch_add(8, 1))[0][1] > 100


def test_a_window_sees_its_own_cached_and_uncached_accesses_in_order(pair):
    user, home = pair
    segment = home.alloc(3 * 4096)
    remote = user.import_segment(segment.grant())
    with remote.map(4096, kind="explicit") as window, window.own("write"):
        window.buffer[8] = 5
        window.buffer[100] = 1
        assert window.uncached.fetch_add(8, 2) == 5
        window.uncached.write(b"abc", 4095)
        assert (window.buffer[8], window.buffer[100], window.buffer[4095:4098]) == (7, 1, b"abc")
        assert (segment.buffer[4096 + 8], segment.buffer[4096 + 100]) == (7, 0)
        segment.buffer[4096 + 200] = 9
        assert window.uncached.read(1, 200) == b"\x09"
        with pytest.raises(ValueError, match="the window has 8,192"):
            window.uncached.read(2, 8191)


def test_a_window_gathers_and_scatters_lists_as_a_segment_does(pair):
    user, home = pair
    segment = home.alloc(4096)
    with user.import_segment(segment.grant()).map(kind="explicit") as window:
        window.uncached.write([b"ab", b"", b"cde"], 3)
        head, tail = bytearray(1), bytearray(4)
        window.uncached.read_into([head, tail], 3)
        assert (head, tail) == (b"a", b"bcde")
        with pytest.raises(ValueError, match="the window has 4,096"):
            window.uncached.write([b"x", b"y"], 4095)
        assert segment.buffer[4095] == 0


def test_a_lock_can_use_it(user):
    lock = Lock(user().uncached)
    with lock, pytest.raises(softub.Timeout):
        Lock(user(1).uncached).acquire(3 * lock.lease)
