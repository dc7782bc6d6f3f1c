"""A lock in remote memory."""

from typing import ClassVar

from softub._base import public
from softub._core import (
    DEFAULT_WAIT,
    Claim,
    ClaimQueue,
    Memory,
    Range,
    ThreadClaim,
    checked_timeout,
)


@public("softub.memory")
class Lock:
    """A fair lock in `SIZE` bytes at `offset`, which start as zeros. It is not reentrant.

    A holder that is killed, stopped or cut off for `lease` seconds loses it to the next waiter.
    The first user sets the lease, by default to its device's timeout. `timeout` is for `with`.
    """

    SIZE: ClassVar[int] = 4096

    def __init__(
        self,
        memory: Memory,
        offset: int = 0,
        *,
        lease: float | None = None,
        timeout: float | None = DEFAULT_WAIT,
    ) -> None:
        self._timeout = checked_timeout(timeout)
        self._queue = ClaimQueue("Lock", memory, offset, self.SIZE, lease, span=1)
        self._thread_claim = ThreadClaim()

    @property
    def lease(self) -> float:
        return self._queue.table.lease

    def request(self) -> Claim:
        """Join the queue, and return without waiting."""
        return self._request(self._timeout)

    def acquire(self, timeout: float | None = DEFAULT_WAIT) -> Claim:
        """Return a Claim that is held, or leave the queue and raise Timeout."""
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

    def _request(self, timeout: float | None) -> Claim:
        claim = Claim(self._queue, [Range(0, 1, write=True)], timeout)
        self._thread_claim.begin(claim, "release that one first")
        return claim

    def __repr__(self) -> str:
        return f"<{self._queue.table.name.removeprefix('the ')}>"
