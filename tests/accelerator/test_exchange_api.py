"""Tensors that native code takes through DLPack's table of C functions, as it takes torch's.

The table here is made with ctypes. A process can learn one type, so each test has its own.
"""

import ctypes
import random
from ctypes import POINTER, PYFUNCTYPE, c_int, c_void_p, py_object

import numpy as np
import pytest
from support import gpu as gpus

import softub
from softub._core import Buffer, _native


class Tensor:
    """It has no `__dlpack__`, so what the table cannot give is refused."""

    def __init__(self, array, moved_by=0):
        self.array, self.moved_by = array, moved_by
        self.capsule = array.__dlpack__(stream=-1)


@PYFUNCTYPE(c_int, py_object, POINTER(gpus._DLTensor))
def describe(tensor, out):
    out[0] = gpus._tensor_in(tensor.capsule)
    out[0].data += tensor.moved_by
    return 0


@PYFUNCTYPE(c_int, c_int, c_int, POINTER(c_void_p))
def current_stream(kind, number, out):
    out[0] = gpus.current_stream(number).handle
    return 0


VERSION_1_3 = 3 << 32 | 1
TABLE = (c_void_p * 7)(
    VERSION_1_3, 0, 0, 0, 0, *(ctypes.cast(each, c_void_p) for each in (describe, current_stream))
)
NAME = b"dlpack_exchange_api"


def learn():
    new = PYFUNCTYPE(py_object, c_void_p, ctypes.c_char_p, c_void_p)
    _native.learn_tensor_type(Tensor, new(("PyCapsule_New", ctypes.pythonapi))(TABLE, NAME, None))


def move_after_the_stream(path):
    learn()
    with softub.open(path=path) as home, softub.open(path=path) as user:
        segment = home.alloc(4096)
        remote, array = user.import_segment(segment.grant()), gpus.empty(4096)
        rows = array.view(np.float16, (8, 256))
        with gpus.Stream():
            array.fill_late(data := random.randbytes(4096))
            remote.write(Tensor(rows))
        assert segment.buffer == data

        remote.read_many([(512 * n, Tensor(rows[7 - n])) for n in range(8)])
        assert array.tobytes() == b"".join(data[512 * n :][:512] for n in reversed(range(8)))


def leave_the_rest_to_python():
    learn()
    array = gpus.empty(4096)
    for tensor in (
        Tensor(array.view(np.uint8, (64, 64))[:, :8]),
        Tensor(array.view(np.complex64)),
        Tensor(array, moved_by=-array.address + 512),  # as when its storage has been freed
    ):
        with pytest.raises(TypeError, match="got Tensor"):
            Buffer.borrow(tensor, False, anywhere=True)


def number_the_layouts():
    learn()
    array = gpus.empty(64)
    views = (np.uint8, 64), (np.float16, 32), (np.int16, 32), (np.uint8, (8, 8)), (np.float16, 32)
    parts = [*(Tensor(array.view(*view)) for view in views), b"host"]
    buffers, layouts = Buffer.borrow_many(parts, False)
    assert layouts == [0, 1, 2, 3, 1, -1]
    assert [each.size for each in buffers] == [64] * 5 + [4]
    assert [each.device for each in buffers] == ["cuda:0"] * 5 + ["cpu"]


@pytest.mark.parametrize("path", ["auto", "wire"])
def test_a_tensor_moves_after_its_stream(spawn, path):
    spawn().call(move_after_the_stream, path)


def test_what_is_not_plainly_gpu_memory_is_left_to_python(spawn):
    spawn().call(leave_the_rest_to_python)


def test_tensors_of_one_type_and_shape_share_a_number(spawn):
    spawn().call(number_the_layouts)
