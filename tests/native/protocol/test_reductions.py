"""Write and read with reduce, and write with add: each takes effect once, on any link."""

import random

import numpy as np
import pytest
from support import spec_packets as spec
from support.bench import MS, NS, US
from support.virtual_pair import HOME, RELIABLE_MODES, SCHEMES, UNEVEN_LINKS, finish

import softub
from softub._core import _testing

WRITE_ADD = 0x19
WORDS = 40_000
COUNTER = 8 * WORDS


def words(pair, dtype="u8"):
    return np.frombuffer(pair.memory, dtype, WORDS)


def counter(pair):
    return int.from_bytes(pair.memory[COUNTER : COUNTER + 8], "little")


@pytest.fixture(params=range(24))
def faulty(request, make_pair):
    """A pair and a Jetty, in every mode and retransmission scheme. The faults must happen."""
    seed = request.param
    rng = random.Random(seed)
    pair = make_pair(
        seed=seed,
        tapped=False,
        faults=f"loss=0.08,reorder=0.2,duplicate=0.1,corrupt=0.02,seed={seed}",
        delays=UNEVEN_LINKS if seed >= 12 else [rng.choice([20 * NS, 3 * US])],
        mtu=rng.choice([1024, 4096, 8192]),
        timeout=1000 * MS,
        idle_timeout=10_000 * MS,
        **list(SCHEMES.values())[seed % len(SCHEMES)],
    )
    yield pair, pair.jetty(RELIABLE_MODES[seed % 3]), rng
    assert min(map(pair.total, ("retransmits", "duplicates", "out_of_order"))) > 0


def some_range(rng):
    count = rng.choice([1, 100, 3000, 20_000])
    first = rng.randrange(WORDS - count)
    return slice(first, first + count)


def test_writes_reduce_once_on_a_faulty_link(faulty):
    pair, jetty, rng = faulty
    expected, adds = np.zeros(WORDS, "u8"), 0
    # These find no receive at first, so the writes behind them are refused and come again.
    inbox, target = pair.inbox()
    for n in range(30):
        if n % 10 == 0:
            jetty.post_send(target, b"in the way")
        where = some_range(rng)
        data = np.frombuffer(rng.randbytes(8 * len(expected[where])), "u8")
        add = rng.choice([None, (pair.remote, COUNTER, 1 << n)])
        order = rng.choice(["no", "ro", "so"])
        jetty.post_write(pair.remote, data, 8 * where.start, reduce="sum", add=add, order=order)
        expected[where] += data
        adds += 1 << n if add else 0
    pair.run_until(lambda: pair.total("receiver_not_ready") > 0, step=US)
    for _ in range(3):
        inbox.post_recv(bytearray(16))
    finish(jetty, 33)
    assert np.array_equal(words(pair), expected)
    assert counter(pair) == adds


def test_reads_reduce_once_on_a_faulty_link(faulty):
    pair, jetty, rng = faulty
    pair.memory[:COUNTER] = rng.randbytes(COUNTER)
    out, expected = np.zeros(WORDS, "u8"), np.zeros(WORDS, "u8")
    for _ in range(30):
        where, order = some_range(rng), rng.choice(["no", "ro", "so"])
        jetty.post_read(pair.remote, out[where], 8 * where.start, reduce="sum", order=order)
        expected[where] += words(pair)[where]
    finish(jetty, 30)
    assert np.array_equal(out, expected)


def test_the_add_follows_all_of_its_write(faulty):
    pair, jetty, rng = faulty
    size = 160_000
    data = rng.randbytes(2 * size)
    for turn in range(2):
        part = data[turn * size : (turn + 1) * size]
        jetty.post_write(pair.remote, part, turn * size, add=(pair.remote, COUNTER, 1 << turn))

    def check():
        for turn in range(2):
            part = slice(turn * size, (turn + 1) * size)
            assert not counter(pair) >> turn & 1 or pair.memory[part] == data[part]
        return counter(pair) == 3

    pair.run_until(check, step=US // 2)
    finish(jetty, 2)
    assert counter(pair) == 3


def test_strongly_ordered_floats_are_summed_in_posting_order(faulty):
    pair, jetty, _ = faulty
    parts = np.random.default_rng(0).standard_normal((12, WORDS), "f4")
    expected = np.zeros(WORDS, "f4")
    for part in parts:
        jetty.post_write(pair.remote, part, reduce="sum")
        expected += part
    finish(jetty, len(parts))
    assert np.array_equal(words(pair, "f4"), expected)


def test_what_the_packets_carry(pair):
    jetty = pair.jetty()
    jetty.post_write(pair.remote, np.ones(1500, "f4"), reduce="max", add=(pair.remote, COUNTER, 5))
    finish(jetty)
    first, last = pair.sent("request")
    assert (first.opcode, last.opcode, last["transaction.extra"]) == (spec.WRITE, WRITE_ADD, 5)
    for frame in (first, last):
        # After the RTPH and the BTAH.
        assert _testing.encode_packet(frame.fields, "bare")[24:28] == bytes.fromhex("00 3b 00 00")


@pytest.mark.parametrize(("element", "function"), [(13, 0), (11, 4), (3, 7), (4, 0)])
def test_a_home_refuses_an_undefined_reduction(pair, element, function):
    pair.drop_nth("request", 0)
    jetty = pair.jetty()
    jetty.post_write(pair.remote, np.ones(3, "i4"), reduce="sum")
    pair.run_until(lambda: pair.sent("request"))
    changes = {"transaction.element": element, "transaction.function": function}
    pair.inject(HOME, pair.sent("request")[0].fields | changes)
    assert jetty.wait(timeout=1)[0].status == "rem_unsupported_req"
    assert not words(pair).any()


def test_an_add_needs_the_right_to_atomics(pair):
    jetty, narrow = pair.jetty(), pair.user.import_segment(pair.segment.grant("rw"))
    jetty.post_write(pair.remote, b"data", add=(narrow, COUNTER, 1))
    (done,) = jetty.wait(timeout=1)
    assert isinstance(done.error, softub.AccessDenied)
    assert "does not allow atomics" in str(done.error)
    assert (pair.memory[:4], counter(pair)) == (bytes(4), 0)
