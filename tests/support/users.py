"""A device that uses one ticket, to be kept in another process with `Process.make`."""

import itertools
import zlib

from support.homes import pattern
from support.processes import MAX_WAIT

import softub


class User:
    def __init__(self, ticket, timeout=MAX_WAIT / 2, **settings):
        self.device = softub.open(timeout=timeout, **settings)
        self.remote = self.device.import_segment(ticket)

    def path(self):
        return self.remote.path, self.remote.reason

    def counters(self):
        return self.device.counters()

    def write(self, data, offset=0):
        self.remote.write(data, offset)

    def read(self, nbytes, offset=0):
        return self.remote.read(nbytes, offset)

    def write_and_read_back(self, size, offset=0, seed=0):
        """Write `pattern(size, seed)`, and return the checksum of what is then there."""
        self.remote.write(pattern(size, seed), offset)
        return zlib.crc32(self.remote.read(size, offset))

    def count(self, times, offset=0):
        return [self.remote.fetch_add(offset, 1) for _ in range(times)]

    def stream(self):
        """Fill the segment with ones, twos and threes in turn, until that raises."""
        for data in itertools.cycle([bytes([value]) * self.remote.size for value in (1, 2, 3)]):
            self.remote.write(data)
