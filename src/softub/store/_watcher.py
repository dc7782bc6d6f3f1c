"""A thread for all that needs the pool's directory, since no wait for that can be cut short."""

import logging
import math
import threading
import time
from collections.abc import Callable

from softub._base import TICK, Closed, Error, InvalidSetting, Stopwatch
from softub._coord import in_background
from softub.store._members import Members

_INTERVAL = 1.0
# The seconds with no progress after which the directory counts as silent.
MAX_WAIT = 2.0


class Watcher:
    """It updates `members` each second, and when it is asked to."""

    def __init__(
        self,
        members: Members,
        tidy: Callable[[], object],
        log: logging.LoggerAdapter[logging.Logger],
    ) -> None:
        # The store has other settings, or the pool is closed.
        self.refusal: Error | None = None
        # Why the last update failed, and when it ended.
        self.problem: Error | None = None
        self.updated_at = 0.0
        self._members, self._tidy, self._log = members, tidy, log
        self._changed = threading.Condition()
        self._asked = self._served = 0
        self._creates = self._is_closed = self._has_warned = False
        self._busy_since = math.inf
        members.on_progress = self._note_progress
        self._thread = in_background(self._run)

    def update(self, *, create: bool = False, max_wait: float = MAX_WAIT) -> bool:
        """Whether the members have been brought up to date since this was called."""
        with self._changed:
            self._asked = mine = self._asked + 1
            self._creates |= create
            self._changed.notify_all()
            # A directory that has been silent for that long is not waited for again.
            is_stuck = time.monotonic() - self._busy_since > max(max_wait, MAX_WAIT)
            waited, step = Stopwatch(), self._busy_since
            while self._served < mine and not (self._is_closed or is_stuck):
                if (left := max_wait - waited.read()) <= 0:
                    break
                self._changed.wait(min(TICK, left))
                if step != self._busy_since and max_wait >= MAX_WAIT:
                    waited, step = Stopwatch(), self._busy_since
            is_served = self._served >= mine
        if self.refusal:
            raise type(self.refusal)(*self.refusal.args)
        if not (is_served or self._is_closed) and max_wait >= MAX_WAIT:
            self._warn("the pool's directory does not answer")
        return is_served and self.problem is None

    def close(self, *, wait: bool = True) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if wait:
            self._thread.join(MAX_WAIT)

    def _note_progress(self) -> None:
        self._busy_since = time.monotonic()

    def _warn(self, cause: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._log.warning("goes on with the shards that it has open, since %s", cause)

    def _run(self) -> None:
        tidy_at = time.monotonic() + _INTERVAL
        try:
            while not isinstance(self.refusal, Closed):
                with self._changed:
                    self._changed.wait_for(
                        lambda: self._is_closed or self._asked > self._served,
                        tidy_at - time.monotonic(),
                    )
                    if self._is_closed:
                        return
                    asked, create, self._creates = self._asked, self._creates, False
                    self._note_progress()
                if is_due := time.monotonic() >= tidy_at:
                    tidy_at = time.monotonic() + _INTERVAL
                self._update(create, is_due)
                with self._changed:
                    self._served, self._busy_since = asked, math.inf
                    self._changed.notify_all()
        finally:
            self.close(wait=False)
            self._members.close()

    def _update(self, create: bool, tidies: bool) -> None:
        try:
            if tidies:
                self._tidy()
            self._members.update(create=create)
            self.refusal = self.problem = None
            self._has_warned = False
        except (Closed, InvalidSetting) as error:
            self.refusal = error.with_traceback(None)
        except Error as error:
            self.problem = error.with_traceback(None)
            self._warn(str(error))
        self.updated_at = time.monotonic()
