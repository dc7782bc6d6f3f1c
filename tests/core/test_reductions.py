"""Reductions between processes, and their arithmetic against numpy and torch."""

import numpy as np
import pytest
from support.homes import Home, pattern
from support.reductions import UFUNCS

import softub
from softub._core import Buffer, _testing, reductions

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def operands(dtype):
    """Random bit patterns, and then every pair of special values."""
    a, b = (np.frombuffer(pattern(1031 * 8, seed), dtype) for seed in (1, 2))
    if dtype == "bool":
        return a.view("u1") > 127, b.view("u1") > 127
    if dtype in INTEGERS:
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    else:
        info = np.finfo(dtype)
        edges = [np.nan, np.inf, -np.inf, 0, 1, info.eps / 2, info.max, info.smallest_subnormal]
    x, y = np.meshgrid(*[np.array(edges, dtype)] * 2)
    return np.append(a, x), np.append(b, y)


def assert_same(got, expected, op):
    assert np.array_equal(got, expected, equal_nan=True), op
    if op in ("sum", "product") and got.dtype.kind == "f":
        assert np.array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def test_every_op_on_every_type(remote):
    for dtype in [*INTEGERS, "bool", "float16", "float32", "float64"]:
        a, b = operands(dtype)
        for op in list(UFUNCS)[: 4 if dtype.startswith("float") else 7]:
            with np.errstate(all="ignore"):
                expected = UFUNCS[op](a, b)
            remote.write(b, 3)
            remote.read_reduce(out := a.copy(), 3, op)
            assert_same(out, expected, op)
            remote.write_reduce(a, 3, op)
            assert_same(np.frombuffer(remote.read(a.nbytes, 3), dtype), expected, op)


@pytest.fixture
def local():
    with softub.open() as device:
        yield device.import_segment(device.alloc(1 << 20).grant())


def every_16_bits():
    """Each value against a near one, where rounding is closest, and against any other."""
    values = np.arange(1 << 16, dtype="u2")
    rng = np.random.default_rng(0)
    near = values + rng.integers(0, 4096, len(values), "u2")
    return np.tile(values, 2), np.append(near, rng.permutation(values))


# Pieces shorter than a vector take the code of CPUs without F16C.
@pytest.mark.parametrize("piece", [1 << 17, 7])
@pytest.mark.parametrize("op", ["sum", "product", "min", "max"])
def test_every_float16(local, op, piece):
    a, b = (bits.view("f2") for bits in every_16_bits())
    with np.errstate(all="ignore"):
        expected = UFUNCS[op](a, b)
    local.write(b)
    local.read_reduce(
        [a[at : at + piece] for at in range(0, len(a), piece)], op=op, dtype="float16"
    )
    assert_same(a, expected, op)


@pytest.mark.slow
def test_every_bfloat16_against_torch(local):
    torch = pytest.importorskip("torch", reason="`make test-torch` installs it")
    a, b = (torch.from_numpy(bits.view("i2")).view(torch.bfloat16) for bits in every_16_bits())
    local.write(b)
    functions = torch.add, torch.mul, torch.minimum, torch.maximum
    for op, function in zip(UFUNCS, functions, strict=False):
        local.read_reduce(out := a.clone(), op=op)
        assert_same(out.float().numpy(), function(a, b).float().numpy(), op)
    for by in (3, 7):
        memory = Buffer.borrow(out := a.clone(), True)
        _testing.divide(memory, reductions.encode("sum", "bfloat16"), by)
        assert_same(out.float().numpy(), (a / by).float().numpy(), "sum")


def test_bfloat16_rounds_to_even_and_keeps_nan(local):
    one, half_a_place, nan, largest, infinity = 0x3F80, 0x3B80, 0x7FFF, 0x7F7F, 0x7F80
    local.write(np.array([half_a_place, half_a_place, one, largest], "u2"))
    local.read_reduce(out := np.array([one, one + 1, nan, largest], "u2"), dtype="bfloat16")
    assert out.tolist() == [one, one + 2, 0x7FC0, infinity]


