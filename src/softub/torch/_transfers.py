"""Sends and receives in progress."""

import threading
from datetime import timedelta

import numpy as np
from torch import Tensor
from torch.futures import Future

from softub._base import LimitReached, PeerLost, Stopwatch, Timeout
from softub.collectives import Group, Request
from softub.torch._tensors import fill, flat, is_plain
from softub.torch._work import BaseWork, Work, as_torch_error, for_torch, not_done

# torch's own tags have 32 bits.
_ROLL_CALL_TAGS = 1 << 40
# Time to take a message that has already come.
_LEAST_WAIT = 0.01


def start_send(group: Group, tensor: Tensor, peer: int, tag: int) -> Request:
    return group._start_send(tensor if is_plain(tensor) else flat(tensor), peer, tag)


def start_recv(group: Group, tensor: Tensor, peer: int | None, tag: int) -> Request:
    if is_plain(tensor):
        return group._start_recv(tensor, peer, tag)
    elements = flat(tensor)
    return group._start_recv(elements, peer, tag, lambda: fill(tensor, elements))


def call_roll(group: Group, number: int, seconds: float, name_all: bool) -> None:
    """A barrier at which rank 0 waits `seconds`, and then tells every rank who has not come."""
    tag, absent = _ROLL_CALL_TAGS + number, np.zeros(group.size, np.uint8)
    others = range(1, group.size)

    def succeeds(request: Request, timeout: float | None) -> bool:
        group._pairs.wait(request, timeout)
        return request.error is None

    if group.rank == 0:
        stopwatch = Stopwatch()
        for rank in others:
            arrival = group._start_recv(np.zeros(1, np.uint8), rank, tag)
            absent[rank] = not succeeds(arrival, max(seconds - stopwatch.read(), _LEAST_WAIT))
        # One that comes late finds its answer waiting.
        answers = {rank: group._start_send(absent, rank, tag) for rank in others}
        group._pairs.run_in_background()
        for rank in others:
            if not absent[rank]:
                succeeds(answers[rank], group.timeout)
    else:
        group._start_send(np.zeros(1, np.uint8), 0, tag)
        answer = group._start_recv(absent, 0, tag)
        if not succeeds(answer, seconds + (group.timeout or 0)):
            kind = Timeout if isinstance(answer.error, Timeout) else PeerLost
            raise for_torch(kind, f"monitored_barrier: rank 0 has not answered ({answer.error})")
    if ranks := np.flatnonzero(absent).tolist():
        # In gloo's words, which programs look for.
        who = f"Ranks {', '.join(map(str, ranks))}" if name_all else f"Rank {ranks[0]}"
        problem = f"[Rank 0]: {who} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms"
        if group.rank:
            problem = (
                f"Rank {group.rank} successfully reached monitoredBarrier, but received errors "
                f"while waiting for send/recv from rank 0: {problem}"
            )
        raise for_torch(Timeout, problem)


class Transfer(BaseWork):
    """As on gloo, the group's timeout runs only while something waits for it."""

    def __init__(self, group: Group, request: Request, tensor: Tensor) -> None:
        super().__init__()
        if isinstance(request.error, LimitReached):
            raise as_torch_error(request.error)
        self._pairs, self._request = group._pairs, request
        self._group, self._outputs = group, [tensor]
        self._pairs.run_in_background()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._group.timeout
        self._pairs.wait(self._request, seconds, give_up=not timeout)
        if not self._request.done:
            assert seconds is not None
            raise not_done(self._request.call, seconds)
        self._end_record()
        if error := self.exception():
            raise error
        return True

    def get_future(self) -> Future[list[Tensor]]:
        # On a thread of its own, since its callbacks may wait for other transfers.
        work = Work(self._request.call, self.wait, self._outputs)
        future = work.get_future()
        threading.Thread(target=work.run, name="softub-torch", daemon=True).start()
        return future

    def is_completed(self) -> bool:
        return self._request.done

    def exception(self) -> Exception | None:
        request = self._request
        if request.error is not None:
            request.error = as_torch_error(request.error)
        return request.error

    def _source_rank(self) -> int | None:
        self.wait()
        return self._request.peer

    source_rank = _source_rank
