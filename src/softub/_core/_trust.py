"""Whom a listener or a caller deals with: holders of its key, anyone, or only its own user."""

import socket
from typing import NamedTuple

from softub._base import AccessDenied, Error, PeerLost
from softub._core import _native
from softub._core._key import Key

_TO_SHARE = (
    "give both ends one key from `softub keygen`, with key= or SOFTUB_KEY, or if you trust every "
    "user of this host, trusted=True or SOFTUB_TRUSTED=1"
)


class OtherUser(AccessDenied):
    """The peer is not known to be this user's, so no ticket goes to it or is taken from it."""


class Trust(NamedTuple):
    key: Key
    trusted: bool

    def check_peer(self, connection: socket.socket, peer: str, *, accepted: bool) -> None:
        """Raise unless the other end of a TCP connection is trusted, or is left to the key."""
        if not (self.key or self.trusted):
            check_owner(_native.owner_of_tcp_peer(connection.fileno(), accepted), peer)


def check_owner(owner: _native.Owner, peer: str) -> None:
    if error := owner_error(owner, peer):
        raise error


def owner_error(owner: _native.Owner, peer: str) -> Error | None:
    if owner is _native.Owner.OTHER_USER:
        return OtherUser(f"{peer} runs as another user, or on another host; to share, {_TO_SHARE}")
    if owner is _native.Owner.UNKNOWN:
        return OtherUser(
            f"this system does not say which user {peer} runs as, since neither sock_diag nor "
            f"/proc/net lists its sockets; {_TO_SHARE}"
        )
    if owner is _native.Owner.NOBODY:
        return PeerLost(f"{peer} has exited or closed its socket")
    return None
