"""Running a call on the shards that answer, and deciding whether to wait for the rest."""

import logging
import math
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from secrets import randbits
from typing import Any, TypeAlias

from softub._base import (
    AcceleratorError,
    AccessDenied,
    Closed,
    PathUnavailable,
    PeerLost,
    Stopwatch,
    Timeout,
)
from softub._core import (
    DEFAULT_WAIT,
    Completion,
    StoreBatch,
    StoreSession,
    StoreShard,
    deadline_after,
    take_error,
)
from softub.memory import Pool, PoolExhausted, RegionNotFound
from softub.store._errors import StoreNotFound
from softub.store._members import MAX_SILENCE, Members, Shard, View, number_of
from softub.store._sizing import Sizing
from softub.store._watcher import MAX_WAIT, Watcher

_POLL_INTERVAL = 0.02
# The seconds for which puts may overlook room that a store of less than its size could have.
_GROWTH_INTERVAL = 0.1
# How often a call that does not wait is repeated, when the shards change under it.
_MAX_REPEATS = 4
# An epoch has the newest shard's number, a count of clears, and bits that tell racing ones apart.
_EPOCH_SHIFT, _EPOCH_STEP = 40, 1 << 16
# The ranges of digests that are listed side by side.
_RANGES = 960
_FIGURES = "capacity", "pinned", "objects", "hits", "stored", "evicted", "free"

_Failures: TypeAlias = list[tuple[int, Completion]]
# Runs on these shards for these seconds at most, and gives None if those are not enough.
_Work: TypeAlias = Callable[[list[StoreShard], float], _Failures | None]


class _Log(logging.LoggerAdapter[logging.Logger]):
    def __init__(self, logger: str, subject: str) -> None:
        super().__init__(logging.getLogger(logger))
        self._subject = subject

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[str, Any]:
        return f"{self._subject} {msg}", kwargs


def checked_store_name(pool: Pool, name: str) -> str:
    if not isinstance(pool, Pool):
        raise TypeError(f"expected a softub.memory.Pool, got {type(pool).__name__}")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9._-]{1,39}", name):
        raise ValueError(f"the name must be 1 to 39 letters, digits and . _ -, got {name!r}")
    return name


def delete_family(pool: Pool, prefix: str) -> None:
    """Again until there are none, since a handle may be making one."""
    while regions := pool._list_family(prefix).regions:
        with suppress(RegionNotFound):
            pool._survey(prefix).delete([each.id for each in regions])


