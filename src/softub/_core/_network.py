"""Where the devices of the flat fabric are, and TCP listeners beside them.

An EID holds only a hash of an IPv6 host. A locator is an EID with that host after a `%`, or any
other EID by itself, so it is what to give to a process that has no ticket from the device.
"""

import errno
import os
import socket
from contextlib import suppress
from ipaddress import IPv6Address

from softub._base import InvalidSetting, Loss, eid_text, is_flat, join_address
from softub._core import _native

Ports = tuple[int, int]

# A cause and a remedy, for each way in which an address rules out the wire.
UNROUTABLE: dict[int, str] = {
    Loss.OTHER_FAMILY: (
        "one end listens on IPv4 and the other on IPv6; give both an address= of the same family"
    ),
    Loss.UNKNOWN_HOST: (
        "its EID does not say which IPv6 host it is on; use a ticket from that host, write the "
        "EID as EID%HOST, or list the host in SOFTUB_PEERS"
    ),
}


def eid_host(eid: int) -> str:
    """Empty for an IPv6 host that this process has not learned."""
    return _native.eid_host(eid)


def eid_address(eid: int) -> str:
    """The device's name in error messages."""
    return _native.eid_address(eid) if is_flat(eid) else IPv6Address(eid).compressed


def is_ipv6(eid: int) -> bool:
    return is_flat(eid) and _native.is_ipv6(eid)


def locator_of(eid: str) -> str:
    number = int(IPv6Address(eid))
    return f"{eid_text(number)}%{host}" if is_ipv6(number) and (host := eid_host(number)) else eid


def locate(locator: str) -> int:
    """Learn the host, if there is one, and return the EID."""
    parsed = IPv6Address(locator)
    if parsed.scope_id:
        _native.learn_hosts(str(IPv6Address(parsed.scope_id)))
    return int(parsed)


def resolve_host(host: str) -> str:
    """As for a device, a name with addresses of both families gives an IPv4 one."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def source_toward(peer: str) -> str | None:
    """This host's address on the route to `peer`, if it has one. Nothing is sent."""
    with suppress(OSError, UnicodeError):
        host = resolve_host(peer)
        with socket.socket(family_of(host), socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))
            return str(probe.getsockname()[0])
    return None


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def listen_tcp(host: str, ports: Ports | None = None, backlog: int | None = None) -> socket.socket:
    """Listen on one of `ports`, which include both ends. The default is SOFTUB_PORTS, or any."""
    low, high = ports or _native.default_ports()
    # From the top, since devices take theirs from the bottom.
    for port in range(high, low - 1, -1):
        try:
            return socket.create_server(
                (host, port), family=family_of(host), backlog=backlog, dualstack_ipv6=host == "::"
            )
        except OSError as error:
            code = error.errno or 0
            if code != errno.EADDRINUSE:
                break
    where = join_address(host, low) if low == high else f"{host}, on a port from {low} to {high}"
    remedy = {
        errno.EADDRINUSE: "choose another port, or a wider range",
        errno.EACCES: "choose a port above 1023",
    }.get(code, "give an address of an interface that is up here")
    cause = os.strerror(code) if code > 0 else "the host is unknown"
    raise InvalidSetting(f"listening on {where}: {cause}; {remedy}")
