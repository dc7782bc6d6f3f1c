"""Mooncake's pool of registered buffers. Registering costs nothing here, so none is kept."""

import mmap
import threading
import weakref
from typing import Self

from softub.connectors._lookalikes._mooncake._client import Client
from softub.connectors._lookalikes._mooncake._types import address_of


class BufferPool:
    """Buffers are aligned to a page. `max_bytes` comes on top of the local buffer's size."""

    def __init__(
        self,
        store: Client,
        max_bytes: int = 0,
        min_size_class: int = 65_536,
        max_size_class: int | None = None,
        alignment: int = 8 << 20,
        block_on_exhaustion: bool = True,
        default_timeout: float | None = None,
        max_regions: int | None = None,
        prewarm_size: int | None = None,
        prewarm_count: int = 0,
    ) -> None:
        if alignment.bit_count() != 1:
            raise RuntimeError(f"alignment must be a power of two, not {alignment}")
        self._store, self._max_regions = store, max_regions
        self._max_bytes = store.local_buffer_size + (max_bytes or store.local_buffer_size)
        self._blocks, self._timeout = block_on_exhaustion, default_timeout
        self._changed = threading.Condition()
        self._leases = self._bytes = 0
        self._is_closed = False

    def acquire(
        self, size: int, block: bool | None = None, timeout: float | None = None
    ) -> "BufferLease":
        def has_room() -> bool:
            return self._bytes + size <= self._max_bytes and self._leases != self._max_regions

        if not 0 <= size <= self._max_bytes:
            raise RuntimeError(f"{size:,} bytes are beyond the buffer pool's capacity")
        waits = self._blocks if block is None else block
        timeout = self._timeout if timeout is None else timeout
        with self._changed:
            if not self._changed.wait_for(has_room, timeout if waits else 0):
                raise RuntimeError("the buffer pool is exhausted; release a lease")
            if self._is_closed:
                raise RuntimeError("the buffer pool is closed")
            lease = BufferLease(self, size)
            self._store.register_buffer(lease.ptr, size or 1)
            self._leases, self._bytes = self._leases + 1, self._bytes + size
        return lease

    buffer = acquire

    def close(self) -> None:
        with self._changed:
            if self._leases:
                raise RuntimeError("the buffer pool has active leases; release them first")
            self._is_closed = True

    def _give_back(self, address: int, size: int, memory: mmap.mmap) -> None:
        """It holds `memory` until now, so that no other buffer has that address yet."""
        with self._changed:
            self._store.unregister_buffer(address)
            self._leases, self._bytes = self._leases - 1, self._bytes - size
            self._changed.notify_all()


class BufferLease:
    def __init__(self, pool: BufferPool, size: int) -> None:
        self._pool, self._memory = pool, mmap.mmap(-1, size or 1, mmap.MAP_PRIVATE)
        self.ptr, self.size = address_of(self._memory), size
        self._end = weakref.finalize(self, pool._give_back, self.ptr, size, self._memory)
        self._end.atexit = False

    @property
    def buffer(self) -> memoryview:
        return memoryview(self._memory)[: self.size]

    def release(self) -> None:
        with self._pool._changed:
            try:
                self._memory.close()
            except BufferError:
                raise RuntimeError("the lease has exported views; drop them first") from None
            self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
