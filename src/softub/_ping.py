"""Pinging a device through its responder."""

import time
from ipaddress import AddressValueError, IPv6Address
from typing import TYPE_CHECKING

from softub._errors import Timeout
from softub._jetty import Jetty
from softub._receive_queue import ReceiveQueue
from softub._remote import _take_error
from softub._ticket import Ticket

if TYPE_CHECKING:
    from softub._device import Device

_RESPONDER = 5


def ping(device: "Device", eid: str) -> float:
    try:
        ticket = Ticket(
            kind="jetty", eid=IPv6Address(str(eid)).exploded, id=_RESPONDER, token_value=0
        )
    except AddressValueError:
        raise ValueError("eid must be text such as device.eid or ticket.eid gives") from None
    receives = ReceiveQueue(device, 1, shared=False)
    receives._token = 0  # which the responder answers with, having no ticket
    with (
        device.import_jetty(ticket) as responder,
        Jetty(device, 1, "rol", receives=receives) as jetty,
    ):
        jetty.post_recv(bytearray())
        start = time.perf_counter()
        # Unsignalled, so that the first completion is the echo or the reason why there is none.
        jetty.post_send(responder, b"", signalled=False)
        try:
            (done,) = jetty.wait(timeout=2 * device.timeout)
        except Timeout:
            raise Timeout(
                f"ping of {responder._peer}: no echo came in {2 * device.timeout:g} s; check that "
                "its path setting lets it reach this device"
            ) from None
        if done.error is not None:
            raise _take_error(done)
        return time.perf_counter() - start
