"""Many reads, writes and atomics in one call."""

import itertools
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import managed
from support.homes import Home, pattern
from support.processes import MAX_WAIT, wait_until
from support.users import User

import softub
from softub._core import AddressRanges, Plan, _executor, execute, opcodes, plan_of

MIB = 1 << 20
FETCH_ADD, *_ = opcodes.encode_atomic("add", 0, 0, 0, None, 8)
LOSSY = "loss=0.05,reorder=0.1,duplicate=0.05,seed=1"
# More than a peer has in flight, and than a system call takes.
MANY = 10_000


def spread(count, size=8, stride=64):
    """Pieces that do not touch, so that each is a request."""
    data = pattern(count * size, seed=count)
    return [(n * stride, bytes(data[n * size : (n + 1) * size])) for n in range(count)]


def applied(pieces, model):
    for offset, data in pieces:
        data = b"".join(data) if isinstance(data, list) else bytes(data)
        model[offset : offset + len(data)] = data
    return model


def read_back(remote, pieces):
    outs = [(offset, bytearray(len(data))) for offset, data in pieces]
    remote.read_many(outs)
    return outs


def additions(offsets):
    """A plan that adds 1 at each offset, and where the old values go."""
    rows = np.zeros((len(offsets), 3), np.uint64)
    rows[:, 0] = 1
    return Plan.of_rows(FETCH_ADD, np.array(offsets, np.uint64), rows), rows[:, 2]


def requested(device):
    counters = device.counters()
    return np.array([counters[name] for name in ("requests", "bytes_requested", "requests_failed")])


def random_pieces(draw, size):
    """Empty, neighbouring, overlapping and scattered ones, some of them lists of buffers."""
    pieces, end = [], 0
    for _ in range(draw.choice([0, 1, 2, 70, 300])):
        lengths = [draw.choice([0, 1, 8, 100, 5000, 70_000]) for _ in range(draw.choice([1, 1, 3]))]
        offset = draw.choice([end, max(0, end - 9), draw.randrange(size)])
        offset = min(offset, size - sum(lengths))
        buffers = [draw.randbytes(length) for length in lengths]
        pieces.append((offset, buffers if len(buffers) > 1 else buffers[0]))
        end = offset + sum(lengths)
    return pieces


def check_against_a_model(remote, peek, seed, rounds):
    draw, model = random.Random(seed), bytearray(peek())
    for _ in range(rounds):
        pieces = random_pieces(draw, remote.size)
        remote.write_many(iter(pieces))
        assert peek() == applied(pieces, model)

        outs = [
            (offset, [bytearray(len(each)) for each in (data if type(data) is list else [data])])
            for offset, data in random_pieces(draw, remote.size)
        ]
        remote.read_many(outs)
        for offset, buffers in outs:
            assert b"".join(buffers) == model[offset : offset + sum(map(len, buffers))]


def test_random_batches_do_what_their_pieces_would_in_turn(remote, home):
    check_against_a_model(remote, home.peek, seed=1, rounds=12)


def test_on_a_lossy_wire(spawn):
    home = spawn().make(Home, faults=LOSSY)
    with softub.open(faults=LOSSY, timeout=MAX_WAIT / 2) as device:
        remote = device.import_segment(home.grant())
        check_against_a_model(remote, home.peek, seed=2, rounds=5)
        remote.write(bytes(8))
        plan, old = additions([0] * 3000)
        assert execute([(plan, {0: remote})]) == []
        assert old.tolist() == list(range(3000))
        assert home.word() == 3000
        assert min(device.counters()["retransmits"], home.counters()["duplicates"]) > 0


def test_in_virtual_time_across_switches():
    with managed.start(managed.CLOS)[0] as fabric:
        user, home = fabric.open("host0"), fabric.open("host3")
        segment = home.alloc(MIB)
        remote = user.import_segment(segment.grant())
        check_against_a_model(remote, lambda: bytes(segment.buffer), seed=3, rounds=4)

        home.inject("event=port_down")
        with pytest.raises(softub.PeerLost):
            remote.write_many(spread(MANY))


