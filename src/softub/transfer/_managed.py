"""Managed buffers. Small ones share slabs, since each segment takes a descriptor and an import."""

import threading
from collections import defaultdict

from softub.transfer._batches import Batches
from softub.transfer._errors import BadArgument
from softub.transfer._regions import Regions

_MIN_SIZE = 4096
_MAX_SLAB_BUFFER = 4 << 20
_MIN_SLAB_SIZE = 4 << 20
_MIN_SLAB_BUFFERS = 8


class ManagedBuffers:
    def __init__(self, regions: Regions, batches: Batches) -> None:
        self._regions = regions
        self._batches = batches
        self._lock = threading.Lock()
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._sizes: dict[int, int] = {}

    def allocate(self, length: int) -> int:
        size = 1 << (max(length, _MIN_SIZE) - 1).bit_length()
        with self._lock:
            if size > _MAX_SLAB_BUFFER:
                address = self._regions.allocate(length)
            else:
                if not (free := self._free[size]):
                    slab = max(_MIN_SLAB_SIZE, _MIN_SLAB_BUFFERS * size)
                    start = self._regions.allocate(slab)
                    free.extend(reversed(range(start, start + slab, size)))
                address = free.pop()
            self._sizes[address] = size
        return address

    def free(self, address: int) -> None:
        with self._lock:
            if (size := self._sizes.pop(address, None)) is None:
                raise BadArgument(f"{address:#x} is not a managed buffer, or is free already")
        # Without the lock, since either may wait for a peer that is paused.
        try:
            if size > _MAX_SLAB_BUFFER:
                self._regions.unregister([address], managed=True)
                return
            self._batches.wait_until_unused([(address, size)])
        except BaseException:
            self._sizes[address] = size
            raise
        with self._lock:
            self._free[size].append(address)
