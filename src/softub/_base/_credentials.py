"""Who is at the other end of a Unix socket."""

import socket
import struct

_UCRED = struct.Struct("iII")


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The pid and the uid."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    pid, uid, _ = _UCRED.unpack(peer)
    return pid, uid
