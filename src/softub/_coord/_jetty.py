"""Messages over Jetties. A request has its arguments in "fields", and a Jetty to answer "to"."""

import json
import os
import select
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from softub._base import Closed, Error, InvalidSetting, Timeout
from softub._coord._connection import in_background
from softub._coord._envelope import Envelope, Message, checked, failure
from softub._coord._log import logged
from softub._core import Completion, Device, Ticket

_RECEIVES = 8
_MAX_HANDLERS = 256
# Seconds between two checks that a callee is alive.
_CHECK_INTERVAL = 0.5
# The seconds after an answer in which the path that it took needs no probe.
FRESH = 0.05


class Undelivered(Error):
    """A request or its answer did not arrive, though the callee is alive."""


def call_over_jetty(
    device: Device,
    find: Callable[[], Ticket],
    envelope: Envelope,
    peer: str,
    request: Message,
    timeout: float,
    max_silence: float | None = None,
    fresh: Ticket | None = None,
) -> Message:
    """Call a `JettyServer`.

    find: gives the ticket of its Jetty. It raises if the callee is lost, or silent for too long.
    timeout: the callee's time to answer, in which neither its silence nor a pause here counts.
    fresh: the ticket, if the callee has answered in the last `FRESH` seconds.
    """
    waited, interval = 0.0, min(_CHECK_INTERVAL, max_silence or _CHECK_INTERVAL)
    buffer = bytearray(envelope.max_answer)
    done: Completion | None = None
    remote = (
        device._import_again(fresh) if fresh else device.import_jetty(find(), timeout=max_silence)
    )
    wait = min(FRESH, interval) if fresh else interval
    with remote, device.create_jetty(depth=1) as jetty:
        jetty.post_recv(buffer)
        text = envelope.encode(request | {"to": str(jetty.grant())})
        # Unsignalled, so that the first completion is the answer or why there is none.
        jetty.post_send(remote, text.encode(), signalled=False)
        while done is None:
            try:
                done = jetty.wait(timeout=wait)[0]
            except Timeout:
                find()
                waited, wait = waited + wait, interval
                if waited > timeout:
                    raise Timeout(
                        f"{request['op']} at {peer}: it is alive, but gave no answer in "
                        f"{timeout:g} s; check the load on its host"
                    ) from None
    if done.error is not None:
        find()
        raise Undelivered(f"{request['op']} at {peer}: {done.error}")
    # An answer may leave the version out, since the callee has accepted the request's.
    return checked(envelope.decode(bytes(buffer[: done.nbytes]), peer, needs_version=False))


class JettyServer:
    """Runs each request's handler on a thread of its own. Callers need its `ticket`."""

    def __init__(
        self,
        device: Device,
        envelope: Envelope,
        handlers: Mapping[str, Callable[..., Message | None]],
    ) -> None:
        self._device, self._envelope, self._handlers = device, envelope, handlers
        self._slots = threading.Semaphore(_MAX_HANDLERS)
        # The EID of the last caller that took its answer, and when.
        self._answered = "", 0.0
        self._jetty = device.create_jetty(depth=_RECEIVES)
        for _ in range(_RECEIVES):
            buffer = bytearray(envelope.max_request)
            self._jetty.post_recv(buffer, wr_id=buffer)
        self.ticket = self._jetty.grant()
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread = in_background(self._serve)

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        os.close(self._stop)
        self._jetty.close()

    def _serve(self) -> None:
        # Not Jetty.wait, which would take the device's work away from the program's own threads.
        with suppress(Closed):
            poll = select.poll()
            poll.register(self._jetty, select.POLLIN)
            poll.register(self._stop, select.POLLIN)
            while True:
                self._jetty.arm()
                if any(ready == self._stop for ready, _ in poll.poll()):
                    return
                for done in self._jetty.poll():
                    if done.ok:
                        self._begin(bytes(done.wr_id[: done.nbytes]))
                    self._jetty.post_recv(done.wr_id, wr_id=done.wr_id)

    def _begin(self, data: bytes) -> None:
        self._slots.acquire()
        try:
            in_background(self._answer, data)
        except RuntimeError:  # there is no thread to be had, so later requests wait for this one
            self._answer(data)

    def _answer(self, data: bytes) -> None:
        # The caller may have gone, and what cannot be read cannot be answered.
        try:
            with logged("answer a call", Error, ValueError, KeyError, TypeError, RecursionError):
                caller = Ticket.parse(json.loads(data)["to"])
                eid, answered_at = self._answered
                is_fresh = eid == caller.eid and time.monotonic() - answered_at < FRESH
                connect = self._device._import_again if is_fresh else self._device.import_jetty
                with connect(caller) as remote, self._device.create_jetty(depth=1) as jetty:
                    jetty.post_send(remote, self._handle(data, caller).encode())
                    if jetty.wait()[0].ok:
                        self._answered = caller.eid, time.monotonic()
        finally:
            self._slots.release()

    def _handle(self, data: bytes, caller: Ticket) -> str:
        try:
            # A token has only 32 bits, and a server may run for long enough to have it guessed.
            self._device._check_trusts(caller.eid)
            request = self._envelope.decode(data, "the caller")
            if (handler := self._handlers.get(request["op"])) is None:
                raise InvalidSetting(
                    f"there is no operation {request['op']!r:.40}; {self._envelope.if_mismatched}"
                )
            return self._envelope.encode(handler(**request["fields"]) or {})
        except Exception as error:
            return self._envelope.encode(failure(error))
