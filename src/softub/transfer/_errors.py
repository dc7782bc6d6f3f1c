"""Why a call fails. The engine logs these, and returns Mooncake's code in their place."""

from softub._base import AccessDenied, Error, PeerLost


class BadArgument(Error):
    """The call makes no sense."""


class Overlap(Error):
    """Some of that memory is registered already."""


class NotRegistered(AccessDenied):
    """No registration starts at that address, or holds that range."""


class Gone(PeerLost):
    """No engine has that name, which is known for certain, unlike after a silence."""


class HandshakeFailed(Error):
    """The peer refused the request, or is no engine of this version."""
