"""Notices changes of a worker's weights, of which vLLM does not tell a connector."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from vllm.v1.worker.worker_base import WorkerBase

from softub import Unsupported


class WeightsWatch:
    def __init__(self, worker: Any) -> None:
        self.changed = False
        # What the weights have changed to, if other servers can know them by the same name.
        self.name: str | None = None
        call_before(worker, "update_weights", self._on_change)
        call_before(worker, "reload_weights", self._on_change)
        # The worker extensions of RL frameworks call this.
        call_before(worker.get_model(), "load_weights", self._on_change)

    @classmethod
    def of(cls, worker: Any) -> "WeightsWatch":
        if not hasattr(worker, "softub_watch"):
            worker.softub_watch = cls(worker)
        watch: WeightsWatch = worker.softub_watch
        return watch

    def _on_change(self) -> None:
        self.changed, self.name = True, None


def call_before(owner: Any, method: str, first: Callable[[], object]) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def both(*args: Any, **kwargs: Any) -> Any:
        first()
        return original(*args, **kwargs)

    setattr(owner, method, both)


def calling_worker() -> Any:
    """The worker that is making its connector, and passes it neither itself nor its model."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), WorkerBase):
            return caller
        frame = frame.f_back
    raise Unsupported("SoftubConnector cannot watch the weights of this version of vLLM")
