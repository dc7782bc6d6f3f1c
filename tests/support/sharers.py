"""Processes that run tests/system/coherence/programs.c on windows of one segment."""

import ctypes
import mmap
from pathlib import Path

import numpy as np
from support.confinement import forbid
from support.processes import MAX_WAIT, wait_until

import softub

PAGE = mmap.PAGESIZE
# The programs' control words follow their variables.
VARIABLES = 64 * PAGE
SIZE = VARIABLES + PAGE


class _Run(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_uint64)
        for name in ("control", "memory", "stride", "node", "nodes", "rounds", "timeout", "seen")
    ]


class Sharer:
    """A device, to be kept in another process with `Process.make`."""

    def __init__(self, library, userfaultfd, **settings):
        if not userfaultfd:
            forbid("userfaultfd")
        self.library = ctypes.CDLL(str(library))
        self.device = softub.open(**settings)
        self.segment = self.remote = None

    def lend(self):
        self.segment = self.device.alloc(SIZE)
        return self.segment.grant()

    def attach(self, ticket, **options):
        """`options` are for the variables' window. The control words' is always coherent."""
        self.remote = self.device.import_segment(ticket)
        source = self.segment or self.remote
        self.memory, self.control = source.map(0, VARIABLES, **options), source.map(VARIABLES)
        if self.memory.kind == "explicit":
            self.memory.prefetch(write=True)

    def detach(self):
        self.memory.close()
        self.control.close()
        self.remote.close()

    def kind(self):
        return self.memory.kind

    def has_userfaultfd(self):
        files = (each for each in Path("/proc/self/fd").iterdir() if each.is_symlink())
        return any("userfaultfd" in str(each.readlink()) for each in files)

    def run(self, program, *arguments, node, nodes, rounds, stride=PAGE, timeout=MAX_WAIT // 2):
        """What the program saw in each round, or None if it waited in vain."""
        seen = np.zeros(rounds, np.uint64)
        pointers = self.control.address, self.memory.address
        run = _Run(*pointers, stride, node, nodes, rounds, timeout, seen.ctypes.data)
        function = getattr(self.library, program)
        function.restype = ctypes.c_bool
        ended = function(ctypes.byref(run), *map(ctypes.c_uint64, arguments))
        return seen.tolist() if ended else None

    def load(self, offset):
        return int.from_bytes(self.memory.buffer[offset : offset + 8], "little")

    def request(self, offset, nodes):
        """Count in three words, by requests, while `nodes` contend. Returns how far it got."""
        remote, count = self.remote, 0
        wait_until(lambda: self.control.buffer[0] == nodes)
        while not self.control.buffer[8]:
            assert remote.fetch_add(offset, 1) == count
            count += 1
            remote.write(np.array([count], np.int64), offset + 8)
            remote.write_reduce(np.array([1], np.int64), offset + 16)
            assert np.frombuffer(remote.read(24, offset), np.int64).tolist() == [count] * 3
        return count
