"""The pool's exceptions."""

import threading

from softub._base import AccessDenied, Error, LimitReached, OutOfMemory, Timeout, public
from softub._coord import StoreError


@public("softub.memory")
class PoolExhausted(OutOfMemory):
    """The lenders that can be reached have too little room."""


@public("softub.memory")
class QuotaExceeded(LimitReached):
    """The tenant would hold more than its quota."""


@public("softub.memory")
class LeaseExpired(AccessDenied):
    """This process was silent for its whole lease, or the region was deleted."""


@public("softub.memory")
class RegionExists(Error):
    """A region has that name already."""


@public("softub.memory")
class RegionNotFound(Error, LookupError):
    """No region has that name."""


@public("softub.memory")
class NameConflict(Error):
    """Several regions were made under that name, since the directory had lost the first."""


class Later(Error):
    """The directory has changed, or is about to. Read it again, and repeat the request."""


class Forgotten(Later, StoreError):
    """The directory has lost a region that may not have ended."""


class Silent(Timeout):
    """A peer has not answered for as long as this call would wait. It has not been given up."""

    def __init__(self, label: str, over: threading.Event, peer: str = "") -> None:
        super().__init__(f"{label} does not answer")
        # Its id.
        self.peer = peer
        # Set when it has answered, died or been given up.
        self.over = over


class Unusable(Error):
    """A lender cannot provide the memory that was reserved on it for a new region."""

    def __init__(self, lender: str, cause: Error) -> None:
        super().__init__(str(cause))
        self.lender = lender
