"""A growing list of tasks, to which workloads add a phase at a time."""

import functools
from collections.abc import Iterable, Sequence
from random import Random
from typing import NamedTuple

from softub._base import InvalidScenario
from softub._schedules import (
    Algorithm,
    Collective,
    choose_algorithm,
    extent,
    max_transfers,
    schedule,
)
from softub._topology import Topology
from softub.sim._scenario import Task
from softub.sim._workload._keys import Workload
from softub.sim._workload._shapes import is_torus, network_of

MAX_TASKS = 1 << 21
# The most phases that many tasks wait for directly. Each such wait costs time and memory.
MAX_AWAITED = 64

# The phases that something waits for.
After = tuple[int, ...]
# The node that has the data, the node that gets it, and the bytes.
Move = tuple[int, int, int]


class Group(NamedTuple):
    nodes: Sequence[int]
    shape: tuple[int, ...]


class Plan:
    """Each method that adds tasks returns what their successors must wait for."""

    def __init__(self, workload: Workload, topology: Topology, group: Group, seed: int) -> None:
        """`group` has all the ranks of the topology."""
        self.tasks: list[Task] = []
        self.random = Random(seed)
        # Whether "auto" gives every line of ranks the algorithm with the fewest tasks.
        self.saves_tasks = False
        self._workload = workload
        self._phases = 0
        torus, used = is_torus(topology, *group), group.nodes[: workload.ranks]
        self._network = functools.cache(lambda: network_of(topology, used, torus=torus))
        # The groups of a training step share their schedules.
        self._schedule = functools.cache(functools.partial(schedule, torus=torus))

    def algorithm(self, collective: Collective, shape: tuple[int, ...], size: int) -> Algorithm:
        if self._workload.algorithm != "auto":
            return self._workload.algorithm
        best = choose_algorithm(shape, size, self._network())
        too_many = not self.fits(max_transfers(collective, best, shape))
        return "halving-doubling" if too_many or (self.saves_tasks and len(shape) == 1) else best

    def fits(self, tasks: int) -> bool:
        return tasks * self._workload.repeat <= MAX_TASKS

    def expect(self, tasks: int, instead: str) -> None:
        """Refuse, before making any, a workload that has this many tasks each time round."""
        kind, repeat = self._workload.kind, self._workload.repeat
        if not self.fits(tasks):
            raise InvalidScenario(
                f"workload {kind} would have up to {tasks * repeat:,} tasks, and the most is "
                f"{MAX_TASKS:,}; {'lower repeat' if tasks <= MAX_TASKS else instead}"
            )

    def cost(self, collective: Collective, shape: tuple[int, ...], size: int) -> int:
        return max_transfers(collective, self.algorithm(collective, shape, size), shape)

    def phase(self, moves: Iterable[Move], after: After, label: str) -> After:
        op, priority = self._workload.op, self._workload.priority
        if op in ("read", "load"):
            moves = ((b, a, size) for a, b, size in moves)
        return self._add(
            [
                Task(n, a, b, size, op, priority, 0, self._phases, after, label)
                for n, (a, b, size) in enumerate(moves, len(self.tasks))
            ],
            after,
        )

    def compute(self, node: int, time: int, after: After, label: str) -> After:
        task = Task(len(self.tasks), node, node, 0, "compute", 0, time, self._phases, after, label)
        return self._add([task] if time else [], after)

    def barrier(self, node: int, after: After) -> After:
        """Replace a wait for many phases by a wait for one join task."""
        if len(after) <= MAX_AWAITED:
            return after
        return self._add([join(len(self.tasks), node, self._phases, after)], after)

    def all_to_all(self, nodes: Sequence[int], size: int, after: After, label: str) -> After:
        """Each rank has `size` bytes, of which it keeps one share."""
        count = len(nodes)
        shares = [extent(range(n, count, count), count, size) for n in range(count)]
        pairs = ((a, (a + ahead) % count) for ahead in range(1, count) for a in range(count))
        return self.phase(((nodes[a], nodes[b], shares[b]) for a, b in pairs), after, label)

    def collective(
        self, collective: Collective, group: Group, size: int, after: After, label: str
    ) -> After:
        nodes, shape = group
        algorithm = self.algorithm(collective, shape, size)
        for step in self._schedule(collective, algorithm, shape, root=self._workload.root):
            moves = (
                (nodes[a], nodes[b], extent(chunks, len(nodes), size)) for a, b, chunks, _ in step
            )
            after = self.phase(moves, after, label)
        return after

    def _add(self, tasks: list[Task], after: After) -> After:
        if not tasks:
            return after
        self.tasks += tasks
        self._phases += 1
        return (self._phases - 1,)


def join(id: int, node: int, phase: int, after: After) -> Task:
    """It takes no time, so to wait for its phase is to wait for all of `after`."""
    return Task(id, node, node, 0, "compute", phase=phase, after=after, label="join")


def joined(afters: Iterable[After]) -> After:
    return tuple(sorted({phase for after in afters for phase in after}))