def test_many_pieces_and_long_ones(device, spawn, memory):
    home = spawn().make(Home, memory, 10 * MIB)
    remote = device.import_segment(home.grant())
    pieces = [*spread(MANY), (MIB - 3, pattern(9 * MIB + 1)), (2 * MIB, b"later")]

    remote.write_many(pieces)

    model = applied(pieces, bytearray(10 * MIB))
    assert home.peek() == model
    assert read_back(remote, pieces) == [(at, model[at : at + len(data)]) for at, data in pieces]


def test_the_later_of_overlapping_writes_wins(remote, home):
    remote.write_many((0, bytes([n % 251]) * (MANY - n)) for n in range(MANY))
    assert home.peek(MANY) == bytes((MANY - 1 - at) % 251 for at in range(MANY))


@pytest.mark.parametrize(
    ("bad", "kind", "message"),
    [
        ((MIB - 1, bytearray(2)), softub.AccessDenied, "2 bytes at offset 1,048,575 .* outside"),
        ((-1, bytearray(1)), softub.AccessDenied, "at offset -1 .* outside"),
        ((1 << 70, bytearray(1)), softub.AccessDenied, "outside"),
        ((MIB - 1, [bytearray(1), bytearray(1)]), softub.AccessDenied, "outside"),
        ((MIB + 1, []), softub.AccessDenied, "outside"),
        ((0, "text"), TypeError, "expected a buffer"),
        ((0, None), TypeError, "expected a buffer"),
        ((0, np.zeros(4)[::2]), ValueError, "not contiguous"),
        ((0.0, bytearray(1)), TypeError, "integer"),
        ((bytearray(1), 0), TypeError, "integer"),
        ((0, bytearray(1), 0), TypeError, "piece 1 is not a pair"),
        (bytearray(2), TypeError, "piece 1 is not a pair"),
    ],
)
def test_one_bad_piece_lets_no_byte_move(path, bad, kind, message):
    with softub.open(path=path, timeout=MAX_WAIT / 2) as device:
        segment, good = device.alloc(MIB), bytearray(b"ours")
        remote = device.import_segment(segment.grant())
        for call in (remote.write_many, remote.read_many):
            with pytest.raises(kind, match=message):
                call([(0, good), bad])
        assert (good, segment.buffer) == (b"ours", bytes(MIB))
        good.clear()  # which a buffer that was still held would refuse


def test_an_iterator_may_repeat_a_buffer_but_not_refill_it(remote, home):
    def refilled(stride):
        buffer = memoryview(bytearray(8))
        for n in range(4):
            buffer[n * stride :][:2] = bytes([n + 1] * 2)
            yield 2 * n, buffer[n * stride :][:2]

    for stride in (0, 1):
        with pytest.raises(ValueError, match="changed the buffer of piece"):
            remote.write_many(refilled(stride))
    assert home.peek(8) == bytes(8)
    remote.write_many(refilled(2))
    assert home.peek(8) == bytes([1, 1, 2, 2, 3, 3, 4, 4])
    remote.write_many(zip(range(0, 8, 2), itertools.repeat(bytearray(b"ab"))))
    assert home.peek(8) == b"abababab"


