"""Every collective, between processes, against numpy."""

import ctypes
import functools
import hashlib
import os
import random
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ranks as support
from support.managed import CLOS
from support.processes import wait_until
from support.reductions import UFUNCS

import softub.fabric
from softub._schedules import choose_algorithm
from softub.collectives import Mismatch, _plan
from softub.collectives._programs import piece_size

# Nothing, fewer than ranks, short enough for one step, and longer.
COUNTS = (0, 1, 3, 1001, 20_011)


def inputs(size, count, dtype="int32", below=1 << 30):
    return [np.random.default_rng(r).integers(0, below, count).astype(dtype) for r in range(size)]


def frozen(array):
    array.flags.writeable = False
    return array


def check_collectives(group, counts):
    rank, size = group.rank, group.size
    for turn, count in enumerate(counts):
        root = turn % size
        each = [frozen(array) for array in inputs(size, count)]
        total, joined = functools.reduce(np.add, each), frozen(np.concatenate(each))

        group.all_reduce(data := each[rank].copy())
        assert np.array_equal(data, total)
        group.reduce(data := each[rank].copy(), root)
        assert np.array_equal(data, total if rank == root else each[rank])
        group.broadcast(data := each[rank] if rank == root else each[rank].copy(), root)
        assert np.array_equal(data, each[root])
        group.all_gather(out := np.zeros_like(joined), each[rank])
        assert np.array_equal(out, joined)
        group.gather(out := np.zeros_like(joined) if rank == root else None, each[rank], root)
        assert rank != root or np.array_equal(out, joined)
        group.scatter(out := np.zeros_like(total), joined if rank == root else None, root)
        assert np.array_equal(out, each[rank])
        group.reduce_scatter(out := np.zeros_like(total), frozen(joined + rank))
        assert np.array_equal(out, each[rank] * size + sum(range(size)))
        group.all_to_all(out := np.zeros_like(joined), frozen(joined + rank))
        assert np.array_equal(out, np.concatenate([each[rank] + r for r in range(size)]))
        group.barrier()

        # In place, as FSDP calls them.
        data = joined + rank
        mine = data[rank * count : (rank + 1) * count]
        group.reduce_scatter(mine, data)
        group.all_gather(data, mine)
        assert np.array_equal(data, joined * size + sum(range(size)))
        data = joined + rank
        group.reduce_scatter(first := data[:count], data)
        assert np.array_equal(first, each[rank] * size + sum(range(size)))


def check_uneven(group, longest):
    rank, size = group.rank, group.size
    rows = np.random.default_rng(1).choice([0, 1, 7, longest], (size, size))

    def block(source, target):
        first = 1000 * source + target
        return np.arange(first, first + 3 * rows[source, target]).reshape(-1, 3)

    expected = np.concatenate([block(r, rank) for r in range(size)])
    data = np.concatenate([block(rank, r) for r in range(size)])
    group.all_to_all(
        out := np.zeros_like(expected), data, out_splits=rows[:, rank], data_splits=rows[rank]
    )
    assert np.array_equal(out, expected)


def check_long_buffer(group):
    ramp = frozen(np.arange(2_300_011, dtype="i4"))
    group.all_reduce(data := ramp + group.rank)
    assert np.array_equal(data, ramp * group.size + sum(range(group.size)))
    group.reduce(data := ramp + group.rank, 1, "max")
    assert np.array_equal(data, ramp + (group.size - 1 if group.rank == 1 else group.rank))
    group.broadcast(data := ramp + group.rank, 1)
    assert np.array_equal(data, ramp + 1)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
