"""Asking the well-known Jetties that a device serves by itself."""

import operator
import secrets
from ipaddress import AddressValueError
from typing import TYPE_CHECKING

from softub._base import AccessDenied, RequestFailed, Timeout, eid_text, headers
from softub._core._executor import take_error
from softub._core._jetty import Jetty
from softub._core._network import locate
from softub._core._receive_queue import ReceiveQueue
from softub._core._ticket import Ticket

if TYPE_CHECKING:
    from softub._core._device import Device

_MAX_LABEL = 256


def ping(device: "Device", eid: str, size: int, timeout: float | None) -> float:
    if not 0 <= operator.index(size) <= headers.MAX_SERVICE_MESSAGE:
        raise ValueError(f"size must be from 0 to {headers.MAX_SERVICE_MESSAGE:,}, got {size:,}")
    return ask(device, "ping of", eid, headers.PING_JETTY, bytes(size), timeout)[1]


def fetch(device: "Device", eid: str, label: str, timeout: float | None) -> Ticket:
    try:
        question = checked_label(label).encode()
        answer, _ = ask(device, "fetch from", eid, headers.TICKETS_JETTY, question, timeout)
    except AccessDenied:
        answer = b""  # a device has no Jetty 1 until it publishes something
    device._check_trusts(eid)
    if not answer:
        raise AccessDenied(f"fetch from {eid}: it has published no ticket as {label!r}")
    return Ticket.parse(answer)


def checked_label(label: str) -> str:
    if not isinstance(label, str):
        raise TypeError(f"label must be text, got {type(label).__name__}")
    if not 1 <= len(label.encode()) <= _MAX_LABEL:
        raise ValueError(f"label must have from 1 to {_MAX_LABEL} bytes, got {len(label.encode())}")
    return label


def ask(
    device: "Device", action: str, eid: str, service: int, question: bytes, timeout: float | None
) -> tuple[bytes, float]:
    """Return the answer, and the seconds that it took."""
    try:
        ticket = Ticket(kind="jetty", eid=eid_text(locate(str(eid))), id=service, token_value=0)
    except AddressValueError:
        raise ValueError("eid must be text such as device.eid or ticket.eid gives") from None
    receives = ReceiveQueue(device, 1, shared=False)
    receives._token = 0  # the service has no ticket, so it answers with token 0
    # Anyone can send to token 0, but only the service has seen this, and it echoes it.
    nonce = secrets.randbits(64) if service == headers.TICKETS_JETTY else None
    answer = bytearray(headers.MAX_SERVICE_MESSAGE)
    began = device._clock.now()
    with (
        device.import_jetty(ticket, timeout=timeout) as responder,
        Jetty(device, 1, "rol", receives=receives) as jetty,
    ):
        jetty.post_recv(answer)
        start = device._clock.now()
        # Unsignalled, so that the first completion is the answer or the reason why there is none.
        jetty.post_send(responder, question, immediate=nonce, signalled=False)
        longest = 2 * device.timeout if timeout is None else timeout
        try:
            (done,) = jetty.wait(timeout=max(0, began + longest - device._clock.now()))
        except Timeout:
            raise Timeout(
                f"{action} {responder._peer}: no answer came in {longest:g} s; check "
                "that its path setting, and this device's access list, let it reach this device"
            ) from None
        if done.error is not None:
            raise take_error(done)
        if done.immediate != nonce:
            raise RequestFailed(f"{action} {responder._peer}: another device answered; try again")
        return bytes(answer[: done.nbytes]), device._clock.now() - start
