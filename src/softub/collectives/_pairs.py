"""Send and receive. The sender lends its memory, and the receiver reads it from there.

Each send has a word at its sender, which decides whether it happened. The receiver sets TAKEN once
it has the data, unless the sender has given up and set ENDED. So a send that fails is never
received, and one that is received never fails.
"""

import itertools
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from softub._base import TICK, Closed, Error, LimitReached, PeerLost, Stopwatch
from softub._core import Completion, Device, RemoteSegment, Segment, Ticket, fetch_or
from softub.collectives._calls import NOTHING, Bytes, Mismatch, describe, explained
from softub.collectives._messenger import INLINE, Messenger

# Of sends, and again of receives.
MAX_PENDING = 65_536
# Failed sends to one rank. It keeps their offers until it receives with their tags.
MAX_ABANDONED = 4096

_OFFER, _DONE = range(2)
_TAKEN, _ENDED = 1, 2
# A receive that has found its message times out only if a read of this size, or its claim,
# stalls for at least this long.
_READ_SIZE = 32 << 20
_LEAST_STALL = 1.0
# How long the background thread waits for more requests before it ends.
_IDLE_TIMEOUT = 1.0

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


@dataclass(eq=False)
class Request:
    """A send or a receive. Once it is done, nothing touches its memory."""

    call: str
    memory: Bytes
    dtype: str
    # None for a receive from any rank, until it has succeeded.
    peer: int | None
    tag: int
    # Called when a receive has filled the memory, before it is done.
    on_filled: Callable[[], None] | None = None
    done: bool = False
    error: Exception | None = None
    # A send's word, and the segment that lends its memory.
    slot: int | None = None
    lent: Segment | None = None
    # A receive's place among all, and how many reads and claims it has begun.
    serial: int = 0
    steps: int = 0


class _Offer(NamedTuple):
    slot: int
    description: str
    # The data, or a ticket to them.
    content: bytes


@dataclass(eq=False)
class _Transfer:
    """A receive that has found an offer."""

    request: Request
    offer: _Offer
    remote: RemoteSegment | None = None
    unread: Bytes = field(default_factory=NOTHING.view)
    claiming: bool = False
    # Why it cannot take the offer. That is an error only if the offer still stands.
    obstacle: Error | None = None


