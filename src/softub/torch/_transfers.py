"""Sends and receives in progress."""

import threading
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from softub._base import LimitReached
from softub.collectives import Group, Request
from softub.torch._tensors import fill, flat, is_plain
from softub.torch._work import Work, as_torch_error, not_done


def start_send(group: Group, tensor: Tensor, peer: int, tag: int) -> Request:
    return group._start_send(flat(tensor), peer, tag)


def start_recv(group: Group, tensor: Tensor, peer: int | None, tag: int) -> Request:
    elements = flat(tensor)
    on_filled = None if is_plain(tensor) else lambda: fill(tensor, elements)
    return group._start_recv(elements, peer, tag, on_filled)


class Transfer(dist.Work):
    """As on gloo, the group's timeout runs only while something waits for it."""

    def __init__(
        self, group: Group, request: Request, tensor: Tensor, timeout: Callable[[], float]
    ) -> None:
        super().__init__()
        if isinstance(request.error, LimitReached):
            raise as_torch_error(request.error)
        self._pairs, self._request = group._pairs, request
        self._tensor, self._timeout = tensor, timeout
        self._pairs.run_in_background()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._timeout()
        self._pairs.wait(self._request, seconds, give_up=not timeout)
        if not self._request.done:
            raise not_done(self._request.call, seconds)
        if error := self.exception():
            raise error
        return True

    def get_future(self) -> Future[list[Tensor]]:
        # On a thread of its own, since its callbacks may wait for other transfers.
        work = Work(self._request.call, self.wait, [self._tensor])
        future = work.get_future()
        threading.Thread(target=work.run, name="softub-torch", daemon=True).start()
        return future

    def is_completed(self) -> bool:
        return self._request.done

    def is_success(self) -> bool:
        return self._request.error is None

    def exception(self) -> Exception | None:
        request = self._request
        if request.error is not None:
            request.error = as_torch_error(request.error)
        return request.error

    def result(self) -> list[Tensor]:
        self.wait()
        return [self._tensor]

    def _source_rank(self) -> int | None:
        self.wait()
        return self._request.peer

    source_rank = _source_rank
