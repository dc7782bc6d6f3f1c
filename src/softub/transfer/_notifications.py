"""Notifications, which follow their bytes over a rail as messages to one of the peer's Jetties.

Like a write, one that has been given up on a rail never lands later. But it may have landed
already, so each has a stream and a number there, by which the receiver knows a repeat.
"""

import itertools
import os
import secrets
import select
import struct
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeAlias

from softub._base import Closed, LimitReached
from softub._coord import in_background
from softub._core import Completion, Device, Jetty, RemoteJetty, take_error

# Its name and its text.
Notification: TypeAlias = tuple[str, str]

_MAX_CHARACTERS = 65_536
_MAX_UNREAD = 65_536
_MAX_UNREAD_CHARACTERS = 64 << 20
_MAX_STREAMS = 65_536
_MAX_INCOMPLETE = 1024
# What each device takes while its interpreter is busy, and the bytes of each.
_RECEIVES = 1024
_MESSAGE_SIZE = 1024
_HEADER = struct.Struct(">QQHHI")
_PAYLOAD_SIZE = _MESSAGE_SIZE - _HEADER.size
_MAX_MESSAGES = 4 * _MAX_CHARACTERS // _PAYLOAD_SIZE + 1


class _Header(NamedTuple):
    stream: int
    number: int
    # Which of the notification's messages this is.
    part: int
    parts: int
    name_length: int


def check_size(notification: Notification) -> None:
    if sum(map(len, notification)) > _MAX_CHARACTERS:
        raise LimitReached(f"a notification has at most {_MAX_CHARACTERS:,} characters")


class Stream:
    """Has one notification at a time, which it can send again on any device."""

    def __init__(self) -> None:
        self._id = secrets.randbits(64)
        self._messages: list[bytes] = []
        self._jetties: dict[Device, Jetty] = {}

    def load(self, notification: Notification, number: int) -> None:
        name, text = notification
        body = (name + text).encode(errors="surrogatepass")
        starts = range(0, len(body) or 1, _PAYLOAD_SIZE)
        self._messages = [
            _HEADER.pack(self._id, number, part, len(starts), len(name))
            + body[start : start + _PAYLOAD_SIZE]
            for part, start in enumerate(starts)
        ]

    def send(self, device: Device, inbox: RemoteJetty, timeout: float) -> None:
        """However this ends, nothing lands afterwards."""
        jetty = self._jetties.pop(device, None) or device.create_jetty(depth=_MAX_MESSAGES)
        try:
            for message in self._messages:
                jetty.post_send(inbox, message)
            for _ in self._messages:
                (done,) = jetty.wait(timeout=timeout)
                if done.error is not None:
                    raise take_error(done)
        except BaseException:
            jetty.close()
            raise
        self._jetties[device] = jetty


class Outbox:
    def __init__(self) -> None:
        self._idle: list[Stream] = []
        self._numbers = itertools.count(1)

    @contextmanager
    def stream_for(self, notification: Notification) -> Iterator[Stream]:
        try:
            stream = self._idle.pop()
        except IndexError:
            stream = Stream()
        try:
            stream.load(notification, next(self._numbers))
            yield stream
        finally:
            self._idle.append(stream)


class Inbox:
    """While it is full it posts no receives, so the devices take no more than those they have."""

    def __init__(self, devices: Sequence[Device], tell_full: Callable[[bool], None]) -> None:
        self._tell_full = tell_full
        self._lock = threading.Lock()
        self._unread: list[Notification] = []
        self._characters = 0
        self._is_full = False
        # The number of each stream's last notification. The stream that is longest idle is first.
        self._latest: OrderedDict[int, int] = OrderedDict()
        # The messages so far of each stream's next one, on each device.
        self._incomplete: OrderedDict[tuple[Jetty, int], list[bytes]] = OrderedDict()
        self._jetties = [device.create_jetty(depth=_RECEIVES) for device in devices]
        self.tickets = [str(jetty.grant()) for jetty in self._jetties]
        self._unposted: list[tuple[Jetty, memoryview]] = []
        for jetty in self._jetties:
            memory = memoryview(bytearray(_RECEIVES * _MESSAGE_SIZE))
            starts = range(0, len(memory), _MESSAGE_SIZE)
            self._unposted += [(jetty, memory[at : at + _MESSAGE_SIZE]) for at in starts]
        self._post()
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        in_background(self._keep_posting)

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)

    def take(self) -> list[Notification]:
        with self._lock:
            with suppress(Closed):
                self._collect()
            taken, self._unread, self._characters = self._unread, [], 0
            with suppress(Closed):
                self._post()
        return taken

    def _keep_posting(self) -> None:
        with suppress(Closed):
            poll = select.poll()
            for readable in (self._stop, *(jetty.fileno() for jetty in self._jetties)):
                poll.register(readable, select.POLLIN)
            ready: dict[int, int] = {}
            while self._stop not in ready:
                with self._lock:
                    self._collect()
                    self._post()
                    for jetty in self._jetties:
                        jetty.arm((_RECEIVES + 1) // 2)
                ready = dict(poll.poll())
        os.eventfd_read(self._stop)  # which waits for `close`, if a device was closed first
        os.close(self._stop)

    def _post(self) -> None:
        is_full = len(self._unread) >= _MAX_UNREAD or self._characters >= _MAX_UNREAD_CHARACTERS
        if is_full != self._is_full:
            self._is_full = is_full
            self._tell_full(is_full)
        while self._unposted and not is_full:
            jetty, buffer = self._unposted.pop()
            jetty.post_recv(buffer, wr_id=buffer)

    def _collect(self) -> None:
        arrived: list[tuple[Jetty, Completion]] = []
        # Until there is nothing, so that none comes without those that its sender sent earlier.
        while more := [(jetty, done) for jetty in self._jetties for done in jetty.poll()]:
            arrived += more
        self._unposted += [(jetty, done.wr_id) for jetty, done in arrived]
        messages = [
            (_Header._make(_HEADER.unpack_from(done.wr_id)), jetty, done)
            for jetty, done in arrived
            if done.ok and done.nbytes >= _HEADER.size
        ]
        if len({jetty for _, jetty, _ in messages}) > 1:
            messages.sort(key=lambda message: message[0].number)
        for header, jetty, done in messages:
            self._add(jetty, header, bytes(done.wr_id[_HEADER.size : done.nbytes]))

    def _add(self, jetty: Jetty, header: _Header, payload: bytes) -> None:
        parts = self._incomplete.pop((jetty, header.stream), [])[: header.part]
        is_repeat = header.number <= self._latest.get(header.stream, 0)
        if is_repeat or len(parts) != header.part or header.parts > _MAX_MESSAGES:
            return
        parts.append(payload)
        if len(parts) < header.parts:
            self._incomplete[jetty, header.stream] = parts
            if len(self._incomplete) > _MAX_INCOMPLETE:
                self._incomplete.popitem(last=False)
            return
        self._latest[header.stream] = header.number
        self._latest.move_to_end(header.stream)
        if len(self._latest) > _MAX_STREAMS:
            self._latest.popitem(last=False)
        with suppress(UnicodeError):  # which no engine sends
            text = b"".join(parts).decode(errors="surrogatepass")
            self._unread.append((text[: header.name_length], text[header.name_length :]))
            self._characters += len(text)
