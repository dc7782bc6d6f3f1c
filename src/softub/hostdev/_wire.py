"""Both ends' requests under CFG 6: reads and writes over CTP, and configuration messages."""

import math
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from softub._base import PathUnavailable, eid_text, is_flat
from softub._core import Completion, Data, Device, Ticket, _native, eid_address, opcodes
from softub._management import SHORT_EID
from softub.hostdev import _layout
from softub.hostdev._layout import Kind

ADDRESS_SPACE = (1 << 63) - 1
# A message goes at least this many times within a timeout.
_TRIES = 4
# The most seconds between two looks at whether a silent peer is still in the fabric.
LOOK_EVERY = 0.5


def check_managed(action: str, device: Device) -> None:
    if not isinstance(device, Device):
        raise TypeError(f"{action}: expected a Device, got {type(device).__name__}")
    device._native.check_open()
    if is_flat(device._native.eid):
        raise PathUnavailable(
            f"{action}: the host-device mode needs CNAs, which only a managed fabric has; open the "
            "device with Fabric.open, or with softub.open(fabric=..., node=...)"
        )


class Space(_native.Remote):
    """All that lies under one TokenID of another Entity. Any thread may use it."""

    def __init__(self, device: Device, eid: int, token_id: int, token_value: int) -> None:
        super().__init__(device._native, eid, token_id, token_value, 0, ADDRESS_SPACE)
        self._spare_jetties: list[_native.Jetty] = []
        # A failed completion is explained from these, as for an imported segment.
        self._device = device
        self._peer = eid_address(eid)
        self._connected = True
        self._ticket = Ticket(
            kind="segment", eid=eid_text(eid), id=token_id, token_value=0, size=ADDRESS_SPACE
        )

    def call(self, opcode: int, data: Data, address: int) -> Completion:
        try:
            jetty = self._spare_jetties.pop()
        except IndexError:
            modes = opcodes.MODES["roi"], opcodes.TRANSPORTS["ctp"]
            jetty = _native.Jetty(self._device._native, 1, *modes, compact=True)
        try:
            completion = jetty._call(self, opcode, data, opcodes.as_offset(address), 0)
        except BaseException:
            jetty._close()  # so that nothing touches `data` after an interrupt
            raise
        self._spare_jetties.append(jetty)
        return completion


class Request(NamedTuple):
    eid: int
    kind: Kind
    pdu: bytes


class Response(NamedTuple):
    status: int
    pdu: bytes


def ask(device: Device, requests: Sequence[Request], timeout: float) -> list[Response | None]:
    """Send them all, and again those that go unanswered. None is for silence, or nobody there."""
    answers: list[Response | None] = [None] * len(requests)
    waiting = dict(enumerate(requests))
    # A queue of their own keeps other threads' answers, and late ones, apart from these.
    with closing(_native.Mailbox(device._native, False, 0)) as mailbox:
        tries = max(_TRIES, math.ceil(timeout / LOOK_EVERY))
        for attempt in range(tries):
            # Ever more seldom, or the repeats would fill a stopped model's mailbox.
            sends = attempt < _TRIES or attempt.bit_count() == 1
            addressed = {}
            for number, (eid, kind, pdu) in list(waiting.items()):
                if cna := mailbox.locate(eid):
                    addressed[number] = cna, eid & SHORT_EID
                    if sends:
                        header = _layout.header(kind)
                        mailbox.send(addressed[number], header, mailbox.id, number, pdu)
                else:
                    del waiting[number]
            retry_at = device._clock.now() + timeout / tries
            while waiting:
                arrivals = mailbox.arrivals
                if (mail := mailbox.take()) is None:
                    if (left := retry_at - device._clock.now()) <= 0:
                        break
                    mailbox.wait(arrivals, max(left, device._clock.grain))
                elif mail.source == addressed.get(mail.number) and mail.number in waiting:
                    del waiting[mail.number]
                    answers[mail.number] = Response(
                        _layout.status_of(mail.management), mail.payload
                    )
            if not timeout or not waiting:
                break
    return answers


def locate(device: Device, eid: int) -> int:
    """The CNA that the fabric's directory has for `eid`, or 0."""
    with closing(_native.Mailbox(device._native, False, 0)) as mailbox:
        return mailbox.locate(eid)
