"""The requests that `softub perf` repeats, one class for each operation."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import count

import softub
from softub.cli._failure import Failure


class Workload(ABC):
    """Requests of one size. They move zeros until `arm`, so a warm-up cannot pass the check."""

    once: Callable[[], object]
    """Make one request and wait for it. A partial where possible, which adds no Python frame."""

    @abstractmethod
    def post(self, requests: int) -> None: ...

    def arm(self, data: bytes) -> None:  # noqa: B027
        """Called between the warm-up and the timed run."""

    def finish(self, data: bytes) -> bool:
        """End the run, and say whether what came back to this end is right."""
        return True


class Copies(Workload):
    """Reads or writes."""

    def __init__(
        self, jetty: softub.Jetty, remote: softub.RemoteSegment, size: int, *, reads: bool
    ) -> None:
        self._remote, self._local, self._reads = remote, bytearray(size), reads
        self._post = jetty.post_read if reads else jetty.post_write
        self.once = partial(remote.read_into if reads else remote.write, self._local)

    def post(self, requests: int) -> None:
        post, remote, local = self._post, self._remote, self._local
        for _ in range(requests):
            post(remote, local)

    def arm(self, data: bytes) -> None:
        memoryview(self._local)[:] = bytes(len(data)) if self._reads else data

    def finish(self, data: bytes) -> bool:
        return not self._reads or self._local == data


class FetchAdds(Workload):
    def __init__(self, jetty: softub.Jetty, remote: softub.RemoteSegment) -> None:
        self._jetty, self._remote = jetty, remote
        self.once = partial(remote.fetch_add, 0, 1)

    def post(self, requests: int) -> None:
        post, remote = self._jetty.post_atomic, self._remote
        for _ in range(requests):
            post(remote, "add", 0, 1)


class CompareSwaps(Workload):
    """Each swaps n for n + 1, so the word counts them only if all succeed, in order."""

    def __init__(self, jetty: softub.Jetty, remote: softub.RemoteSegment) -> None:
        self._jetty, self._remote, self._values = jetty, remote, count()
        self.once = self._swap

    def _swap(self) -> None:
        old = next(self._values)
        self._remote.compare_swap(0, old, old + 1)

    def post(self, requests: int) -> None:
        post, remote = self._jetty.post_atomic, self._remote
        for _ in range(requests):
            old = next(self._values)
            post(remote, "compare_swap", 0, old + 1, expected=old)


class Sends(Workload):
    def __init__(
        self, jetty: softub.Jetty, remote: softub.RemoteJetty, size: int, timeout: float
    ) -> None:
        self._jetty, self._remote, self._timeout = jetty, remote, timeout
        self._local = bytearray(size)
        self._echo: bytearray | None = None
        self.once = self._ping

    def _ping(self) -> None:
        if self._echo is None:
            self._echo = bytearray(len(self._local))
        self._jetty.post_recv(self._echo)
        self._jetty.post_send(self._remote, self._local)
        # One at a time: after a failed send, no echo would come to make it two.
        self._complete()
        self._complete()

    def _complete(self) -> None:
        try:
            (completion,) = self._jetty.wait(1, self._timeout)
        except softub.Timeout:
            raise Failure(f"the peer did not answer a message in {self._timeout:g} s") from None
        if completion.error is not None:
            raise completion.error

    def post(self, requests: int) -> None:
        post, remote, local = self._jetty.post_send, self._remote, self._local
        for _ in range(requests):
            post(remote, local)

    def arm(self, data: bytes) -> None:
        memoryview(self._local)[:] = data

    def finish(self, data: bytes) -> bool:
        # The immediate tells the peer that no more follow.
        self._jetty.post_send(self._remote, b"", immediate=0)
        self._complete()
        return self._echo is None or self._echo == data
