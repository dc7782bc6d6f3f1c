"""Messages over Jetties. A request has its arguments in "fields", and a Jetty to answer "to".

One that has "one_way" gets no answer.
"""

import json
import os
import select
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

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
# The seconds for which a request waits for the handler of a one-way request that came before it.
_ORDER_WAIT = 1.0
# The seconds for which a thread with no work stays.
_LINGER = 0.1
_UNANSWERABLE = Error, ValueError, KeyError, TypeError, RecursionError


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
    """Call a `JettyServer`. A one-way request returns once it is in the callee's queue.

    find: gives the ticket of its Jetty. It raises if the callee is lost, or silent for too long.
    timeout: the callee's time to answer, in which neither its silence nor a pause here counts.
    fresh: the ticket, if the callee has answered in the last `FRESH` seconds.
    """
    waited, interval = 0.0, min(_CHECK_INTERVAL, max_silence or _CHECK_INTERVAL)
    is_one_way = "one_way" in request
    buffer = bytearray(0 if is_one_way else envelope.max_answer)
    done: Completion | None = None
    remote = (
        device._import_again(fresh) if fresh else device.import_jetty(find(), timeout=max_silence)
    )
    wait = min(FRESH, interval) if fresh else interval
    with remote, device.create_jetty(depth=1) as jetty:
        if not is_one_way:
            jetty.post_recv(buffer)
        text = envelope.encode(request | {"to": str(jetty.grant())})
        # A call's is unsignalled, so that the first completion is the answer or why there is none.
        jetty.post_send(remote, text.encode(), signalled=is_one_way)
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
    if is_one_way:
        return {}
    # An answer may leave the version out, since the callee has accepted the request's.
    return checked(envelope.decode(bytes(buffer[: done.nbytes]), peer, needs_version=False))


class JettyServer:
    """Runs handlers side by side, each on a thread. Callers need its `ticket`."""

    def __init__(
        self,
        device: Device,
        envelope: Envelope,
        handlers: Mapping[str, Callable[..., Message | None]],
    ) -> None:
        self._device, self._envelope, self._handlers = device, envelope, handlers
        self._workers = _Workers()
        # Set once the last one-way request has been handled.
        self._one_way = threading.Event()
        self._one_way.set()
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
        self._workers.dismiss()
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
                    data = bytes(done.wr_id[: done.nbytes]) if done.ok else None
                    self._jetty.post_recv(done.wr_id, wr_id=done.wr_id)
                    if data is not None:
                        self._begin(data)

    def _begin(self, data: bytes) -> None:
        # The caller may have gone, and what cannot be read cannot be answered.
        with logged("read a call", *_UNANSWERABLE):
            request = json.loads(data)
            caller, earlier = Ticket.parse(request["to"]), self._one_way
            if "one_way" in request:
                self._one_way = threading.Event()
                self._workers.run(partial(self._take, data, caller, earlier, self._one_way))
            else:
                self._workers.run(partial(self._answer, data, caller, earlier))

    def _take(
        self, data: bytes, caller: Ticket, earlier: threading.Event, done: threading.Event
    ) -> None:
        earlier.wait(_ORDER_WAIT)
        try:
            self._handle(data, caller)
        finally:
            done.set()

    def _answer(self, data: bytes, caller: Ticket, earlier: threading.Event) -> None:
        earlier.wait(_ORDER_WAIT)
        with logged("answer a call", *_UNANSWERABLE):
            eid, answered_at = self._answered
            is_fresh = eid == caller.eid and time.monotonic() - answered_at < FRESH
            connect = self._device._import_again if is_fresh else self._device.import_jetty
            with connect(caller) as remote, self._device.create_jetty(depth=1) as jetty:
                jetty.post_send(remote, self._handle(data, caller).encode())
                if jetty.wait()[0].ok:
                    self._answered = caller.eid, time.monotonic()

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


class _Workers:
    """Threads that are used again while work keeps coming, since starting one takes long."""

    def __init__(self) -> None:
        self._slots = threading.Semaphore(_MAX_HANDLERS)
        self._idle = threading.Semaphore(0)
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def run(self, work: Callable[[], None]) -> None:
        """It waits only while too many are busy."""
        self._slots.acquire()
        if self._idle.acquire(blocking=False):
            self._queue.put(work)
            return
        try:
            in_background(self._loop, work)
        except RuntimeError:  # there is no thread to be had, so later work waits for this
            self._do(work)

    def dismiss(self) -> None:
        while self._idle.acquire(blocking=False):
            self._queue.put(None)

    def _loop(self, work: Callable[[], None] | None) -> None:
        while work:
            self._do(work)
            self._idle.release()
            work = self._next()

    def _next(self) -> Callable[[], None] | None:
        with suppress(Empty):
            return self._queue.get(timeout=_LINGER)
        # Unless work has just been promised to it.
        return None if self._idle.acquire(blocking=False) else self._next()

    def _do(self, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            self._slots.release()