def test_elements_may_lie_across_pieces(remote):
    values = np.arange(30_001) * 0x0101_0101_FFFF
    out = values.copy()
    pieces = np.split(out.view("u1"), [3, 4, 4, 13, 8191, 70_001])
    for _ in range(2):
        remote.write_reduce(pieces, dtype="int64")
    remote.read_reduce(pieces, dtype="int64")
    assert np.array_equal(out, 3 * values)


def test_a_long_reduction(spawn, device):
    size = (9 << 20) + 8
    remote = device.import_segment(spawn().make(Home, "alloc", size).grant())
    values = np.frombuffer(pattern(size), "u8")
    remote.write_reduce(values)
    remote.read_reduce(out := values.copy())
    remote.write_reduce(values[:0])
    remote.read_reduce(out[:0])
    assert np.array_equal(out, 2 * values)


def push(ticket, path, rounds):
    with softub.open(path=path, timeout=30) as device:
        remote, jetty = device.import_segment(ticket), device.create_jetty()
        for _ in range(rounds):
            jetty.post_write(remote, np.ones(20_000, "f4"), 8, reduce="sum", add=(remote, 0, 1))
            remote.fetch_add(0, 1000)
        assert all(done.ok for done in jetty.wait(rounds))


def test_concurrent_writers_lose_nothing(spawn, home):
    writers = [spawn() for _ in range(3)]
    for writer, path in zip(writers, ("direct", "direct", "wire"), strict=True):
        writer.start(push, home.grant(), path, 50)
    for writer in writers:
        writer.result()
    assert home.word() == 150 * 1001
    assert (np.frombuffer(home.peek(80_000, 8), "f4") == 150).all()


@pytest.mark.parametrize("size", [0, 5, 300_001])
def test_write_with_add(home, remote, jetty, size):
    home.poke((10).to_bytes(8, "little"))
    jetty.post_write(remote, pattern(size), 8, add=(remote, 0, -3))
    (done,) = jetty.wait()
    assert (done.error, done.operation, done.nbytes) == (None, "write", size)
    assert (home.word(), home.peek(size, 8)) == (7, bytes(pattern(size)))


def test_rights_and_ranges(home, device, remote):
    ones = np.ones(4, "i4")
    revoked = home.grant()
    stale = device.import_segment(revoked)
    home.revoke(revoked)
    for call in (
        device.import_segment(home.grant("ra")).write_reduce,
        device.import_segment(home.grant("wa")).read_reduce,
        stale.write_reduce,
        stale.read_reduce,
        lambda data: remote.write_reduce(data, remote.size - 8),
    ):
        with pytest.raises(softub.AccessDenied):
            call(ones)
    assert not any(home.peek())
    assert (ones == 1).all()


def test_bad_arguments(local):
    floats, device = np.ones(16, "f4"), local._device
    jetty, unreliable = device.create_jetty(), device.create_jetty(mode="uno")
    for kind, words, call in [
        (ValueError, "op must be", lambda: local.write_reduce(floats, op="mean")),
        (TypeError, "for integers", lambda: local.write_reduce(floats, op="xor")),
        (TypeError, "complex64", lambda: local.write_reduce(floats.view("c8"))),
        (TypeError, ">f4", lambda: local.write_reduce(floats.view(">f4"))),
        (TypeError, "pass an array", lambda: local.write_reduce(bytes(8))),
        (TypeError, "one type", lambda: local.write_reduce([floats, floats.view("i4")])),
        (ValueError, "whole elements", lambda: local.write_reduce(bytes(6), dtype="float32")),
        (ValueError, "needs reduce", lambda: jetty.post_read(local, floats, dtype="float32")),
        (ValueError, "no immediate", lambda: jetty.post_write(local, floats, reduce="sum", mask=1)),
        (ValueError, "aligned", lambda: jetty.post_write(local, floats, add=(local, 4, 1))),
        (ValueError, "uno", lambda: unreliable.post_write(local, floats, reduce="sum")),
        (ValueError, "uno", lambda: unreliable.post_write(local, floats, add=(local, 0, 1))),
    ]:
        with pytest.raises(kind, match=words):
            call()
    assert not any(local.read(local.size))
