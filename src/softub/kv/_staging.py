"""Moving blocks that are in GPU memory, by way of pinned buffers in which the CPU hashes them.

Nobody else writes to those buffers, so the bytes that are hashed are the bytes that the GPU gets or
gave. A copy straight from the shard could not promise that: a stalled writer may spoil a slot
during the copy, and a later put of the same key mend it before the hash, which leaves no trace in
the index.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import TypeAlias

from softub._base import Error
from softub._core import Buffer, Plan, copy_many, opcodes, wait_for_stream
from softub.kv._blocks import Batch, Blocks, Move, OnMoved
from softub.kv._table import Words

# The pinned memory of one call, unless two batches are more.
_MAX_BYTES = 64 << 20
# One core copies and hashes at about a sixth of PCIe's speed.
_MAX_THREADS = 8

_Moved: TypeAlias = tuple[Batch, Buffer, Words]


class LocalFailure(Exception):
    """An error of the caller's GPU or pinned memory, which must not be blamed on a lender."""

    def __init__(self, error: Error) -> None:
        super().__init__(*error.args)
        self.kind = type(error)


class Staging:
    """A handle's buffers and threads. It has none until a call has GPU memory."""

    def __init__(self, block_bytes: int, batch_blocks: int) -> None:
        self._block_bytes = block_bytes
        self._batch_blocks = batch_blocks
        self._idle: deque[Buffer] = deque()
        count = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
        self._threads = ThreadPoolExecutor(count, "softub")

    @contextmanager
    def mover(self, blocks: Blocks, count: int) -> Iterator[Move]:
        """Give what moves up to `count` of `blocks`.

        Whatever can fail or take long on the caller's side comes first, before a put evicts.
        """
        if (part := blocks.first_on_accelerator) is None:
            yield blocks.move
            return
        size = self._batch_blocks * self._block_bytes
        wanted = min(-(-count // self._batch_blocks), max(2, _MAX_BYTES // size))
        buffers: list[Buffer] = []
        try:
            with _locally():
                if not blocks.writable:
                    wait_for_stream(part.device, part.stream)
                while len(buffers) < wanted:
                    buffers.append(self._take(part.device, size))
            yield partial(self._move, blocks, buffers)
        finally:
            self._idle += buffers

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self._idle = deque(maxlen=0)  # which also drops those that calls give back

    def _take(self, device: str, size: int) -> Buffer:
        with suppress(IndexError):
            return self._idle.pop()
        return Buffer.pinned(device, size)

    def _move(
        self,
        blocks: Blocks,
        idle: list[Buffer],
        batches: Iterable[Batch],
        generation: int,
        on_moved: OnMoved,
    ) -> None:
        """Threads use the shards and hash, while the caller's own copies to or from the GPU."""
        pending: deque[Future[_Moved]] = deque()
        start = self._start if len(idle) > 1 else _run_now

        def finish_oldest() -> None:
            wait([pending[0]])
            batch, buffer, hashes = pending.popleft().result()
            idle.append(buffer)
            if blocks.writable:
                self._copy(blocks, batch, buffer)
            on_moved(batch, hashes)

        try:
            for batch in batches:
                if not idle:
                    finish_oldest()
                if not blocks.writable:
                    self._copy(blocks, batch, idle[-1])
                pending.append(
                    start(partial(self._exchange, blocks, batch, idle.pop(), generation))
                )
            while pending:
                finish_oldest()
        finally:
            # A put that has failed frees its slots, so none may still be written.
            wait(pending)

    def _start(self, work: Callable[[], _Moved]) -> Future[_Moved]:
        try:
            return self._threads.submit(work)
        except RuntimeError as error:
            # As at exit. When only a thread could not start, the work is queued and may still run.
            if not str(error).startswith("cannot schedule"):
                raise
        return _run_now(work)

    def _copy(self, blocks: Blocks, batch: Batch, buffer: Buffer) -> None:
        parts = [*chain.from_iterable(map(blocks.parts, batch.numbers.tolist()))]
        staged = buffer.view()[: len(batch.numbers) * self._block_bytes]
        with _locally():
            copy_many([(parts, staged) if blocks.writable else (staged, parts)])

    def _exchange(self, blocks: Blocks, batch: Batch, buffer: Buffer, generation: int) -> _Moved:
        nbytes = self._block_bytes
        staged = buffer.view()[: len(batch.numbers) * nbytes]
        opcode = opcodes.READ if blocks.writable else opcodes.WRITE
        batch.shard._run(Plan.of_rows(opcode, batch.offsets, staged))
        each = ([staged[start : start + nbytes]] for start in range(0, len(staged), nbytes))
        return batch, buffer, blocks.hashes(batch.numbers.tolist(), each, generation)


@contextmanager
def _locally() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise LocalFailure(error) from None


def _run_now(work: Callable[[], _Moved]) -> Future[_Moved]:
    future: Future[_Moved] = Future()
    future.set_result(work())
    return future