class Pairs(Messenger):
    """Any number of threads may wait. One collects completions, and advances every request."""

    def __init__(self, device: Device, rank: int, size: int, group: str) -> None:
        super().__init__(device, rank, size, 8 * MAX_PENDING, "ra")
        self._group = group
        self._words = np.frombuffer(self.segment.buffer, np.uint64)
        # By slot. A send keeps it until the receiver has answered, even if it has failed.
        self._sends: dict[int, Request] = {}
        self._free_slots: list[int] = []
        self._abandoned: Counter[int | None] = Counter()
        # By rank and tag.
        self._offers: dict[tuple[int, int], deque[_Offer]] = {}
        self._receives: dict[tuple[int | None, int], deque[Request]] = {}
        # By rank, the tags that may have both an offer and a receive, and the one transfer.
        self._candidates: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(size)]
        self._transfers: dict[int, _Transfer] = {}
        self._serials = itertools.count()
        self._last_served = rank
        self._receiving = 0
        # The requests that are not done, by rank.
        self._pending: dict[int | None, set[Request]] = {}
        self._since_probe = Stopwatch()
        self._failure: Error | None = None

        # Reentrant, since a signal's handler may close the group.
        self._lock = threading.RLock()
        self._dispatched = threading.Condition(self._lock)
        self._unattended = threading.Condition(self._lock)
        self._collecting = False
        self._waiters = 0
        self._thread: threading.Thread | None = None

    def start_send(self, request: Request) -> None:
        memory, peer = request.memory, request.peer
        assert peer is not None
        if self._no_room_for(peer):
            self._progress(0)
        with self._changing():
            if not self._admit(request, self._no_room_for(peer)):
                return
            try:
                if len(memory) <= INLINE:
                    content = memory.tobytes()
                else:
                    request.lent = self._device.register(memory, "r")
                    content = str(request.lent.grant()).encode()
            except (Error, ValueError) as error:
                self._finish(request, error)
                return
            slot = request.slot = self._free_slots.pop() if self._free_slots else len(self._sends)
            self._words[slot] = 0
            self._sends[slot] = request
            head = f"{describe(memory, request.dtype)}\0".encode()
            self._send(peer, _OFFER, slot, request.tag, head + content)

    def start_recv(self, request: Request) -> None:
        with self._changing():
            no_room = ""
            if self._receiving >= MAX_PENDING:
                no_room = f"{MAX_PENDING:,} receives are pending; wait for some"
            if self._admit(request, no_room):
                self._receiving += 1
                request.serial = next(self._serials) + 1
                self._receives.setdefault((request.peer, request.tag), deque()).append(request)
                self._seek_offer(request)

    def run_in_background(self) -> None:
        """Have the requests advance while nobody waits for them."""
        with self._lock:
            self._hand_over()

    def wait(self, request: Request, timeout: float | None, *, give_up: bool = True) -> None:
        """Return when it is done. At the timeout, either fail it or leave it to go on."""
        stopwatch, steps = Stopwatch(), 0
        with self._lock:
            self._waiters += 1
        try:
            while not request.done:
                self._progress(TICK if timeout is None else min(timeout, TICK), request)
                if give_up and steps != request.steps:
                    stopwatch, steps = Stopwatch(), request.steps
                if timeout is None or stopwatch.read() <= max(timeout, _LEAST_STALL * bool(steps)):
                    continue
                if not give_up:
                    return
                self._cancel(request, self._late(request.peer, timeout))
        except BaseException as error:
            self._cancel(request, Closed(f"it was stopped by {error!r}"))
            raise
        finally:
            with self._lock:
                self._waiters -= 1
                self._hand_over()

    def end(self, cause: Error) -> None:
        """Close, and fail every request."""
        # A forked child shares the words with its parent.
        if self._device._native.inherited:
            return
        with self._lock:
            self._fail_all(cause)
            thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            # It cannot end while a call that a signal has interrupted holds the lock.
            thread.join(_IDLE_TIMEOUT)

    def _no_room_for(self, peer: int) -> str:
        if self._abandoned[peer] >= MAX_ABANDONED:
            return (
                f"{MAX_ABANDONED:,} sends to it have timed out, and it has yet to pass them over; "
                "have it receive with their tags"
            )
        if len(self._sends) >= MAX_PENDING:
            return f"{MAX_PENDING:,} sends have yet to be received; wait for some"
        return ""

    def _admit(self, request: Request, no_room: str) -> bool:
        self._pending.setdefault(request.peer, set()).add(request)
        refusal = LimitReached(no_room) if no_room else None
        if cause := self._failure or self._loss_of(request.peer) or refusal:
            self._finish(request, cause)
        return not request.done

    def _finish(self, request: Request, cause: Exception | None, peer: int | None = None) -> None:
        self._pending[request.peer].remove(request)
        if not self._pending[request.peer]:
            del self._pending[request.peer]
        self._receiving -= bool(request.serial)
        if request.lent is not None:
            # A receiver that is still copying will find that the send has ended.
            request.lent._close(wait=False)
        if isinstance(cause, Error):
            cause = explained(request.call, self._group, cause)
        request.memory, request.lent, request.on_filled = NOTHING, None, None
        request.peer = request.peer if peer is None else peer
        request.error, request.done = cause, True

    def _cancel(self, request: Request, cause: Error) -> None:
        with self._changing():
            if request.done:
                return
            if request.slot is not None:
                self._fail(request, cause)
                return
            for peer, transfer in self._transfers.items():
                if transfer.request is request:
                    self._cancel_reads(peer)
                    self._end_transfer(peer)
                    self._finish(request, cause)
                    self._put_back(peer, request.tag, transfer.offer)
                    return
            key = request.peer, request.tag
            self._receives[key].remove(request)
            if not self._receives[key]:
                del self._receives[key]
            self._finish(request, cause)

    def _fail(self, request: Request, cause: Error) -> None:
        """Finish it with `cause`, unless it is a send that has been received after all."""
        taken = 0
        if request.slot is not None:
            taken = fetch_or(self._words[request.slot : request.slot + 1], _ENDED) & _TAKEN
            self._abandoned[request.peer] += 1
        self._finish(request, None if taken else cause)

    def _on_message(self, sender: int, kind: int, number: int, tag: int, body: bytes) -> None:
        if sender in self._lost:
            return
        if kind == _OFFER:
            description, _, content = body.partition(b"\0")
            offer = _Offer(number, description.decode(), content)
            self._offers.setdefault((sender, tag), deque()).append(offer)
            self._match(sender, tag)
            return
        send = self._sends.pop(number)
        self._free_slots.append(number)
        if send.done:
            self._abandoned[sender] -= 1
        else:
            self._finish(send, Mismatch(body.decode()) if body else None)

    def _seek_offer(self, receive: Request) -> None:
        if receive.peer is not None:
            self._match(receive.peer, receive.tag)
            return
        # Ranks are served round-robin.
        for peer in sorted(self._peers, key=lambda peer: (peer <= self._last_served, peer)):
            if (peer, receive.tag) in self._offers:
                self._match(peer, receive.tag)

    def _put_back(self, peer: int, tag: int, offer: _Offer) -> None:
        self._offers.setdefault((peer, tag), deque()).appendleft(offer)
        self._match(peer, tag)

    def _match(self, peer: int, changed: int) -> None:
        """Begin the next transfer from `peer`, now that the tag `changed` may have one too."""
        candidates = self._candidates[peer]
        if (peer, changed) in self._offers:
            candidates[changed] = None
        while candidates and peer not in self._transfers:
            tag, _ = candidates.popitem(last=False)
            keys = [key for key in ((peer, tag), (None, tag)) if key in self._receives]
            if keys and (peer, tag) in self._offers:
                oldest = min(keys, key=lambda key: self._receives[key][0].serial)
                self._begin(peer, _pop(self._receives, oldest), _pop(self._offers, (peer, tag)))

    def _begin(self, peer: int, request: Request, offer: _Offer) -> None:
        transfer = self._transfers[peer] = _Transfer(request, offer)
        if request.peer is None:
            self._last_served = peer
        if offer.description != (wanted := describe(request.memory, request.dtype)):
            transfer.obstacle = Mismatch(
                f"rank {peer} sent {offer.description} with tag {request.tag}, but rank "
                f"{self.rank} received into {wanted}; the message is dropped, so send it again"
            )
        elif len(request.memory) > INLINE:
            ticket = Ticket.parse(offer.content.decode())
            transfer.remote = RemoteSegment(self._device, ticket, None, connect=False)
            transfer.unread = request.memory
        self._step(peer, transfer)

    def _step(self, peer: int, transfer: _Transfer) -> None:
        reader, about, unread = self._reader(peer), (peer, transfer), transfer.unread
        transfer.request.steps += 1
        if transfer.remote and len(unread) and not transfer.obstacle:
            offset = len(transfer.request.memory) - len(unread)
            reader.post_read(transfer.remote, unread[:_READ_SIZE], offset, wr_id=about)
            transfer.unread = unread[_READ_SIZE:]
        else:
            transfer.claiming = True
            words, at = self._peers[peer][1], 8 * transfer.offer.slot
            claim = 0 if transfer.obstacle else _TAKEN
            reader.post_atomic(words, "compare_swap", at, claim, expected=0, wr_id=about)

    def _on_completion(self, peer: int, about: Any, completion: Completion) -> None:
        transfer, error = self._transfers.get(peer), completion.error
        if transfer is None or transfer is not about:
            return
        if error is not None and (transfer.claiming or isinstance(error, PeerLost)):
            self._lose(peer, error)
        elif transfer.claiming:
            assert completion.value is not None
            self._conclude(peer, completion.value)
        else:
            transfer.obstacle = error
            self._step(peer, transfer)

    def _conclude(self, peer: int, word: int) -> None:
        """`word` is what the claim found. TAKEN is from an earlier receive that timed out."""
        transfer = self._end_transfer(peer)
        request, offer, obstacle = transfer.request, transfer.offer, transfer.obstacle
        answer = b""
        if word == _ENDED:
            self._requeue(request)
        elif word & _ENDED and transfer.remote:
            self._finish(request, Error("its message was lost when an earlier receive timed out"))
        elif obstacle is None:
            self._deliver(request, offer, peer)
        elif isinstance(obstacle, Mismatch):
            answer = str(obstacle).encode()
            self._finish(request, obstacle)
        else:
            self._finish(request, obstacle)
            self._put_back(peer, request.tag, offer)
            return
        self._send(peer, _DONE, offer.slot, 0, answer)
        self._match(peer, request.tag)

    def _deliver(self, request: Request, offer: _Offer, peer: int) -> None:
        if len(request.memory) <= INLINE:
            request.memory[:] = np.frombuffer(offer.content, np.uint8)
        try:
            if request.on_filled:
                request.on_filled()
        except Exception as error:
            self._finish(request, error)
        else:
            self._finish(request, None, peer)

    def _end_transfer(self, peer: int) -> _Transfer:
        transfer = self._transfers.pop(peer)
        if transfer.remote:
            transfer.remote.close()
        return transfer

    def _requeue(self, receive: Request) -> None:
        self._receives.setdefault((receive.peer, receive.tag), deque()).appendleft(receive)
        self._seek_offer(receive)

    def _lose(self, peer: int, error: Error) -> None:
        if peer in self._lost:
            return
        super()._lose(peer, error)
        self._offers = {key: each for key, each in self._offers.items() if key[0] != peer}
        if peer in self._transfers:
            self._cancel_reads(peer)
            self._requeue(self._end_transfer(peer).request)
        for rank in (peer, None):
            if cause := self._loss_of(rank):
                self._receives = {
                    key: each for key, each in self._receives.items() if key[0] != rank
                }
                for request in list(self._pending.get(rank, ())):
                    self._fail(request, cause)

    def _loss_of(self, peer: int | None) -> Error | None:
        if peer is None and len(self._lost) == len(self._peers):
            peer = min(self._lost)
        return PeerLost(self._lost[peer]) if peer in self._lost else None

    def _fail_all(self, cause: Error) -> None:
        if self._failure is not None:
            return
        self._failure = cause
        self.close()
        for request in list(itertools.chain(*self._pending.values())):
            self._fail(request, cause)
        for held in (self._offers, self._receives, self._transfers, self._backlog):
            held.clear()
        self._dispatched.notify_all()
        self._unattended.notify()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """The lock. A change that is cut short, as by Ctrl-C, leaves no request to be trusted."""
        with self._lock:
            try:
                yield
            except Error as error:
                self._fail_all(error)
            except BaseException as error:
                self._fail_all(Closed(f"rank {self.rank} was stopped by {error!r}"))
                raise

    def _progress(self, timeout: float, request: Request | None = None) -> None:
        """Dispatch what comes within `timeout`, or wait while another thread does."""
        with self._lock:
            if self._failure is not None or (request and request.done):
                return
            if self._collecting:
                self._dispatched.wait(timeout)
                return
            self._collecting = True
        completions: list[Completion] = []
        try:
            completions += self._wait(timeout)
            completions += self._completions.poll()
        except Closed as error:
            with self._lock:
                self._fail_all(error)
        finally:
            with self._changing():
                self._collecting = False
                self._dispatched.notify_all()
                if self._failure is None:
                    for completion in completions:
                        self._dispatch(completion)
                    self._probe_awaited()

    def _probe_awaited(self) -> None:
        if self._since_probe.read() >= TICK:
            self._since_probe = Stopwatch()
            for peer in self._peers:
                if peer in self._pending or None in self._pending:
                    self._probe(peer)

    def _needs_thread(self) -> bool:
        return not self._waiters and bool(self._backlog or self._pending)

    def _hand_over(self) -> None:
        if not self._needs_thread():
            return
        if self._thread is None:
            # A daemon, or a receive that nobody answers would hold up the process's exit.
            thread = threading.Thread(target=self._serve, name="softub-pairs", daemon=True)
            thread.start()
            self._thread = thread
        self._unattended.notify()

    def _serve(self) -> None:
        while True:
            with self._lock:
                self._unattended.wait_for(
                    lambda: self._failure or self._needs_thread(), _IDLE_TIMEOUT
                )
                if self._failure or not self._needs_thread():
                    self._thread = None
                    return
            self._progress(TICK)


def _pop(queues: dict[_Key, deque[_Item]], key: _Key) -> _Item:
    queue = queues[key]
    if len(queue) == 1:
        del queues[key]
    return queue.popleft()
