"""The store's exceptions."""

from softub._base import Error, OutOfMemory, public


@public("softub.store")
class StoreFull(OutOfMemory):
    """What is pinned, leased or being written leaves too little room for the object."""


@public("softub.store")
class ObjectTooLarge(Error, ValueError):
    """The object would not fit even if the store were empty."""


@public("softub.store")
class StoreUnavailable(Error):
    """None of the store's lenders answers, or it has none."""


@public("softub.store")
class StoreNotFound(Error, LookupError):
    """The pool has no store of that name."""
