"""Operations in progress, and the threads that run them in order."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from softub._base import TICK, Closed, Error, LimitReached, Stopwatch, Timeout
from softub.collectives import Pending

MAX_WAITING = 65_536
# How long a queue's thread waits for more work before it ends.
_IDLE_TIMEOUT = 1.0
# Only a future's callback can keep a thread for this long once its group has closed.
_JOIN_TIMEOUT = 5.0


class BaseWork(dist.Work):
    _outputs: list[Tensor]
    _recorded: Future[None] | None = None

    def record(self, title: str, inputs: list[Tensor]) -> None:
        """Show it in the profile, from now until it ends."""
        record = torch.autograd._record_function_with_args_enter(title, *inputs)
        self._recorded = Future[None]()
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, self._recorded)

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def boxed(self) -> Any:
        return held(self).boxed()

    def _end_record(self) -> None:
        recorded, self._recorded = self._recorded, None
        if recorded is not None:
            # Only an event that ends on another thread may overlap those that follow it.
            ender = threading.Thread(target=recorded.set_result, args=[None], name="softub-torch")
            ender.start()
            ender.join()


class Work(BaseWork):
    """torch's own work around a future hides its exception, and crashes DDP."""

    _error: Exception | None = None
    _done = False

    def __init__(
        self,
        action: str,
        task: Callable[[], Any],
        outputs: list[Tensor],
        timeout: float | None = None,
    ) -> None:
        super().__init__()
        self.action = action
        self._task: Callable[[], Any] | None = task
        self._outputs = outputs
        self._timeout = timeout
        # Held until it is done. An Event would cost as much as the rest of a small call.
        self._running = threading.Lock()
        self._running.acquire()
        # Made on demand, since a future costs more than all the rest of a blocking call.
        self._futures: list[Future[list[Tensor]]] = []

    def run(self) -> None:
        task, self._task = self._task, None
        assert task is not None
        try:
            task()
        except Exception as error:
            self._error = as_torch_error(error)
        if self._recorded is not None:
            self._end_record()
        self._done = True
        self._running.release()
        # Their callbacks run here, so what those submit is in the same order on every rank.
        for future in self._futures[:]:
            self._settle(future)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._done:
            # To torch, zero means none. The operation has the group's timeout in any case.
            seconds = timeout.total_seconds() if timeout else self._timeout
            stopwatch = Stopwatch()
            while not self._done:
                if self._running.acquire(timeout=max(0, min(seconds or TICK, TICK))):
                    self._running.release()
                elif seconds is not None and stopwatch.read() >= seconds:
                    raise not_done(self.action, seconds)
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> Future[list[Tensor]]:
        self._futures.append(future := Future[list[Tensor]]())
        if self._done:
            self._settle(future)
        # C++ sees an exception only if a callback raised it.
        return future.then(lambda done: done.value())

    def is_completed(self) -> bool:
        return self._done

    def exception(self) -> Exception | None:
        return self._error

    def _settle(self, future: Future[list[Tensor]]) -> None:
        try:
            self._futures.remove(future)
        except ValueError:
            return  # another thread has it
        if self._error is None:
            future.set_result(self._outputs)
        else:
            future.set_exception(self._error)


class Offloaded(BaseWork):
    """A collective that runs in native code, whatever this process's Python is doing."""

    def __init__(
        self, action: str, pending: Pending, outputs: list[Tensor], queue: "WorkQueue"
    ) -> None:
        super().__init__()
        self._action, self._pending, self._outputs, self._queue = action, pending, outputs, queue

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        if not self._pending.wait(seconds):
            assert seconds is not None
            raise not_done(self._action, seconds)
        if error := self.exception():
            raise error
        return True

    def get_future(self) -> Future[list[Tensor]]:
        # In the queue, so that later collectives wait for its callbacks.
        work = Work(self._action, self.wait, self._outputs)
        future = work.get_future()
        if self._pending.done:
            work.run()
        else:
            self._queue.submit(work)
        return future

    def is_completed(self) -> bool:
        return self._pending.done

    def exception(self) -> Exception | None:
        pending = self._pending
        if pending.error is not None:
            pending.error = as_torch_error(pending.error)
        return pending.error


