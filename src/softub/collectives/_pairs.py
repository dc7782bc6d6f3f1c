"""Send and receive. The sender lends its memory, and the receiver reads it from there."""

import itertools
from contextlib import ExitStack, suppress

import numpy as np

from softub._base import AccessDenied, LimitReached, PeerLost
from softub._core import Device
from softub.collectives._calls import Bytes, Mismatch, describe
from softub.collectives._mailbox import DONE, INLINE, OFFER, Mailbox, loss

# Timed-out sends to one rank. It keeps their offers until it receives with their tags.
MAX_ABANDONED = 4096


class Pairs:
    def __init__(self, device: Device, mailbox: Mailbox) -> None:
        self._device = device
        self._mailbox = mailbox
        self._serials = itertools.count()

    def send(self, data: Bytes, dtype: str, peer: int, tag: int) -> None:
        if self._mailbox.count_abandoned(peer) >= MAX_ABANDONED:
            raise LimitReached(
                f"{MAX_ABANDONED:,} sends to it have timed out and are still unreceived; "
                "have it receive with their tags"
            )
        serial = next(self._serials)
        with ExitStack() as lent:
            if len(data) <= INLINE:
                content = data.tobytes()
            else:
                content = str(lent.enter_context(self._device.register(data, "r")).grant()).encode()
            head = f"{serial}\0{describe(data, dtype)}\0".encode()
            self._mailbox.send(peer, OFFER, tag, head + content)
            try:
                mismatch = self._mailbox.take(peer, DONE, serial)
            except BaseException:
                self._mailbox.abandon(peer, serial)
                raise
            if mismatch:
                raise Mismatch(mismatch.decode())

    def recv(self, out: Bytes, dtype: str, peer: int | None, tag: int) -> int:
        while True:
            # A send that timed out has revoked its memory, and its rank may send again.
            with suppress(AccessDenied):
                return self._accept(out, dtype, peer, tag)

    def _accept(self, out: Bytes, dtype: str, peer: int | None, tag: int) -> int:
        if peer is None:
            peer, offer = self._mailbox.take_any(OFFER, tag)
        else:
            offer = self._mailbox.take(peer, OFFER, tag)
        serial, sent, content = offer.split(b"\0", 2)
        mismatch = ""
        if sent.decode() != describe(out, dtype):
            mismatch = (
                f"rank {peer} sent {sent.decode()} with tag {tag}, but rank {self._mailbox.rank} "
                f"received into {describe(out, dtype)}; the message is dropped, so send it again"
            )
        elif len(out) <= INLINE:
            out[:] = np.frombuffer(content, np.uint8)
        else:
            try:
                with self._device.import_segment(content.decode()) as remote:
                    remote.read_into(out)
            except AccessDenied:
                self._mailbox.send(peer, DONE, int(serial))
                raise
            except PeerLost as error:
                raise PeerLost(loss(peer, error)) from None
        self._mailbox.send(peer, DONE, int(serial), mismatch.encode())
        self._mailbox.drain(peer)
        if mismatch:
            raise Mismatch(mismatch)
        return peer
