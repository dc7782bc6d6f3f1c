"""What a workload's process is given: a journal, values of its own, a pace, and its peers' news."""

import pickle
import random
import signal
import time
from contextlib import contextmanager, nullcontext, suppress
from ctypes import Structure, c_bool, c_double, c_int

import softub

from .history import FAILED, OK, REFUSED, Journal

PACE = 0.03


class Failed(Exception):
    """A failure that softub reported by other means than an exception."""


FAILURES = (softub.Error, Failed)


class Status(Structure):
    """Memory that a role shares with the conductor."""

    _fields_ = (
        ("pid", c_int),  # what faults are sent to
        ("succeeded", c_double),  # the start of its last turn that had no error
        ("hurry", c_bool),  # go unpaced, so as to be caught in a call
        ("healed", c_bool),  # the faults are over
        ("dismissed", c_bool),  # take no more turns
        ("idle", c_bool),  # it has seen that
    )


class Worker:
    def __init__(self, plan, folder, role, life, status):
        self.plan, self.folder, self.role, self.life, self.status = plan, folder, role, life, status
        self.name = f"{role}.{life}"
        self.host = plan.hosts.get(role, 0)
        self.rng = random.Random(f"{plan.seed} {self.name}")
        self._journal = Journal(folder, self.name)
        self._recorded = None
        self._expected = ()

    def value(self):
        """One that no other write has. No mixture of the bytes of two is a third."""
        return self.rng.getrandbits(64)

    @contextmanager
    def call(self, kind, **facts):
        """Record the block as one call. It may add results, or an `outcome`, to what it gets."""
        results = {"outcome": OK}
        number = self._journal.begin(kind, **facts)
        try:
            yield results
        except FAILURES as error:
            outcome = REFUSED if isinstance(error, self._expected) else FAILED
            self._journal.end(number, outcome, error=f"{type(error).__name__}: {error}")
            self._recorded = error
            raise
        self._journal.end(number, **results)

    @contextmanager
    def expecting(self, *errors):
        """These end the block, and are no failure of its calls."""
        self._expected = errors
        try:
            with suppress(*errors):
                yield
        finally:
            self._expected = ()

    def repeat(self, turn, connect=nullcontext):
        """Call `turn` for ever, on what the context manager `connect()` gives.

        After a failure it may go on with the same one, or make another. A run ends once each
        worker has had a turn, after the faults, that neither failed nor returned False.
        """
        while True:
            with self._surviving(), connect() as handle:
                while self._take(turn, handle) or self.rng.random() < 0.5:
                    pass

    def rest(self):
        """Do nothing more, and keep what it has open."""
        self.status.idle = True
        while True:
            signal.pause()

    def _take(self, turn, handle):
        if self.status.dismissed:
            self.rest()
        if not self.status.hurry:
            time.sleep(self.rng.uniform(0, 2 * PACE))
        start = time.monotonic()
        with self._surviving():
            if turn(handle) is not False:
                self.status.succeeded = start
            return True
        return False

    @contextmanager
    def _surviving(self):
        try:
            yield
        except FAILURES as error:
            if error is not self._recorded:
                with suppress(*FAILURES), self.call("other"):
                    raise
            time.sleep(2 * PACE)

    def publish(self, topic, news):
        draft = self.folder / f"{self.name}.draft"
        draft.write_bytes(pickle.dumps(news))
        draft.rename(self._news(topic))

    def has_news(self, topic):
        return self._news(topic).exists()

    def lookup(self, topic, while_waiting=lambda: None):
        """The latest news on that topic, once there is any."""
        while not self.has_news(topic):
            while_waiting()
            time.sleep(PACE)
        return pickle.loads(self._news(topic).read_bytes())

    def _news(self, topic):
        return self.folder / f"{topic.replace('/', '-')}.news"