class WorkQueue:
    """Runs work in order, on a thread that lasts while there is some."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Work] = deque()
        self._thread: threading.Thread | None = None
        # The thread that is running its work, which is the queue's own or a caller's.
        self._runner: int | None = None
        self._closed = False

    def submit(self, work: Work, *, blocking: bool = False) -> Work:
        """With `blocking`, the caller is about to wait, and may as well do the work."""
        me = threading.get_ident()
        with self._lock:
            if self._closed:
                raise for_torch(Closed, f"{work.action}: the process group has been destroyed")
            # A future's callback may wait for what it submits, as DDP's PowerSGD hook does.
            nested = self._runner == me
            if not nested and not (blocking and not self._waiting and self._runner is None):
                self._enqueue(work)
                return work
            self._runner = me
        try:
            work.run()
        finally:
            if not nested:
                self._release()
        return work

    def if_idle(self, start: Callable[[], Pending]) -> Pending | None:
        """Call `start`, unless it would then overtake some work."""
        with self._lock:
            idle = not (self._closed or self._waiting) and self._runner is None
            return start() if idle else None

    def drain(self, last: Callable[[], Any]) -> None:
        with suppress(Closed):
            self.submit(Work("shutdown", last, []), blocking=True).wait()

    def close(self) -> None:
        """Refuse new work, and join the thread. The caller must have aborted what it runs."""
        with self._lock:
            self._closed, thread = True, self._thread
            self._changed.notify()
        if thread is not None and thread is not threading.current_thread():
            thread.join(_JOIN_TIMEOUT)

    def _enqueue(self, work: Work) -> None:
        if len(self._waiting) >= MAX_WAITING:
            message = f"{work.action}: {MAX_WAITING:,} are pending; wait for some"
            raise for_torch(LimitReached, message)
        if self._thread is None:
            # A daemon, or a collective that nobody joins would hold up the process's exit.
            thread = threading.Thread(target=self._serve, name="softub-torch", daemon=True)
            thread.start()
            self._thread = thread
        self._waiting.append(work)
        self._changed.notify()

    def _release(self) -> None:
        with self._lock:
            self._runner = None
            if self._waiting:
                self._changed.notify()

    def _serve(self) -> None:
        def should_wake() -> bool:
            return self._runner is None if self._waiting else self._closed

        while True:
            with self._lock:
                self._changed.wait_for(should_wake, _IDLE_TIMEOUT)
                if not self._waiting:
                    self._thread = None
                    return
                if self._runner is not None:
                    continue
                work, self._runner = self._waiting.popleft(), threading.get_ident()
            try:
                work.run()
            finally:
                del work
                self._release()


class _Holder(dist.ProcessGroup):
    """torch's C++ takes hold of a work's Python half only when a process group returns it."""

    def __init__(self, work: dist.Work) -> None:
        super().__init__(0, 1)
        self._work = work

    def barrier(self, opts: Any) -> dist.Work:
        return self._work


def held(work: dist.Work) -> dist.Work:
    """The work for C++ to keep. A wait for one whose Python half has gone would never end."""
    if not isinstance(work, BaseWork):
        return work
    return dist.ProcessGroup.barrier(_Holder(work), dist.BarrierOptions())


def not_done(action: str, seconds: float) -> Error:
    return for_torch(
        Timeout,
        f"{action}: not done after {seconds:g} s, since some rank has not got that far. It goes "
        "on, and may be waited for again",
    )


def as_torch_error(error: Exception) -> Exception:
    if not isinstance(error, Error) or isinstance(error, dist.DistBackendError):
        return error
    return for_torch(type(error), str(error)).with_traceback(error.__traceback__)


def for_torch(kind: Any, message: str) -> Error:
    """The error as torch's too, since programs written for gloo catch RuntimeError."""
    return _joined(kind)(message)


@functools.cache
def _joined(kind: type[Error]) -> type[Error]:
    members = {
        "__module__": kind.__module__,
        "__reduce__": lambda self: (for_torch, (kind, str(self))),
    }
    return type(kind.__name__, (kind, dist.DistBackendError), members)
