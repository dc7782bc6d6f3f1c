"""Operations in progress, and the threads that run them in order."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from softub._base import Closed, Error, LimitReached, Timeout

MAX_WAITING = 65_536
MAX_QUEUES = 1024
# How long a queue's thread waits for more work before it ends.
_IDLE_TIMEOUT = 1.0


class Work(dist.Work):
    """torch's own work around a future hides its exception, and crashes DDP."""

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
        self._returned: Any = None
        self._error: Exception | None = None
        self._done = threading.Event()
        # Made on demand, since a future costs more than all the rest of a blocking call.
        self._futures: list[Future[list[Tensor]]] = []

    def run(self) -> None:
        task, self._task = self._task, None
        assert task is not None
        try:
            self._returned = task()
        except Error as error:
            self._error = for_torch(type(error), str(error)).with_traceback(error.__traceback__)
        except Exception as error:
            self._error = error
        self._done.set()
        # Their callbacks run here, so what those submit is in the same order on every rank.
        for future in self._futures[:]:
            self._settle(future)

    def wait(self, timeout: timedelta | None = None) -> bool:
        # To torch, zero means none. The operation has the group's timeout in any case.
        seconds = timeout.total_seconds() if timeout else self._timeout
        if not self._done.is_set() and not self._done.wait(seconds):
            raise for_torch(
                Timeout,
                f"{self.action}: not done after {seconds:g} s, since some rank has not got that "
                "far. It goes on, and may be waited for again",
            )
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> Future[list[Tensor]]:
        self._futures.append(future := Future[list[Tensor]]())
        if self._done.is_set():
            self._settle(future)
        # C++ sees an exception only if a callback raised it.
        return future.then(lambda done: done.value())

    def is_completed(self) -> bool:
        return self._done.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        self.wait()
        return int(self._returned)

    source_rank = _source_rank

    def _settle(self, future: Future[list[Tensor]]) -> None:
        try:
            self._futures.remove(future)
        except ValueError:
            return  # another thread has it
        if self._error is None:
            future.set_result(self._outputs)
        else:
            future.set_exception(self._error)


class _Queue:
    def __init__(self, lock: threading.Lock) -> None:
        self.waiting: deque[Work] = deque()
        self.changed = threading.Condition(lock)
        self.thread: threading.Thread | None = None
        # The thread that is running its work, which is the queue's own or a caller's.
        self.runner: int | None = None

    def is_idle(self) -> bool:
        return not self.waiting and self.runner is None

    def can_run(self) -> bool:
        return bool(self.waiting) and self.runner is None


class WorkQueues:
    """Each queue runs its work in order, and queues do not wait for each other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[Hashable, _Queue] = {}
        self._closed = False

    def submit(self, key: Hashable, work: Work, *, blocking: bool = False) -> Work:
        """With `blocking`, the caller is about to wait, and may as well do the work."""
        me = threading.get_ident()
        with self._lock:
            queue = self._queue_for(key, work)
            # A future's callback may wait for what it submits, as DDP's PowerSGD hook does.
            nested = queue.runner == me
            if not nested and not (blocking and queue.is_idle()):
                self._enqueue(key, queue, work)
                return work
            queue.runner = me
        try:
            work.run()
        finally:
            if not nested:
                self._release(queue)
        return work

    def drain(self, key: Hashable) -> None:
        with suppress(Closed):
            self.submit(key, Work("shutdown", lambda: None, []), blocking=True).wait()

    def close(self, timeout: float) -> None:
        """Refuse new work, and join the threads. The caller must have aborted what they run."""
        with self._lock:
            self._closed = True
            threads = [queue.thread for queue in self._queues.values() if queue.thread]
            for queue in self._queues.values():
                queue.changed.notify_all()
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(timeout)

    def _queue_for(self, key: Hashable, work: Work) -> _Queue:
        if self._closed:
            raise for_torch(Closed, f"{work.action}: the process group has been destroyed")
        if key not in self._queues:
            if len(self._queues) >= MAX_QUEUES:
                self._drop_idle()
            if len(self._queues) >= MAX_QUEUES:
                raise for_torch(
                    LimitReached,
                    f"{work.action}: {MAX_QUEUES:,} pairs of peer and tag have work pending; wait "
                    "for some, or use fewer tags",
                )
            self._queues[key] = _Queue(self._lock)
        return self._queues[key]

    def _drop_idle(self) -> None:
        for key, queue in list(self._queues.items()):
            if queue.is_idle():
                del self._queues[key]
                queue.changed.notify_all()

    def _enqueue(self, key: Hashable, queue: _Queue, work: Work) -> None:
        if len(queue.waiting) >= MAX_WAITING:
            message = f"{work.action}: {MAX_WAITING:,} are pending; wait for some"
            raise for_torch(LimitReached, message)
        if queue.thread is None:
            # A daemon, or a receive that nobody answers would hold up the process's exit.
            thread = threading.Thread(
                target=self._serve, args=(key, queue), name="softub-torch", daemon=True
            )
            thread.start()
            queue.thread = thread
        queue.waiting.append(work)
        queue.changed.notify_all()

    def _release(self, queue: _Queue) -> None:
        with self._lock:
            queue.runner = None
            if queue.waiting:
                queue.changed.notify()

    def _serve(self, key: Hashable, queue: _Queue) -> None:
        def should_wake() -> bool:
            unwanted = self._closed or self._queues.get(key) is not queue
            return queue.can_run() or (unwanted and not queue.waiting)

        while True:
            with self._lock:
                queue.changed.wait_for(should_wake, _IDLE_TIMEOUT)
                if not queue.waiting:
                    queue.thread = None
                    return
                if not queue.can_run():
                    continue
                work, queue.runner = queue.waiting.popleft(), threading.get_ident()
            try:
                work.run()
            finally:
                del work
                self._release(queue)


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
