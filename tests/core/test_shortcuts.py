"""A native shortcut cannot be told from the Python method behind it."""

import inspect
import itertools
import pickle
import runpy
import types
import zlib

import numpy as np
import pytest
from support.homes import pattern

import softub
from softub._core import _jetty, _remote

SIZE = 1 << 17
OFFSETS = [
    0,
    8,
    3,
    SIZE - 8,
    SIZE,
    -8,
    1 << 62,
    (1 << 63) - 8,
    1 << 64,
    True,
    np.int64(8),
    8.0,
    None,
]
VALUES = [0, 1, -1, 1 << 63, -(1 << 63), -(1 << 63) - 1, 1 << 64, np.uint64(3), 1.0]


def buffers():
    return [b"", b"abc", bytearray(b"x" * 70_000), np.arange(2), np.arange(4)[::2], "text", None]


def calls():
    for offset in OFFSETS:
        for name in ("write", "read_into", "post_write", "post_read"):
            yield from ((name, (data, offset), {}) for data in buffers())
        yield from (("read", (n, offset), {}) for n in (0, 8, 70_000, SIZE + 1, -1, 8.0))
        yield from (("fetch_add", (offset, value), {}) for value in VALUES)
    yield from (("compare_swap", (0, *pair), {}) for pair in itertools.product(VALUES, VALUES))
    yield "write", (), {"offset": 1, "data": b"k"}
    yield "write", (), {"offset": 1}
    yield "write", (b"k", 1), {"offset": 2}
    yield "write", (b"k", 1, 2), {}
    yield "write", (b"k",), {"at": 2}
    yield "read", (), {"nbytes": 4}
    yield "fetch_add", (0,), {}
    yield "compare_swap", (16,), {"desired": 1, "expected": 0}
    yield "post_write", (b"k",), {"wr_id": 5, "offset": 2}
    yield "post_write", (b"k", 2, 5), {}


def outcomes(path, memory, access):
    """What each call returns or raises, and what it leaves in the buffers at both ends."""
    with softub.open(path=path, timeout=30) as device:
        segment = device.alloc(SIZE) if memory == "alloc" else device.register(bytearray(SIZE))
        segment.buffer[:] = pattern(SIZE)
        remote, jetty = device.import_segment(segment.grant(access)), device.create_jetty()
        seen = []
        for name, args, keywords in calls():
            try:
                if name.startswith("post"):
                    getattr(jetty, name)(remote, *args, **keywords)
                    result = repr(jetty.wait())
                else:
                    result = repr(getattr(remote, name)(*args, **keywords))
            except Exception as error:
                result = repr(error)
            state = zlib.crc32(pickle.dumps(args), zlib.crc32(segment.buffer))
            seen.append((name, result.replace(device.address, "PEER")[:300], state))
        return seen


def remove_shortcuts():
    """Put back the Python methods, from a second run of the modules that define them."""
    for kind, module in ((softub.RemoteSegment, _remote), (softub.Jetty, _jetty)):
        plain = runpy.run_path(module.__file__)[kind.__name__]
        names = [name for name, value in vars(kind).items() if inspect.ismethoddescriptor(value)]
        assert names
        for name in names:
            setattr(kind, name, types.FunctionType(vars(plain)[name].__code__, vars(module)))
            getattr(kind, name).__defaults__ = vars(plain)[name].__defaults__
            getattr(kind, name).__kwdefaults__ = vars(plain)[name].__kwdefaults__


@pytest.mark.parametrize("access", ["rwa", "r"])
def test_results_and_errors_are_the_same(spawn, path, memory, access):
    plain = spawn()
    plain.call(remove_shortcuts)
    assert outcomes(path, memory, access) == plain.call(outcomes, path, memory, access)


@pytest.mark.parametrize("access", ["rwa", "r"])
def test_both_paths_give_the_same_results_and_errors(memory, access):
    assert outcomes("direct", memory, access) == outcomes("wire", memory, access)


def test_help_shows_the_python_method():
    assert str(inspect.signature(softub.RemoteSegment.write)) == "(self, /, data, offset=0)"
    assert "Copy `data`" in softub.RemoteSegment.write.__doc__
