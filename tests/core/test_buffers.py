"""What can be written, read into and registered."""

import array
import ctypes
import mmap

import numpy as np
import pytest
from support.homes import pattern
from support.users import User

import softub

SIZE = 4096
DATA = bytes(pattern(SIZE))
BLANKS = {
    "bytearray": lambda: bytearray(SIZE),
    "memoryview": lambda: memoryview(bytearray(SIZE + 1))[1:],
    "array": lambda: array.array("d", bytes(SIZE)),
    "mmap": lambda: mmap.mmap(-1, SIZE),
    "ctypes": lambda: (ctypes.c_uint32 * (SIZE // 4))(),
    "matrix": lambda: np.zeros((32, 32), np.float32),
    "fortran": lambda: np.zeros((32, 32), np.float32, order="F"),
    "records": lambda: np.zeros(SIZE // 8, "i4,f4"),
    "dates": lambda: np.zeros(SIZE // 8, "datetime64[s]"),
}


@pytest.fixture
def memory():
    return "alloc"


def assert_serves_every_purpose(make, device, home, remote):
    home.poke(DATA)
    buffer = make()
    remote.read_into(buffer)
    remote.write(buffer, SIZE)
    assert home.peek(SIZE, SIZE) == DATA

    buffer = make()
    with device.register(buffer) as segment:
        home.process.make(User, segment.grant(), path=remote.path).write(DATA)
        assert segment.buffer == DATA
    remote.write(buffer, 2 * SIZE)
    assert home.peek(SIZE, 2 * SIZE) == DATA


@pytest.mark.parametrize("kind", BLANKS)
def test_any_contiguous_buffer(device, home, remote, kind):
    assert_serves_every_purpose(BLANKS[kind], device, home, remote)


def test_tensors(device, home, remote):
    torch = pytest.importorskip("torch")
    for make in (
        lambda: torch.zeros(32, 32),
        lambda: torch.zeros(SIZE // 2, dtype=torch.bfloat16),
        lambda: torch.zeros(SIZE // 4, requires_grad=True),
        lambda: torch.zeros(2, SIZE // 8, dtype=torch.complex64)[1],
    ):
        assert_serves_every_purpose(make, device, home, remote)
    remote.write(torch.tensor(7))
    remote.write(torch.zeros(0))
    remote.write(torch.arange(4).reshape(1, 4)[:, 3], 8)
    assert (home.word(), home.word(8)) == (7, 3)
    with pytest.raises(ValueError, match=r"tensor\.contiguous"):
        remote.write(torch.zeros(4, 4).T)
    with pytest.raises(TypeError, match="host memory only"):
        remote.write(torch.zeros(4, device="meta"))


def test_read_only_memory_is_lent_for_reading(spawn, path):
    with softub.open() as device:
        ticket = device.register(DATA, access="r").grant()
        assert spawn().make(User, ticket, path=path).read(SIZE) == DATA
        with pytest.raises(TypeError, match="read-only"):
            device.register(DATA)


def test_unusable_data_is_named(device, remote):
    for mistake, kind, cause in (
        (lambda: remote.write("text"), TypeError, "got str; encode it first"),
        (lambda: remote.write(None), TypeError, "got NoneType"),
        (lambda: remote.write([1, 2]), TypeError, "even a list of them"),
        (lambda: remote.write(np.zeros(8)[::2]), ValueError, "not contiguous"),
        (lambda: remote.read_into(b"fixed"), TypeError, "read-only"),
        (lambda: remote.read_into(np.zeros(8, object)), TypeError, "Python objects"),
        (lambda: remote.read(-1), ValueError, "0 or more"),
        (lambda: device.register(bytearray()), ValueError, "empty"),
        (lambda: device.alloc(0), ValueError, "positive"),
        (lambda: device.alloc(1e6), TypeError, "integer"),
    ):
        with pytest.raises(kind, match=cause):
            mistake()
