"""Why a call fails. The engine logs these, and returns Mooncake's code in their place."""

from softub._base import AccessDenied, Error, Timeout


class BadArgument(Error):
    """An argument is not valid."""


class Overlap(Error):
    """Some of that memory is registered already."""


class NotRegistered(AccessDenied):
    """No registration starts at that address, or holds that range."""


class HandshakeFailed(Error):
    """The peer refused the request, or its answer is malformed."""


class GivenUp(Timeout):
    """The peer has been silent for the grace."""