def test_collectives_match_numpy(ranks, path, size):
    group = ranks(size).join({"path": path})
    group.run(check_collectives, COUNTS)
    group.run(check_uneven, 50_001)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_algorithm_on_several_slices(ranks, path, size):
    group = ranks(size)
    for algorithm in ("ring", "halving-doubling", "dimensions"):
        group.join({"path": path}, algorithm=algorithm, shape=(2, 2) if size == 4 else None)
        # Each rank's part of the last takes two pieces.
        group.run(check_collectives, (*COUNTS, piece_size(size) // 4 + 11))
        group.run(check_long_buffer)


def check_ops(group):
    types = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    for dtype in [*types, "bool", "float16", "float32", "float64"]:
        is_float = dtype.startswith("float")
        for count in (5, 15_001):
            # Floats this small are exact in any order.
            each = inputs(
                group.size, count, dtype, 2 if dtype == "bool" else 12 if is_float else 999
            )
            for op in list(UFUNCS)[: 4 if is_float else 7]:
                group.all_reduce(data := each[group.rank].copy(), op)
                assert np.array_equal(data, functools.reduce(UFUNCS[op], each)), (dtype, op)
            if dtype != "bool":
                mean = (np.sum(each, 0, "f8") / group.size).astype(dtype)
                group.all_reduce(data := each[group.rank].copy(), "average")
                assert_array_equal(data, mean, strict=True)
                group.reduce(data := each[group.rank].copy(), 1, "average")
                assert_array_equal(data, mean if group.rank == 1 else each[group.rank])
                group.reduce_scatter(data, np.tile(each[group.rank], group.size), "average")
                assert_array_equal(data, mean)


@pytest.mark.parametrize("path", ["direct", pytest.param("wire", marks=pytest.mark.slow)])
def test_every_op_on_every_type(ranks, path):
    ranks(3).join({"path": path}).run(check_ops)


def extreme_values(dtype, size):
    """A row for each rank, and the exact average of each column."""
    if np.dtype(dtype).kind == "f":
        most, tiny = np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal
        columns = [[value] * size for value in (most, -most, tiny, 3 * tiny, 0.75)]
        columns += [[most] + [0] * (size - 1), [size * tiny] + [0] * (size - 1)]
        means = [float(sum(Fraction(float(x)) for x in column) / size) for column in columns]
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        draw = random.Random(0)
        columns = [[least] * size, [most] * size]
        columns += [[draw.randint(least, most) for _ in range(size)] for _ in range(50)]
        means = [int(Fraction(sum(column), size)) for column in columns]
    return np.array(columns, dtype).T.copy(), np.array(means, dtype)


def check_extreme_averages(group, repeats):
    rank, size, digest = group.rank, group.size, hashlib.sha256()
    integers = [f"{sign}{width}" for sign in "iu" for width in (1, 2, 4, 8)]
    for dtype in ["f2", "f4", "f8", *integers]:
        rows, mean = extreme_values(dtype, size)
        cases = [(rows[rank], mean)]
        if dtype[0] == "f":
            cases.append((rows[rank, 2:5], mean[2:5]))  # with nothing large
            cases.append((rows[rank, 5:], mean[5:]))  # and with that on one rank only
        for mine, expected in [np.tile(case, repeats) for case in cases]:
            group.all_reduce(data := mine.copy(), "average")
            digest.update(data)
            if dtype == "f8":
                # With no wider type, its large sums round.
                large = abs(expected) > 1
                np.testing.assert_allclose(data[large], expected[large], rtol=2**-52)
                expected[large] = data[large]
            assert_array_equal(data, expected, strict=True)
            group.reduce(data := mine.copy(), 1, "average")
            assert_array_equal(data, expected if rank == 1 else mine)
            group.reduce_scatter(data, frozen(np.tile(mine, size)), "average")
            assert_array_equal(data, expected)
    group.all_reduce(data := np.array([np.inf, np.nan, 1], "f8"), "average")
    assert_array_equal(data, [np.inf, np.nan, 1])
    return digest.hexdigest()


@pytest.mark.parametrize("algorithm", ["ring", "halving-doubling", "dimensions"])
@pytest.mark.parametrize("size", [3, 4])
def test_averages_neither_overflow_nor_underflow(ranks, size, algorithm):
    group = ranks(size).join(algorithm=algorithm, shape=(2, 2) if size == 4 else None)
    assert len(set(group.run(check_extreme_averages, 30))) == 1


def long_average(group):
    ramp = (np.arange(2_300_011) % 1000 * 32 + 32_768).astype("f2")
    ramp[: piece_size(2)] /= 8  # so that only a later slice is large
    group.all_reduce(data := ramp.copy(), "average")
    assert_array_equal(data, ramp)
    whole = np.tile(ramp, group.size)
    group.reduce_scatter(mine := whole.reshape(group.size, -1)[group.rank], whole, "average")
    assert_array_equal(mine, ramp)


def test_a_large_average_of_several_slices(ranks, path):
    ranks(2).join({"path": path}).run(long_average)


def noisy_sum(group):
    each = [np.random.default_rng(r).standard_normal(200_003, "f4") for r in range(group.size)]
    group.all_reduce(data := each[group.rank].copy())
    np.testing.assert_allclose(data, np.sum(each, axis=0, dtype="f8"), atol=1e-5)
    return hashlib.sha256(data).hexdigest(), support.device().counters()["retransmits"]


@pytest.mark.parametrize("algorithm", ["ring", "halving-doubling", "dimensions"])
def test_bits_are_the_same_on_every_rank_run_and_path(ranks, algorithm):
    group = ranks(3)
    faults = "loss=0.03,duplicate=0.03,reorder=0.1,seed=1"
    results = []
    for device in ({"path": "direct"}, {"path": "wire"}, {"faults": faults}):
        results += group.join(device, algorithm=algorithm).run(noisy_sum)
    assert len({digest for digest, _ in results}) == 1
    assert sum(retransmits for _, retransmits in results[-3:]) > 0


def short_noisy_sums(group):
    draw, digest = np.random.default_rng(group.rank), hashlib.sha256()
    for op in ("sum", "max", "average"):
        data = draw.standard_normal(1000, "f4")
        data[:2] = (0.0, -0.0) if group.rank else (-0.0, 0.0)
        time.sleep(random.uniform(0, 0.002))
        group.all_reduce(data, op)
        digest.update(data)
    return digest.hexdigest()


def test_bits_of_a_short_call_are_the_same_too_where_paths_are_mixed(ranks):
    group = ranks(3)
    mixed = [{}, {}, {"path": "wire"}]
    digests = [group.join(device).run(short_noisy_sums) for device in ({}, mixed)]
    assert len({*digests[0], *digests[1]}) == 1
    group.run(check_collectives, (1001, 700_001))


def start_several(group):
    """Those that need Python, a mismatch and a large average, keep their places in line."""
    rank, size = group.rank, group.size
    data, large = np.full(700_001, rank + 1), np.full(9, 60_000, "f2")
    started = [
        group._start("all_reduce", data),
        group._start("broadcast", np.ones(50_000), rank),
        group._start("all_reduce", large, "average"),
        group._start("all_reduce", data, "sum"),
    ]
    group.all_gather(out := np.zeros(size, int), data[-1:])
    assert all(each.done for each in started)
    assert [type(each.error) for each in started] == [type(None), Mismatch, *[type(None)] * 2]
    assert {*out, *np.unique(data)} == {size * size * (size + 1) // 2}
    assert (large == 60_000).all()


def test_started_calls_run_in_order_with_blocking_ones(ranks, path):
    ranks(3).join({"path": path}).run(start_several)


def hold_the_gil(group, fifo):
    """Rank 0 has the GIL from before rank 1 begins until that has finished."""
    data, message = np.ones(1 << 20), np.full(300_000, group.rank)
    libc = ctypes.PyDLL(None)
    if group.rank == 1:
        group.barrier()
        group.recv(message, 0)
        message += 1
        with open(fifo, "wb", 0) as holder:
            group.all_reduce(data)
            group.all_reduce(data)
            group.recv(message, 0)
            holder.write(b"x")
    else:
        first = [group._start("barrier"), group._start_send(message, 1, 0)]
        group._pairs.run_in_background()
        # Then the threads that have run them are in native code.
        wait_until(lambda: all(each.done for each in first))
        started = [group._start("all_reduce", data) for _ in range(2)]
        send = group._start_send(message, 1, 0)
        descriptor = libc.open(os.fsencode(fifo), os.O_RDONLY)
        assert libc.read(descriptor, ctypes.create_string_buffer(1), 1) == 1
        os.close(descriptor)
        assert all(each.wait() and each.error is None for each in started)
        group._complete(send)
    assert (data == 4).all()
    assert not message.any()


def test_started_calls_and_sends_need_no_gil(ranks, path, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    ranks(2).join({"path": path}).run(hold_the_gil, fifo)


def talk_while_reducing(group):
    others = [r for r in range(group.size) if r != group.rank]
    counts = (0, 5, 300_001)

    def message(source, target, tag):
        return np.arange(counts[tag]) + 100 * source + 10 * target + tag

    def receive(source, tag):
        group.recv(out := np.zeros(counts[tag], int), source, tag=tag)
        assert np.array_equal(out, message(source, group.rank, tag))

    with ThreadPoolExecutor(16) as pool:
        calls = [
            pool.submit(group.send, message(group.rank, r, tag), r, tag=tag)
            for r in others
            for tag in range(3)
        ]
        calls += [pool.submit(lambda r: [receive(r, tag) for tag in (2, 1, 0)], r) for r in others]
        check_collectives(group, [20_011])
        for call in calls:
            call.result()


def test_sends_match_by_tag_while_collectives_run(ranks, path):
    ranks(3).join({"path": path}).run(talk_while_reducing)


def collect_from_any(group):
    data = np.full(5000, group.rank)
    if group.rank != 0:
        group.send(data, 0, tag=7)
        return group.close()
    senders = [(group.recv(data, None, tag=7), set(data)) for _ in range(2)]
    assert sorted(senders) == [(1, {1}), (2, {2})]
    with pytest.raises(softub.PeerLost, match="recv from any rank"):
        group.recv(data)


def test_a_receive_from_any_rank_lasts_while_one_is_left(ranks, path):
    ranks(3).join({"path": path}).run(collect_from_any)


def memory_taken(group):
    data, out = np.ones(8 << 20, "f4"), np.ones(4 << 20, "f4")
    tracemalloc.start()
    group.all_reduce(data)
    group.reduce(data, 0)
    group.reduce_scatter(out, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (out == 6).all()
    return peak + support.device().counters()["registered_bytes"]


def test_memory_does_not_grow_with_the_data(ranks):
    assert max(ranks(2).join().run(memory_taken)) < 9 << 20


def shape_and_results(group):
    check_collectives(group, [20_011])
    return group.shape


def test_ranks_are_arranged_by_their_hosts(ranks):
    devices = [{"address": f"127.0.0.{1 + rank // 2}"} for rank in range(4)]
    assert ranks(4).join(devices).run(shape_and_results) == [(2, 2)] * 4


@pytest.mark.parametrize(
    ("hosts", "nbytes", "shape", "algorithm"),
    [
        ("aaaa", 1 << 20, (4,), "dimensions"),
        ("aaabbb", 8, (2, 3), "dimensions"),
        ("abcd", 1 << 10, (4,), "halving-doubling"),
        ("abcd", 1 << 20, (4,), "ring"),
        ("a" * 8, 1 << 30, (8,), "dimensions"),
        ("a" * 9, 9 * 32768 - 1, (9,), "halving-doubling"),
        ("a" * 9, 9 * 32768, (9,), "ring"),
        ("aab", 1 << 20, (3,), "ring"),
        ("aabbaa", 1 << 20, (6,), "ring"),
    ],
)
def test_the_algorithm_follows_size_and_hosts(hosts, nbytes, shape, algorithm):
    assert _plan.shape_of(hosts) == shape
    assert choose_algorithm(shape, nbytes, _plan.network_of(hosts)) == algorithm


def leave(group):
    group.barrier()
    support.device().close()


@pytest.mark.slow
def test_on_a_managed_fabric(ranks):
    with softub.fabric.start(CLOS) as fabric:
        group = ranks(3).join([{"fabric": fabric.name, "node": f"host{n}"} for n in range(3)])
        group.run(check_collectives, (*COUNTS, 100_003))
        group.run(talk_while_reducing)
        group.run(leave)
