"""CUDA's driver API through ctypes: NVIDIA's under SOFTUB_TEST_CUDA=1, else the stand-in's."""

import ctypes
import functools
import os
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint64

REAL = os.environ.get("SOFTUB_TEST_CUDA") == "1"
SONAME = "libcuda.so.1"
# Holds the stand-in's path while the tests of tests/accelerator run.
STANDIN_VARIABLE = "SOFTUB_TEST_LIBCUDA"


class CudaError(Exception):
    """Its message is the error's name, such as CUDA_ERROR_INVALID_VALUE."""


@functools.cache
def library():
    """Load the driver without initialising it. softub's own dlopen then finds the same one."""
    return ctypes.CDLL(SONAME if REAL else os.environ[STANDIN_VARIABLE])


def load():
    """For `Process.call`: a process from the fork server does not see a new LD_LIBRARY_PATH."""
    library()


def call(function, *arguments):
    """Call a function, or the one of that name. Plain integers are passed as 64 bits."""
    if isinstance(function, str):
        function = getattr(library(), function)
    if result := function(*(c_uint64(a) if isinstance(a, int) else a for a in arguments)):
        name = c_char_p()
        library().cuGetErrorName(result, byref(name))
        raise CudaError(name.value.decode())


def get(function, *arguments):
    """Call a function whose first parameter receives an integer or a handle, and return that."""
    out = c_uint64()
    call(function, byref(out), *arguments)
    return out.value


def is_ready(query, handle):
    """The answer of cuStreamQuery or cuEventQuery."""
    try:
        call(query, handle)
    except CudaError as error:
        if str(error) != "CUDA_ERROR_NOT_READY":
            raise
        return False
    return True


@functools.cache
def primary_context(ordinal):
    call("cuInit", 0)
    return get("cuDevicePrimaryCtxRetain", get("cuDeviceGet", ordinal))


@contextmanager
def context(ordinal=0):
    """No context stays current afterwards, so softub cannot come to rely on the test's."""
    call("cuCtxPushCurrent_v2", primary_context(ordinal))
    try:
        yield
    finally:
        get("cuCtxPopCurrent_v2")


def attribute(address, number):
    """One answer of cuPointerGetAttributes."""
    out = c_uint64()
    outs = c_uint64(ctypes.addressof(out))
    call("cuPointerGetAttributes", 1, byref(c_int(number)), byref(outs), address)
    return out.value
