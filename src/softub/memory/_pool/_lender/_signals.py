"""What a lender tells the coherent windows on a stripe that moves from it or to it.

Their process may be unable to run Python meanwhile, so they poll a signal at each of the two
lenders. Both take the verdict from the directory.
"""

import threading
from contextlib import suppress
from dataclasses import dataclass

from softub._base import Closed, Stopwatch, Timeout
from softub._coord import in_background, logged
from softub._core import Device, MoveSignal, Ticket
from softub.memory._pool._peers._calls import Holder
from softub.memory._pool._records._state import Replica, State


@dataclass
class _Entry:
    signal: MoveSignal
    target: Replica
    since_verdict: Stopwatch | None = None


class MoveSignals:
    """A handle has one for each stripe, until its next move or for a lease after the verdict."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        # By the handle, the region's id and the stripe's index.
        self._entries: dict[tuple[Holder, str, int], _Entry] = {}

    def open(self, holder: Holder, region: str, index: int, target: Replica) -> Ticket:
        entry = _Entry(MoveSignal(self._device), target)
        with self._lock:
            if earlier := self._entries.get((holder, region, index)):
                in_background(_close, [earlier])
            self._entries[holder, region, index] = entry
        return entry.signal.ticket

    def ask_to_leave(self, target: Replica) -> dict[Holder, MoveSignal]:
        """Returns the signals of those that follow the move to `target`."""
        with self._lock:
            asked = {
                holder: entry.signal
                for (holder, _, _), entry in self._entries.items()
                if entry.target == target
            }
            for signal in asked.values():
                signal.ask_to_leave()
        return asked

    def update(self, state: State) -> None:
        """`state` must be no older than the one in which the latest signal's move was found."""
        expired = []
        with self._lock:
            for (holder, region, index), entry in list(self._entries.items()):
                if entry.since_verdict is None:
                    stripe = state.stripe(region, index)
                    if not (stripe and stripe.move and stripe.move.target == entry.target):
                        entry.signal.decide(stripe is not None and entry.target in stripe.copies)
                        entry.since_verdict = Stopwatch()
                elif entry.since_verdict.read() > max(holder.lease, self._device.timeout):
                    expired.append(self._entries.pop((holder, region, index)))
        if expired:
            in_background(_close, expired)


def _close(entries: list[_Entry]) -> None:
    for entry in entries:
        with suppress(Closed), logged("free a move's signal", Timeout):
            entry.signal.close()
