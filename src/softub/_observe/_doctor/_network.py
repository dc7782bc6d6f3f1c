"""Networks that pass only some of a peer's traffic: UDP or TCP alone, or only short packets."""

import socket
from collections.abc import Iterator
from ipaddress import IPv6Address

import softub
from softub._base import headers, is_flat
from softub._core import eid_address, eid_host, is_on_this_host
from softub._observe._doctor._findings import Finding

_TIMEOUT = 2.0
SLOWER = "so bulk data goes by UDP, more slowly"


def is_remote(eid: int) -> bool:
    return is_flat(eid) and bool(eid_host(eid)) and not is_on_this_host(eid)


def tcp_failure(eid: int) -> str | None:
    """Why a peer does not answer on its TCP port, unless it does."""
    try:
        with socket.create_connection((eid_host(eid), eid & 0xFFFF), _TIMEOUT) as connection:
            # The kernel accepts for a stopped process too, but only a running one hangs up.
            connection.shutdown(socket.SHUT_WR)
            return "another program has it" if connection.recv(1) else None
    except OSError as error:
        return (error.strerror or "no answer").lower()


def check(device: softub.Device, locator: str) -> Iterator[Finding]:
    """For a peer that has answered an empty ping."""
    if not is_remote(eid := int(IPv6Address(locator))):
        return
    try:
        device.ping(locator, size=headers.MAX_SERVICE_MESSAGE)
    except softub.Error:
        cause = "short packets get through, but long ones are lost, so transfers fail"
        step = "give the path an MTU of at least 1,280 bytes, or let IPv4 fragments through"
        yield Finding("fault", "mtu", eid_address(eid), cause, step)
    if why := tcp_failure(eid):
        cause = f"UDP gets through, but TCP port {eid & 0xFFFF} does not ({why}), {SLOWER}"
        step = (
            "unless it has tcp=False, faults or a capture, admit TCP wherever UDP is admitted. A "
            "transfer engine cannot be called without it"
        )
        yield Finding("note", "firewall", eid_address(eid), cause, step)
