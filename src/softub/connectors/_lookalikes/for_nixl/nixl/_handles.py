"""Prepared lists of descriptors, and transfers."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from softub.transfer import TransferOpcode

from ._bindings import (
    Words,
    nixl_mem_t,
    nixlInvalidParamError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlRepostActiveError,
    nixlXferTelemetry,
)
from ._memory import Table
from ._peers import Peer

# The engine's thread needs the GIL to hand a transfer to the executor. Posting leaves it that long,
# so that the bytes move whatever the caller does next, and polling does likewise.
_POST_WAIT = 500e-6
_POLL_WAIT = 50e-6
_RELEASE_WAIT = 1.0


class Side(NamedTuple):
    """One end's descriptors, which have been found inside `table`."""

    kind: nixl_mem_t
    rows: Words
    table: Table


class nixl_prepped_dlist_handle:
    """`peer` is None for the initiator's side. Rows with a stride and a count stand for runs."""

    def __init__(self, peer: Peer | None, kind: nixl_mem_t, rows: Words, table: Table) -> None:
        self.peer = peer
        self._count = len(rows)
        # The index of each run's first descriptor.
        self._firsts: np.ndarray | None = None
        if rows.shape[1] == 3:
            table.check(kind, rows)
        else:
            table.check(kind, _extents(rows))
            counts = rows[:, 4].astype(np.int64)
            self._firsts, self._count = counts.cumsum() - counts, int(counts.sum())
        self._side: Side | None = Side(kind, rows, table)

    def pick(self, indices: Any) -> Side:
        if (side := self._side) is None:
            raise nixlInvalidParamError("the list has been released")
        chosen = np.asarray(indices).astype(np.int64)
        if chosen.ndim != 1 or len(chosen) == 0 or chosen.min() < 0 or chosen.max() >= self._count:
            raise nixlInvalidParamError(f"give one or more indices from 0 to {self._count - 1}")
        if self._firsts is None:
            return side._replace(rows=side.rows[chosen])
        runs = self._firsts.searchsorted(chosen, "right") - 1
        rows = side.rows[runs]
        rows[:, 0] += (chosen - self._firsts[runs]).astype(np.uint64) * rows[:, 3]
        return side._replace(rows=rows[:, :3])

    def release(self) -> None:
        self._side = None


def _extents(runs: Words) -> Words:
    """From the first byte of each run to its last."""
    _, lengths, _, strides, counts = runs.T
    too_long = strides.astype(float) * counts >= 2.0**62
    if ((counts == 0) | (strides < lengths) | (strides == 0) | too_long).any():
        raise nixlNotFoundError("a run needs a count, and a stride of at least its length")
    extents = runs[:, :3].copy()
    extents[:, 1] += strides * (counts - 1)
    return extents


class _Run:
    """One posting of a transfer."""

    def __init__(self, peer: Peer, submit: Callable[[], Future[None]]) -> None:
        self.started = time.monotonic_ns()
        self.outcome = submit()
        self.posted = self.finished = time.monotonic_ns()
        self.error: Exception | None = None
        self.ended = threading.Event()
        self._peer = peer
        self.outcome.add_done_callback(self._finish)

    def state(self, wait: float) -> str:
        if not self.ended.wait(wait):
            return "PROC"
        if self.error is not None:
            raise type(self.error)(*self.error.args)
        return "DONE"

    def _finish(self, outcome: Future[None]) -> None:
        self.finished = time.monotonic_ns()
        if not outcome.cancelled() and (error := outcome.exception()) is not None:
            self.error = self._peer.note(error)
        self.ended.set()


class nixl_xfer_handle:
    def __init__(
        self,
        opcode: TransferOpcode,
        local: Side,
        remote: Side,
        peer: Peer,
        message: bytes,
        *,
        merged: bool,
    ) -> None:
        """`merged` counts neighbouring descriptors as one. The engine joins them in any case."""
        if not np.array_equal(local.rows[:, 1], remote.rows[:, 1]):
            raise nixlInvalidParamError("the sides differ in their descriptors' number or lengths")
        self.opcode, self.local, self.peer, self.message = opcode, local, peer, message
        self.columns = np.array([local.rows[:, 0], remote.rows[:, 0], local.rows[:, 1]])
        self._merged = merged
        self._run: _Run | None = None
        self._released = False

    def post(self, submit: Callable[[], Future[None]]) -> str:
        self._check_held()
        if self._run is not None and not self._run.ended.is_set():
            raise nixlRepostActiveError("the transfer is still running")
        self._run = _Run(self.peer, submit)
        return self._run.state(_POST_WAIT)

    def state(self) -> str:
        return self._last_run().state(_POLL_WAIT)

    def telemetry(self) -> nixlXferTelemetry:
        if (run := self._last_run()).state(0) != "DONE":
            raise nixlNotPostedError("the transfer is still running")
        ends, lengths = self.columns[:2], self.columns[2]
        joins = (ends[:, :-1] + lengths[:-1] == ends[:, 1:]).all(0).sum() if self._merged else 0
        return nixlXferTelemetry(
            startTime=run.started // 1000,
            postDuration=(run.posted - run.started) // 1000,
            xferDuration=(run.finished - run.started) // 1000,
            totalBytes=int(lengths.sum()),
            descCount=len(lengths) - int(joins),
        )

    def release(self) -> None:
        """Once it returns, the transfer touches no memory."""
        run = self._run
        if run is not None and not run.outcome.cancel() and not run.ended.wait(_RELEASE_WAIT):
            raise nixlRepostActiveError(
                "the transfer is still running; leave its memory alone, and release it later"
            )
        self._released = True

    def _check_held(self) -> None:
        if self._released:
            raise nixlInvalidParamError("the transfer has been released")

    def _last_run(self) -> _Run:
        self._check_held()
        if self._run is None:
            raise nixlNotPostedError("call transfer first")
        return self._run