class Shards:
    """One handle's. Any thread may use it."""

    def __init__(
        self, pool: Pool, name: str, sizing: Sizing | None, kind: str, logger: str
    ) -> None:
        self.session = StoreSession()
        self.label = f"the {kind} {name!r}"
        self.log = _Log(logger, self.label)
        self._pool = pool
        self._check_device = pool.device._native.check_open
        self._is_closed = False
        self._reported: weakref.WeakSet[threading.Event] = weakref.WeakSet()
        self._members = members = Members(pool, name, sizing, self.session, self.log)
        self._grows = sizing is not None and not sizing.takes_all
        # The thread does not keep a handle that has been dropped.
        tidy = weakref.WeakMethod(self._tidy)
        self._watcher = Watcher(members, lambda: (method := tidy()) and method(), self.log)
        weakref.finalize(self, self._watcher.close, wait=False).atexit = False
        try:
            self._open(sizing)
        except BaseException:
            self.close()
            raise

    @property
    def found(self) -> Sizing | None:
        """The settings that the store was made with, once a shard has answered."""
        return self._members.found

    def counters(self) -> dict[str, int]:
        return self.session.counters() | {"failures": self._members.failures}

    def refresh(self) -> None:
        self._check_open()
        self._watcher.update(create=True)

    def run(self, batch: StoreBatch, timeout: float | None = None) -> StoreBatch:
        """For any batch but a put."""
        if batch.must_reach_all:
            self._run_on_all(partial(self._work, batch), timeout)
        else:
            self._run(batch, timeout)
        self.session.count(batch)
        return batch

    def put(self, batch: StoreBatch, timeout: float | None = None, replace: bool = False) -> None:
        view = self._members.view
        if not view.shards or (
            view.is_short
            and self._grows
            and time.monotonic() > self._watcher.updated_at + _GROWTH_INTERVAL
        ):
            self._check_open()
            self._watcher.update(create=True, max_wait=_at_most(MAX_WAIT, timeout))
        try:
            if replace:
                self._run_on_all(partial(self._work, batch), timeout, together=True)
            else:
                self._run(batch, timeout)
        except AcceleratorError:
            self._tidy()
            raise
        self.session.count(batch)

    def clear(self, timeout: float | None) -> None:
        """Shards take an epoch from any message, so one that has it clears the rest."""
        deadline, session = deadline_after(timeout, time.monotonic()), self.session
        self._check_open()
        self._watcher.update(max_wait=_at_most(MAX_WAIT, timeout))
        while True:
            knew_all = self._attempt(self._probe, self._members.view, deadline)
            newest = max(session.newest_shard << _EPOCH_SHIFT, session.epoch)
            mine = (newest | _EPOCH_STEP - 1) + 1 + randbits(16)
            self._run_on_all(partial(self._announce, mine), time_left(deadline))
            # Or a silent shard had a later epoch, and so has ignored this one.
            if knew_all or session.epoch == mine:
                return

    def describe(self) -> list[dict[str, Any]]:
        self._check_open()
        self._watcher.update()
        view, found = self._members.view, dict[int, list[int]]()
        self._attempt(partial(self._probe, figures=found), view, math.inf)
        rows = []
        for each in *(shard.listed for shard in view.shards), *view.absent:
            figures = found.get(number_of(each))
            row = dict(zip(_FIGURES, figures[2:] if figures else repeat(0), strict=False))
            row["used"] = row["capacity"] - row.pop("free")
            state = "ready" if figures else "silent"
            rows.append(
                {"region": each.name, "lender": each.place.name, "state": state, "size": each.size}
                | row
            )
        return rows

    def list_keys(self) -> Iterator[list[bytes]]:
        """Those of each shard that answers, some at a time."""
        self._check_open()
        self._watcher.update()
        ends = [(1 << 64) * n // _RANGES - 1 for n in range(1, _RANGES + 1)]
        for shard in self._members.view.shards:
            starts = [(0, 0), *((end, (1 << 64) - 1) for end in ends[:-1])]
            cursors = [[*start, end] for start, end in zip(starts, ends, strict=True)]
            while cursors and (native := shard.enter()):
                try:
                    keys, cursors, failures = self.session.list_keys(native, cursors, MAX_SILENCE)
                finally:
                    shard.placed.leave()
                self._note(failures, [shard])
                yield keys

    def close(self) -> None:
        self._is_closed = True
        if not self._pool.device._native.inherited:
            self._watcher.close()

    def _open(self, sizing: Sizing | None) -> None:
        if not self._watcher.update(create=True, max_wait=self._pool.device.timeout + DEFAULT_WAIT):
            raise self._watcher.problem or Timeout("the pool's directory does not answer")
        view, pool, waited = self._members.view, self._pool, Stopwatch(2 * MAX_WAIT)
        # Another process may take seconds to make a large first shard.
        while (
            not view.shards
            and not all(each.is_ready for each in view.absent)
            and waited.read() < DEFAULT_WAIT
        ):
            time.sleep(_POLL_INTERVAL)
            self._watcher.update(create=True)
            view = self._members.view
        if view.shards or not view.is_complete or (sizing and sizing.takes_all):
            return
        if sizing is None:
            raise StoreNotFound(
                f"the pool {pool.name!r} does not have {self.label}; see `softub store list`"
            )
        if not pool._health.silent:
            cause = self._members.shortage or "no lender in reach has room for a shard"
            raise PoolExhausted(
                f"making {self.label} in the pool {pool.name!r}: {cause}; lend more with `softub "
                "pool lend SIZE` or pool.lend(size). A lender of softub 0.1 cannot hold one"
            )

    def _check_open(self) -> None:
        if self._is_closed:
            raise Closed(f"{self.label} is closed; open it again")
        self._pool._check_open()

    def _work(
        self, batch: StoreBatch, shards: list[StoreShard], seconds: float
    ) -> _Failures | None:
        view = self._members.view
        has_all = view.is_complete and len(shards) == len(view.shards)
        free = view.free_elsewhere
        if not has_all:
            free += sum(each.free for each in view.shards) - sum(each.free for each in shards)
        return self.session.run(
            batch, shards, view.capacity, has_all, max(0, free), seconds, MAX_SILENCE
        )

    def _probe(
        self, shards: list[StoreShard], seconds: float, figures: dict[int, list[int]] | None = None
    ) -> _Failures | None:
        """figures: gets those of each shard that answers, by its number."""
        found = self.session.describe(shards, 0, (0, 0), seconds, MAX_SILENCE)
        if found and figures is not None:
            figures |= found[0]
        return found and found[1]

    def _announce(self, epoch: int, shards: list[StoreShard], seconds: float) -> _Failures | None:
        self.session.epoch = max(self.session.epoch, epoch)
        return self._probe(shards, seconds)

    def _tidy(self) -> None:
        """Asking has the shards free what failed puts have left, and spreads what is known."""
        self._attempt(self._probe, self._members.view, math.inf)

    def _run(self, batch: StoreBatch, timeout: float | None) -> None:
        """With no timeout, what a silent shard has is a miss."""
        deadline = math.inf if timeout is None else deadline_after(timeout, time.monotonic())
        work, repeats = partial(self._work, batch), _MAX_REPEATS
        while True:
            view, newest = self._members.view, self.session.newest_shard
            if self._attempt(work, view, deadline) and view.shards:
                return
            self._catch_up(view, deadline)
            has_news = self._members.view is not view or self.session.newest_shard != newest
            if batch.find(0) < 0 or (view.is_complete and not (view.shards or has_news)):
                return
            if has_news and repeats:
                repeats -= 1
            elif timeout is None:
                return
            else:
                self._pause(deadline)

    def _run_on_all(self, work: _Work, timeout: float | None, *, together: bool = False) -> None:
        """together: it does not start until every shard can be used."""
        deadline, waited = deadline_after(timeout, time.monotonic()), Stopwatch(2 * MAX_WAIT)
        self._check_open()
        # No shard knows of one that was made while all were silent.
        self._watcher.update(max_wait=_at_most(MAX_WAIT, timeout))
        while not self._attempt(work, view := self._members.view, deadline, together):
            self._catch_up(view, deadline, eagerly=True)
            if apart := next((each for each in view.absent if each.place.distance is None), None):
                raise PathUnavailable(
                    f"{self.label} has a shard on the lender {apart.place.name!r}, and that or "
                    "this process listens on loopback; give each its host's address"
                )
            if timeout is None and waited.read() > self._pool.device.timeout + DEFAULT_WAIT:
                raise self._timeout()
            if self._members.view is view:
                self._pause(deadline)

    def _attempt(self, work: _Work, view: View, deadline: float, together: bool = False) -> bool:
        """Whether every shard of the store has done it."""
        self._check_device()
        held: list[Shard] = []
        natives: list[StoreShard] = []
        try:
            for shard in view.shards:
                if (native := shard.enter()) is not None:
                    held.append(shard)
                    natives.append(native)
            has_all = view.is_complete and len(held) == len(view.shards)
            if together and not (has_all and self.session.newest_shard <= view.newest):
                return False
            failures = work(natives, max(0.0, deadline - time.monotonic()))
        finally:
            for shard in held:
                shard.placed.leave()
        if failures is None:
            raise self._timeout()
        if failures:
            self._note(failures, held)
            return False
        return has_all and self.session.newest_shard <= view.newest

    def _note(self, failures: _Failures, shards: Sequence[Shard]) -> None:
        for place, completion in failures:
            error = take_error(completion)
            if isinstance(error, Timeout):
                silence = shards[place].placed.note_silence()
                if silence.over not in self._reported:
                    self._reported.add(silence.over)
                    name = shards[place].listed.place.name
                    self.log.warning("does without the lender %r while %s", name, str(silence))
            elif (
                isinstance(error, PeerLost | AccessDenied)
                or completion.status == "rem_unsupported_req"
            ):
                shards[place].has_failed = True
            else:
                is_gpu = completion.status == "loc_access"
                raise (AcceleratorError if is_gpu else type(error))(*error.args)

    def _catch_up(self, view: View, deadline: float, *, eagerly: bool = False) -> None:
        """Read the directory now, if that may bring a shard that a call has lacked."""
        self._check_open()
        if (
            (eagerly and view.absent)
            or self._watcher.refusal
            or not (view.shards or view.absent)
            or self.session.newest_shard > view.newest
            or any(shard.has_failed or shard.placed.has_ended for shard in view.shards)
        ):
            self._watcher.update(max_wait=_at_most(MAX_WAIT, time_left(deadline)))

    def _pause(self, deadline: float) -> None:
        if time.monotonic() >= deadline:
            raise self._timeout()
        time.sleep(min(_POLL_INTERVAL, time_left(deadline) or _POLL_INTERVAL))

    def _timeout(self) -> Timeout:
        return Timeout(
            f"not every lender of {self.label} has answered in time, and the call may have partly "
            "run; see `softub pool list`"
        )


def time_left(deadline: float) -> float | None:
    return None if deadline == math.inf else max(0.0, deadline - time.monotonic())


def _at_most(seconds: float, timeout: float | None) -> float:
    return seconds if timeout is None else min(seconds, timeout)
