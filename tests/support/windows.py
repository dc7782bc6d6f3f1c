"""Homes and users of windows."""

import ctypes
import signal
import zlib

import numpy as np
import pytest
from support.homes import Home, pattern

import softub

MIB = 1 << 20
PAGE = 4096


def filled_home(size=MIB, memory="alloc", seed=0, **settings):
    """A Home whose segment holds `pattern(size, seed)`."""
    home = Home(memory, size, **settings)
    home.poke(pattern(size, seed))
    return home


def as_array(window, dtype=np.uint8):
    return np.frombuffer(window.buffer, dtype)


def mapped(remote, offset=0, nbytes=None, **options):
    """A window that is ready for loads and stores, whatever its kind."""
    window = remote.map(offset, nbytes, **options)
    if window.kind == "explicit":
        window.prefetch()
    return window


class Mapper:
    """A device with a window, to be kept in another process with `Process.make`."""

    def __init__(self, ticket, options=None, **settings):
        self.device = softub.open(**settings)
        self.window = mapped(self.device.import_segment(ticket), **(options or {}))

    def kind(self):
        return self.window.kind

    def checksum(self):
        return zlib.crc32(self.window.buffer)

    def store(self, data, offset=0):
        self.window.buffer[offset : offset + len(data)] = data

    def load(self, nbytes, offset=0):
        return bytes(self.window.buffer[offset : offset + nbytes])

    def prefetch(self, *args, **options):
        self.window.prefetch(*args, **options)

    def flush(self, *args):
        self.window.flush(*args)

    def with_numpy(self):
        """Like the next two: replace each 32-bit x with 3x + 1, and return the sum from before."""
        words = as_array(self.window, np.int32)
        before = int(words.sum(dtype=np.int64))
        words *= 3
        words += 1
        self.window.flush()
        return before

    def with_torch(self):
        import torch

        words = torch.frombuffer(self.window.buffer, dtype=torch.int32)
        before = int(words.sum(dtype=torch.int64))
        words.mul_(3).add_(1)
        self.window.flush()
        return before

    def with_c(self, library):
        function = ctypes.CDLL(str(library)).triple_and_add_one
        function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_size_t], ctypes.c_int64
        before = function(self.window.address, self.window.size // 4)
        self.window.flush()
        return before


def assert_bus_error(mapper, method, *args):
    """The call ends the mapper's process."""
    with pytest.raises(AssertionError, match=f"died: -{signal.SIGBUS.value}"):
        getattr(mapper, method)(*args)
