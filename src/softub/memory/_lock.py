"""A lock in remote memory."""

from typing import ClassVar

from softub._base import public
from softub._core import Claim, ClaimQueue, Memory, Range, ThreadClaim, Wait


@public("softub.memory")
class Lock:
    """A fair lock in `SIZE` bytes at `offset`, which start as zeros. It is not reentrant.

    A holder that dies loses it at once. One that is stopped or cut off loses it after `lease`
    seconds, and the Home refuses its writes until it has released it.
    The first user sets the lease, by default to its device's timeout. `timeout` is for `with`.
    """

    SIZE: ClassVar[int] = 4096

    def __init__(
        self,
        memory: Memory,
        offset: int = 0,
        *,
        lease: float | None = None,
        timeout: Wait = ...,
    ) -> None:
        self._queue = ClaimQueue("Lock", memory, offset, self.SIZE, lease, span=1)
        self._queue.table.seconds(timeout)
        self._timeout = timeout
        self._thread_claim = ThreadClaim()

    @property
    def lease(self) -> float:
        return self._queue.table.lease

    def request(self) -> Claim:
        """Join the queue, and return without waiting."""
        return self._request(self._timeout)

    def acquire(self, timeout: Wait = ...) -> Claim:
        """Return a Claim that is held, or leave the queue and raise Timeout."""
        with self._queue.table.limited(timeout):
            return self._request(timeout).__enter__()

    def release(self) -> None:
        """Release this thread's claim."""
        if not self._thread_claim.claim or self._thread_claim.claim._ended:
            raise ValueError(f"this thread has no claim on {self._queue.table.name} to release")
        self._thread_claim.claim.release()

    def __enter__(self) -> Claim:
        return self.acquire(self._timeout)

    def __exit__(self, *exception: object) -> None:
        if self._thread_claim.claim:
            self._thread_claim.claim.__exit__(*exception)

    def _request(self, timeout: Wait) -> Claim:
        claim = Claim(self._queue, [Range(0, 1, write=True)], timeout)
        self._thread_claim.begin(claim, "release that one first")
        return claim

    def __repr__(self) -> str:
        return f"<{self._queue.table.name.removeprefix('the ')}>"
