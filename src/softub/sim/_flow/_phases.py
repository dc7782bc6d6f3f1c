"""Which tasks may start, and when."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from softub.sim._flow._arrays import Flags, Ints, Reals
from softub.sim._scenario import Task


class Phases:
    """Tasks that wait for the same phases with the same delay make a batch.

    One that `moves` nothing is completed as soon as its time is known.
    """

    def __init__(self, tasks: Sequence[Task], moves: Flags, max_delay: Reals) -> None:
        self.starts = np.full(len(tasks), np.inf)
        self.completions = np.full(len(tasks), np.inf)
        self.done = 0

        index = {phase: n for n, phase in enumerate(dict.fromkeys(task.phase for task in tasks))}
        self._phase = np.array([index[task.phase] for task in tasks], np.int64)
        self._unfinished = np.bincount(self._phase)
        self._ends = np.zeros(len(index))

        batches: dict[tuple[tuple[int, ...], int, bool], list[int]] = defaultdict(list)
        for n, (task, moving) in enumerate(zip(tasks, moves.tolist(), strict=True)):
            batches[task.after, task.delay, moving].append(n)
        self._keys = list(batches)
        self._batches = [np.array(batch) for batch in batches.values()]
        self._max_delay = max_delay
        self._needs = [{index[p] for p in after if p in index} for after, _, _ in batches]
        self._missing = [len(needs) for needs in self._needs]
        self._waiters: list[list[int]] = [[] for _ in index]
        for batch, needs in enumerate(self._needs):
            for phase in needs:
                self._waiters[phase].append(batch)
        # When each batch is due, how late it may be taken up, and its index.
        self._ready: list[tuple[float, float, int]] = []
        self._release([batch for batch, needs in enumerate(self._needs) if not needs])

    def next_start(self) -> tuple[float, float]:
        """When the next batch is due, and the latest time to take it up."""
        return self._ready[0][:2] if self._ready else (math.inf, math.inf)

    def take_due(self, now: float) -> Ints:
        due = [np.zeros(0, np.int64)]
        while self._ready and self._ready[0][0] <= now:
            due.append(self._batches[heapq.heappop(self._ready)[2]])
        return np.concatenate(due)

    def complete(self, tasks: Ints, times: Reals) -> None:
        self._release(self._record(tasks, np.rint(times)))

    def _release(self, batches: list[int]) -> None:
        while batches:
            batch = batches.pop()
            tasks, (_, delay, moving) = self._batches[batch], self._keys[batch]
            at = float(max((self._ends[need] for need in self._needs[batch]), default=0)) + delay
            self.starts[tasks] = at
            if moving:
                heapq.heappush(self._ready, (at, at + self._max_delay[tasks].min(), batch))
            else:
                batches += self._record(tasks, self.starts[tasks])

    def _record(self, tasks: Ints, times: Reals) -> list[int]:
        """Returns the batches that have nothing left to wait for."""
        self.completions[tasks] = times
        self.done += len(tasks)
        phases = self._phase[tasks]
        np.subtract.at(self._unfinished, phases, 1)
        np.maximum.at(self._ends, phases, times)
        free = []
        for phase in set(phases[self._unfinished[phases] == 0].tolist()):
            for batch in self._waiters[phase]:
                self._missing[batch] -= 1
                if not self._missing[batch]:
                    free.append(batch)
        return free
