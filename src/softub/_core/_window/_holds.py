"""Asking a memory's Homes whether a holder is dead, and having them fence one that is not.

A hold is a random number that a device keeps for as long as its claim, or its place in a barrier,
lasts. A Home asks that device for it, so users need reach only the Home.
"""

import struct
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext, suppress
from ipaddress import IPv6Address
from typing import TYPE_CHECKING, Final, NamedTuple, Protocol, TypeAlias

from softub._base import AccessDenied, Error, PeerLost, RequestFailed, headers
from softub._core import _native
from softub._core._completion import Completion
from softub._core._executor import take_error
from softub._core._remote import RemoteSegment
from softub._core._window._questions import await_answer, post_question
from softub._core._window._window import Window

if TYPE_CHECKING:
    from softub._core._device import Device
    from softub._core._window._claim import Claim

Request, Answer = headers.HoldRequest, headers.HoldAnswer
# The seconds that a Home has to answer, before a waiter that need not wait goes on without.
ANSWER_TIME: Final = 1.0
# The request, the hold, the two halves of the holder's EID, and a range of the Home's memory.
_QUESTION = struct.Struct("<6Q16x")


class Holder(NamedTuple):
    # 0 if it has enrolled the hold with the Home.
    eid: int
    hold: int


# An offset in some memory, and an import that has its bytes from there on.
Copy: TypeAlias = tuple[int, RemoteSegment]


class Striped(Protocol):
    """Memory with several Homes, such as a pool's Region."""

    _device: "Device"
    # The claims that hold some of it for writing, by id.
    _writers: "weakref.WeakValueDictionary[int, Claim]"

    def _copies(self, offset: int, nbytes: int | None) -> AbstractContextManager[list[Copy]]:
        """Those that have any of a range. They do not move during the block."""

    def _impatient(self, seconds: float) -> AbstractContextManager[None]:
        """Have this thread's calls raise Timeout where they would wait longer for a Home."""


class Homes:
    """The Homes of the memory that has a lock's or barrier's `size` bytes at `offset`."""

    def __init__(self, memory: "RemoteSegment | Striped", offset: int, size: int) -> None:
        self._memory = memory
        self._device = memory._device
        self._words = offset, size
        # The Jetty of a question that `judge` has stopped waiting for.
        self._unanswered: _native.Jetty | None = None
        self._judging = threading.Lock()
        self._enrolled: list[Copy] = []

    def is_silent(self) -> bool:
        """Whether the last call of `judge` still has no answer."""
        if not self._judging.acquire(blocking=False):
            return False
        try:
            if self._unanswered and self._unanswered._collector._wait(1, 0):
                self._unanswered._close()
                self._unanswered = None
            return self._unanswered is not None
        finally:
            self._judging.release()

    def judge(self, holder: Holder) -> int:
        """What the Home has found out since an earlier call: EXITED, RELEASED or NO_NEWS."""
        if self.is_silent():
            return Answer.NO_NEWS
        with self._copies(self._words[0], 8) as copies:
            jetty = self._post(copies[0][1], Request.JUDGE, holder)
        if not (done := jetty._collector._wait(1, ANSWER_TIME)):
            with self._judging:
                self._unanswered = jetty
            return Answer.NO_NEWS
        jetty._close()
        try:
            return _answer_of(done[0])
        except RequestFailed:
            # The Home runs softub 0.1, so this device asks the holder itself, if it can reach it.
            if holder.eid:
                return _native.judge_hold(self._device._native, *holder)
        except Error:
            pass  # the caller's next access fails over, or raises
        return Answer.NO_NEWS

    def bar(self, holder: Holder, *, has_exited: bool = False) -> bool:
        """Return whether no write of the holder's can land any more, anywhere in the memory."""
        fenced = True
        with self._copies() as copies:
            for _, remote in copies:
                try:
                    fenced &= self._ask(remote, Request.BAR, holder) != Answer.NO_NEWS
                except RequestFailed:
                    fenced &= has_exited  # the Home runs softub 0.1
                except AccessDenied:
                    fenced = False
                except PeerLost:
                    # A lender that has exited takes no more writes. One that is silent may.
                    home = int(IPv6Address(remote._ticket.eid))
                    fenced &= _native.judge_hold(self._device._native, home, 0) == Answer.EXITED
        return fenced

    def acknowledge(self, hold: _native.Hold) -> None:
        """End a hold that was lost, and lift its bars once nothing is left that they must stop."""
        holder = Holder(self._device._native.eid, hold.number)
        # Its evictor may not have got that far.
        self.bar(holder)
        with self._copies() as copies:
            remotes = [remote for _, remote in copies]
            for remote in remotes:
                remote._drain_writes()
        self._fail_dirty_windows(remotes)
        hold.end()
        with self._copies() as copies:
            for _, remote in copies:
                with suppress(Error):  # that Home then finds out by itself
                    self._ask(remote, Request.RELEASE, holder)

    def note_writer(self, claim: "Claim") -> None:
        """Bars do not follow memory that moves, so it must stay while a lost claim lasts."""
        if not isinstance(self._memory, RemoteSegment):
            self._memory._writers[id(claim)] = claim

    def exempt(self) -> None:
        """Let this device change the lock's or barrier's own words while it is barred."""
        offset, size = self._words
        with self._copies(offset, size) as copies:
            for start, remote in copies:
                first, end = max(offset - start, 0), min(offset + size - start, remote.size)
                span = remote._ticket.address + first, end - first
                with suppress(RequestFailed, PeerLost):
                    self._ask(remote, Request.EXEMPT, Holder(0, 0), span)

    def enrol(self, hold: _native.Hold) -> None:
        """Tell the Homes whose hold it is, unless they are those that were told last time."""
        with self._copies(self._words[0], 8) as copies:
            for copy in copies:
                if copy not in self._enrolled:
                    with suppress(RequestFailed, PeerLost, AccessDenied):
                        self._ask(copy[1], Request.ENROL, Holder(0, hold.number))
            self._enrolled = copies

    def _fail_dirty_windows(self, remotes: list[RemoteSegment]) -> None:
        """A flush is refused now. Later, it would publish what was stored under the lost hold."""
        for window in list(self._device._close_first):
            # A SharedWindow's claims drop their own stores.
            if not isinstance(window, Window) or not window._cache or window._provisional:
                continue
            mapped = [copy for extent in window._extents for copy in extent.copies]
            if any(_overlap(each, remote) for each in mapped for remote in remotes):
                window._cache.flush(0, window.size)

    def _copies(
        self, offset: int = 0, nbytes: int | None = None
    ) -> AbstractContextManager[list[Copy]]:
        if isinstance(self._memory, RemoteSegment):
            return nullcontext([(0, self._memory)])
        return self._memory._copies(offset, nbytes)

    def _post(
        self, remote: RemoteSegment, request: int, holder: Holder, span: tuple[int, int] = (0, 0)
    ) -> _native.Jetty:
        question = _QUESTION.pack(request, holder.hold, *divmod(holder.eid, 1 << 64), *span)
        return post_question(remote, question)

    def _ask(
        self, remote: RemoteSegment, request: int, holder: Holder, span: tuple[int, int] = (0, 0)
    ) -> int:
        return _answer_of(await_answer(self._post(remote, request, holder, span)))


def _answer_of(completion: Completion) -> int:
    if completion.error is not None:
        raise take_error(completion)
    return completion.value or Answer.NO_NEWS


def _overlap(one: RemoteSegment, other: RemoteSegment) -> bool:
    a, b = one._ticket, other._ticket
    return a.eid == b.eid and a.address < b.address + b.size and b.address < a.address + a.size
