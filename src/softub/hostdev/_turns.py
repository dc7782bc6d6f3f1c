"""A model's thread, which in virtual time takes turns with the simulation's."""

import threading
from collections.abc import Callable

from softub._core import Device, VirtualClock, _native
from softub.hostdev._target import DeviceFailed


class ModelThread(threading.Thread):
    """`cut_off` makes every later call of the model raise Closed."""

    def __init__(
        self,
        name: str,
        device: Device,
        mailbox: _native.Mailbox,
        *,
        work: Callable[[], None],
        cut_off: Callable[[], None],
        max_turn: float | None,
    ) -> None:
        super().__init__(name=f"model {name}", daemon=True)
        self._device = device
        self._mailbox = mailbox
        self._work = work
        self._cut_off = cut_off
        self._max_turn = max_turn
        self._virtual = isinstance(device._clock, VirtualClock)
        self._ended = self._abandoned = False
        # The device borrows these, and may still be inside one when the thread has ended.
        self._turns = self._resume, self._suspend
        self._own_turn = threading.Semaphore(0)
        self._their_turn = threading.Semaphore(0)

    def start(self) -> None:
        super().start()
        if self._virtual:
            self._their_turn.acquire()

    def run(self) -> None:
        try:
            if self._virtual:
                self._mailbox.take_turns(*self._turns)
            self._work()
        finally:
            # By now the device may have another model, whose turns those are.
            if not self._abandoned:
                self._mailbox.leave_turns()
            # Unlike is_alive(), this is settled before the turn passes.
            self._ended = True
            self._their_turn.release()

    def finish(self) -> None:
        """Give it the device's timeout to end, and then cut it off."""
        if self._virtual:
            self._let_time_pass()
            self._cut_off()
            # That ends a sleep, and the turns must be free for the device's next model.
            self._let_time_pass()
        else:
            self.join(self._device.timeout)
            self._cut_off()

    def _let_time_pass(self) -> None:
        clock = self._device._clock
        deadline = clock.now() + self._device.timeout
        step = 0.0
        while not self._ended and clock.now() < deadline:
            clock.sleep(step)
            step = max(2 * step, clock.grain)

    def _resume(self) -> None:
        self._own_turn.release()
        try:
            if not self._their_turn.acquire(timeout=self._max_turn):
                raise DeviceFailed(
                    f"the {self.name} has kept virtual time still for {self._max_turn:g} s of real "
                    "time, and is now closed; have it wait with sleep(), or raise its max_turn"
                )
        except BaseException:
            self._abandoned = True
            self._cut_off()
            raise

    def _suspend(self) -> None:
        self._their_turn.release()
        self._own_turn.acquire()
