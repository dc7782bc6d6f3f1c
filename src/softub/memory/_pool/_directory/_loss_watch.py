"""A borrower's memory of the lenders that a directory had before it was emptied or set back."""

import time
from collections.abc import Mapping

from softub.memory._pool._directory import _history
from softub.memory._pool._records._state import Identity, LenderRecord, State, remembers

# The seconds for which a borrower waits for a lender to begin the rebuild.
_MAX_WAIT = 2.0


class LossWatch:
    def __init__(self) -> None:
        # The store had no lender when it was first read, or None before that.
        self.was_blank: bool | None = None
        # Those that may hold more than the directory lists, of which it does not say so itself.
        # It is replaced and never changed.
        self.missed: Mapping[str, LenderRecord] = {}
        self._lenders: Mapping[str, LenderRecord] = {}
        self.identity = Identity()
        # That of the last state before the loss.
        self._generation = 0
        self._wait_until = 0.0

    def is_worth_waiting(self, state: State) -> bool:
        """Call it with each state. True means that a lender is about to restore lost entries."""
        if state.lenders is not self._lenders or state.identity != self.identity:
            self._compare(state)
        return bool(self.missed) and time.monotonic() < self._wait_until

    def forget(self, lender: str) -> None:
        """It has reported, died or been given up."""
        self.missed = {key: each for key, each in self.missed.items() if key != lender}

    def _compare(self, state: State) -> None:
        def is_unknown(lender: str) -> bool:
            return lender not in state.lenders and not _history.stamp_of(state, lender)

        if self.was_blank is None:
            self.was_blank = not state.lenders
        live = {
            key: each for key, each in self._lenders.items() if remembers(key) and not each.lost
        }
        if state.identity.precedes(self.identity) or any(map(is_unknown, live)):
            self.missed, self._generation = {**self.missed, **live}, self.identity.generation
            self._wait_until = time.monotonic() + _MAX_WAIT
        if state.identity.generation > self._generation:
            self.missed = {key: each for key, each in self.missed.items() if is_unknown(key)}
            self._wait_until = 0.0
        self._lenders, self.identity = state.lenders, state.identity
