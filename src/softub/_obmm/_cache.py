"""A host's cache of one region: shared memory that its processes map in place of the Home's."""

import errno
import mmap

import numpy as np

from softub._base import available_memory
from softub._core import Device, RemoteSegment, memfd_create
from softub._obmm._types import Refusal, runs

# The longest masked write.
_BLOCK = 1024
_STEP = 1 << 20
# Asking how much memory is left takes longer than a small fetch.
_CHECK_MEMORY_FROM = 16 << 20


class Cache:
    """Ranges are in bytes, and cover whole pages. A page takes memory from its first fetch."""

    def __init__(self, device: Device, home: RemoteSegment, start: int, size: int) -> None:
        self._home = home
        self._start = start
        self._file = open(memfd_create("softub-obmm-cache"), "r+b", buffering=0)  # noqa: SIM115
        self._file.truncate(size)
        self._bytes = np.frombuffer(mmap.mmap(self.fileno(), size), np.uint8)
        # For pages that may be written: what they held when last in step with the Home.
        # A file too, since the kernel refuses anonymous memory that is larger than the machine's.
        with open(memfd_create("softub-obmm-twin"), "r+b", buffering=0) as twin:
            twin.truncate(size)
            self._twin = np.frombuffer(mmap.mmap(twin.fileno(), size), np.uint8)
        self._jetty = device.create_jetty(depth=_STEP // _BLOCK)

    def fileno(self) -> int:
        return self._file.fileno()

    def fetch(self, start: int, end: int) -> None:
        self._check_room(end - start)
        self._home.read_into(self._bytes[start:end].data, self._start + start)

    def make_twin(self, start: int, end: int) -> None:
        """Copy pages before stores are allowed, so that `write_back` can find the changes."""
        self._check_room(end - start)
        self._twin[start:end] = self._bytes[start:end]

    def write_back(self, start: int, end: int) -> None:
        """Send the bytes that changed, and no others. After a failure, it may be tried again."""
        for at in range(start, end, _STEP):
            step = slice(at, min(at + _STEP, end))
            if not np.array_equal(self._bytes[step], self._twin[step]):
                # A copy, since a process that is exiting may still store.
                data = self._bytes[step].copy()
                self._send(data.data, (data != self._twin[step]).data, self._start + at)
                self._twin[step] = data

    def close(self) -> None:
        self._jetty.close()
        self._file.close()

    def _send(self, data: memoryview, changed: memoryview, offset: int) -> None:
        blocks = np.asarray(changed).reshape(-1, _BLOCK)
        whole = np.asarray(blocks.all(axis=1))
        posted = 0
        try:
            for first, last in runs(whole):
                part = data[first * _BLOCK : last * _BLOCK]
                self._jetty.post_write(self._home, part, offset + first * _BLOCK)
                posted += 1
            masks = np.packbits(blocks, axis=1, bitorder="little")
            for block in np.flatnonzero(blocks.any(axis=1) & ~whole).tolist():
                at = block * _BLOCK
                mask = int.from_bytes(masks[block].tobytes(), "little")
                self._jetty.post_write(self._home, data[at : at + _BLOCK], offset + at, mask=mask)
                posted += 1
        finally:
            # The device's own timeout ends each request.
            completions = self._jetty.wait(posted, timeout=None) if posted else []
        for completion in completions:
            if completion.error is not None:
                raise completion.error

    def _check_room(self, size: int) -> None:
        room = available_memory() if size >= _CHECK_MEMORY_FROM else None
        if room is not None and size > room:
            raise Refusal(
                errno.ENOMEM,
                f"a right over {size:,} bytes needs as much cache, and this host has {room:,} "
                "free; map with PROT_NONE and own less at a time",
                loud=True,
            )