def test_rights_types_and_limits(device, monkeypatch):
    segment = device.alloc(64)
    reader, remote = (device.import_segment(segment.grant(access)) for access in ("r", "rwa"))
    monkeypatch.setattr(_executor, "MAX_PIECES", 3)
    before = requested(device)

    with pytest.raises(softub.AccessDenied, match="allows only 'r'"):
        reader.write_many([(0, b"x")])
    with pytest.raises(softub.AccessDenied, match="allows only 'r'"):
        execute(
            [(plan_of(opcodes.WRITE, [(0, b"x")]), {0: remote}), (additions([0])[0], {0: reader})]
        )
    with pytest.raises(ValueError, match="aligned"):
        execute([(additions([0, 4])[0], {0: remote})])
    with pytest.raises(TypeError, match="read-only"):
        remote.read_many([(0, b"x")])
    with pytest.raises(TypeError, match="not iterable"):
        remote.write_many(None)
    with pytest.raises(ZeroDivisionError):
        remote.write_many((1 // n, b"x") for n in (1, 0))
    with pytest.raises(softub.LimitReached, match="at most 3 pieces"):
        remote.write_many(itertools.repeat((0, b"x")))

    assert (requested(device) == before).all()
    assert segment.buffer == bytes(64)
    remote.write_many([[np.int64(1), np.arange(2, dtype=np.uint8)]] * 3)
    assert segment.buffer[:4] == b"\0\0\1\0"
    remote.close()
    with pytest.raises(softub.Closed):
        remote.write_many([])


def test_a_cached_window_as_the_local_buffer(spawn):
    home = spawn().make(Home, size=8 * MIB)
    home.poke(bytes(pattern(4 * MIB)))
    with softub.open(path="wire", timeout=MAX_WAIT / 2) as device:
        remote = device.import_segment(home.grant())
        with remote.map(0, 4 * MIB, max_resident=MIB) as window:
            if window.kind != "paged":
                pytest.skip("this machine gives no userfaultfd")
            starts = range(0, 4 * MIB, 1 << 16)
            remote.write_many((4 * MIB + n, window.buffer[n : n + (1 << 16)]) for n in starts)
    assert home.peek(offset=4 * MIB) == pattern(4 * MIB)


def test_steps_mix_writes_atomics_and_reads_in_order(remote, home):
    out = bytearray(16)
    add, old = additions([0, 8, 0])
    start = np.array([40, 7], np.uint64)
    plans = plan_of(opcodes.WRITE, [(0, start)]), add, plan_of(opcodes.READ, [(0, out)])

    assert execute([(plan, {0: remote}) for plan in plans]) == []

    assert old.tolist() == [40, 7, 41]
    assert np.frombuffer(out, np.uint64).tolist() == [42, 8]


def test_threads_add_exactly_once_and_keep_to_their_own_bytes(remote, home):
    def work(thread):
        plan, old = additions([MIB - 8] * 1000)
        for turn in range(5):
            pieces = [(4096 * n + 1024 * thread, pattern(999, turn + n)) for n in range(200)]
            remote.write_many(pieces)
            assert read_back(remote, pieces) == pieces
        assert execute([(plan, {0: remote})]) == []
        return old.tolist()

    with ThreadPoolExecutor(4) as threads:
        assert sorted(itertools.chain(*threads.map(work, range(4)))) == list(range(4000))


def across(device, homes, pieces):
    """One step that writes `pieces` to each of the homes."""
    joined = [(n * MIB + offset, data) for offset, data in pieces for n in range(len(homes))]
    ranges = AddressRanges([(n * MIB, MIB) for n in range(len(homes))])
    imports = {n: device.import_segment(home.grant()) for n, home in enumerate(homes)}
    return plan_of(opcodes.WRITE, joined).place(ranges), imports


def test_a_dead_peer_fails_only_its_own_pieces(device, spawn, memory):
    homes, pieces = [spawn().make(Home, memory) for _ in range(3)], spread(MANY)
    plan, imports = across(device, homes, pieces)
    homes[1].process.kill()

    (failure,) = execute([(plan, imports)])

    assert (failure.step, failure.target, type(failure.error)) == (0, 1, softub.PeerLost)
    model = applied(pieces, bytearray(MIB))
    assert homes[0].peek() == homes[2].peek() == model
    # What failed is a plan, which can be sent elsewhere.
    homes[0].poke(bytes(MIB))
    assert execute([(failure.pieces, {1: imports[0]})]) == []
    assert homes[0].peek() == model
    with pytest.raises(softub.PeerLost) as raised:
        imports[1].read_many([(0, bytearray(1)), (8, bytearray(1))])
    assert raised.value.__notes__ == ["Failed pieces: 2, starting with number 0."]


def test_a_silent_peer_holds_up_no_other(spawn):
    homes, pieces = [spawn().make(Home) for _ in range(2)], spread(MANY)
    model = applied(pieces, bytearray(MIB))
    with softub.open(path="wire", timeout=2 * MAX_WAIT) as device, ThreadPoolExecutor(1) as thread:
        step = across(device, homes, pieces)
        homes[0].process.stop()
        try:
            running = thread.submit(execute, [step])
            wait_until(lambda: homes[1].peek() == model)
        finally:
            homes[0].process.resume()
        assert running.result() == []
    assert homes[0].peek() == model


def test_a_deadline_ends_the_call_and_its_reads_never_land(spawn):
    home = spawn().make(Home)
    home.poke(b"x" * MIB)
    with softub.open(path="wire", timeout=2 * MAX_WAIT) as device:
        remote, out = device.import_segment(home.grant()), bytearray(MIB)
        home.process.stop()
        with pytest.raises(softub.Timeout):
            execute(
                [(plan_of(opcodes.READ, [(0, out)]), {0: remote})], deadline=time.monotonic() + 0.1
            )
        home.process.resume()
        assert remote.read(MIB) == b"x" * MIB
        assert not any(out)


class Batcher(User):
    def write_for_long(self):
        """2 TiB, so in practice only an error ends it."""
        self.remote.write_many([(0, b"x" * self.remote.size)] * (1 << 18))

    def interrupt_reads(self, count):
        self.out = bytearray(self.remote.size)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            self.remote.read_many([(0, self.out)] * count)
        self.out[:] = bytes(len(self.out))

    def read_landed(self):
        return any(self.out)


class Revoker(Home):
    def revoke_once_written(self, ticket):
        wait_until(lambda: self.buffer[0] != 0)
        self.revoke(ticket)
        self.buffer[:] = bytes(len(self.buffer))


def test_a_ticket_revoked_in_mid_batch(spawn, path, memory):
    home = spawn().make(Revoker, memory, 8 * MIB)
    ticket = home.grant()
    writer = spawn().make(Batcher, ticket, path=path)
    writer.start("write_for_long")

    home.revoke_once_written(ticket)

    with pytest.raises(softub.AccessDenied, match="revoked"):
        writer.process.result()
    assert home.peek() == bytes(8 * MIB)


@pytest.mark.parametrize("stopped", [False, True])
def test_ctrl_c_ends_it_and_no_read_lands_afterwards(spawn, path, stopped):
    home = spawn().make(Home, size=8 * MIB)
    home.poke(b"x" * 8 * MIB)
    user = spawn().make(Batcher, home.grant(), path=path)
    if stopped:
        home.process.stop()
    user.interrupt_reads(1 << 18)
    home.process.resume()
    assert user.read(8 * MIB) == b"x" * 8 * MIB
    assert not user.read_landed()


def test_closing_the_device_ends_it(device, remote, home):
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(remote.write_many, [(0, b"x" * MIB)] * (1 << 20))
        wait_until(lambda: home.peek(1) == b"x")
        device.close()
        with pytest.raises(softub.Closed):
            running.result(MAX_WAIT)


def test_closing_the_import_lets_it_finish(spawn):
    home, pieces = spawn().make(Home), spread(MANY)
    with softub.open(path="wire", timeout=2 * MAX_WAIT) as device, ThreadPoolExecutor(1) as thread:
        remote = device.import_segment(home.grant())
        home.process.stop()
        running = thread.submit(remote.write_many, pieces)
        wait_until(lambda: device.counters()["requests"] > 1)
        remote.close()
        home.process.resume()
        running.result(MAX_WAIT)
    assert home.peek() == applied(pieces, bytearray(MIB))


def fork_during_a_batch(ticket, path):
    remote = softub.open(path=path, timeout=MAX_WAIT / 2).import_segment(ticket)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(remote.write_many, [(8, pattern(MIB - 8))] * 300)
        if (pid := os.fork()) == 0:
            try:
                remote.write_many([(0, b"child")])
            except softub.Closed:
                os._exit(0)
            os._exit(1)
        running.result()
    return os.waitpid(pid, 0)[1]


@pytest.mark.unsanitized
def test_a_forked_child_is_refused_and_the_parent_goes_on(spawn, path, home):
    assert spawn().call(fork_during_a_batch, home.grant(), path) == 0
    assert home.peek() == bytes(8) + pattern(MIB - 8)


def keep_the_gil_during_a_batch(path):
    """Returns only if the batch, which outlasts several looks for signals, never needs the GIL."""
    device = softub.open(path=path, timeout=MAX_WAIT / 2)
    segment = device.alloc(MIB)
    remote, memory = device.import_segment(segment.grant()), segment.buffer
    pieces = [(0, b"x" * MIB)] * (10_000 if path == "direct" else 500) + [(0, b"y")]
    sys.setswitchinterval(10 * MAX_WAIT)
    thread = threading.Thread(target=remote.write_many, args=[pieces])
    thread.start()
    while memory[0] != ord("y"):
        pass
    thread.join()


def test_a_thread_that_keeps_the_gil_does_not_stall_it(spawn, path):
    spawn().call(keep_the_gil_during_a_batch, path)


def test_injection_rules_count_and_fail_its_requests(device, remote, home):
    pieces = spread(10)
    device.inject("status=rem_operation,after=3,count=2")

    with pytest.raises(softub.RequestFailed, match="at offset 192 ") as raised:
        remote.write_many(pieces)

    assert raised.value.__notes__ == ["Failed pieces: 2, starting with number 3."]
    assert home.peek() == applied(pieces[:3] + pieces[5:], bytearray(MIB))
    device.inject("event=port_down")
    with pytest.raises(softub.PeerLost, match="port is down"):
        remote.write_many(pieces)


def test_either_path_counts_the_same_requests(device, remote, jetty, home):
    ticket = home.grant()
    revoked = device.import_segment(ticket)
    home.revoke(ticket)

    def refused(call, *arguments):
        with pytest.raises(softub.AccessDenied):
            call(*arguments)

    # Each with its requests, their bytes, and how many fail.
    program = [
        (lambda: remote.write(b"12345678"), 1, 8, 0),
        (lambda: remote.write(bytearray(MIB)), 1, MIB, 0),
        (lambda: remote.write([b"12", b"3"]), 1, 3, 0),
        (lambda: remote.read(5), 1, 5, 0),
        (lambda: remote.read_into(bytearray(100_000)), 1, 100_000, 0),
        (lambda: remote.fetch_add(0, 1), 1, 8, 0),
        (lambda: remote.compare_swap(0, 1, 2), 1, 8, 0),
        (lambda: remote.atomic("xor", 0, 1, width=2), 1, 2, 0),
        (lambda: remote.uncached.write(b"12"), 1, 2, 0),
        (lambda: remote.read_reduce(np.zeros(4, np.int32)), 1, 16, 0),
        (lambda: (jetty.post_write(remote, b"123"), jetty.wait()), 1, 3, 0),
        (lambda: remote.write_many(spread(MANY)), MANY, 8 * MANY, 0),
        (lambda: read_back(remote, spread(7)), 7, 56, 0),
        (lambda: remote.write_many(spread(65, stride=8)), 2, 520, 0),
        (lambda: execute([(additions([0, 8, 16])[0], {0: remote})]), 3, 24, 0),
        (lambda: refused(remote.write, b"12", MIB), 1, 2, 1),
        (lambda: refused(revoked.fetch_add, 0, 1), 1, 8, 1),
        (lambda: refused(revoked.write_many, spread(5)), 5, 40, 5),
    ]
    for number, (call, *expected) in enumerate(program):
        before = requested(device)
        call()
        assert (requested(device) - before).tolist() == expected, number
    assert (device.counters()["access_denied"], home.counters()["access_denied"]) == (1, 6)
