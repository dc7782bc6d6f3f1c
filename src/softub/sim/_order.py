"""Whether the tasks of a scenario can all start, and do so before the clock runs out."""

from collections import defaultdict
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from softub._base import InvalidScenario, SimulationStuck, listed
from softub.sim._limits import MAX_DAYS, MAX_TIME
from softub.sim._scenario import Task

# The most tasks or ports that a stuck run names.
SHOWN = 8


def check_order(tasks: Sequence[Task]) -> None:
    """Raise if some phases wait for each other, or if a chain of delays is too long."""
    if not all(earlier < task.phase for task in tasks for earlier in task.after):
        _phases_in_order(tasks)
    if sum(task.delay for task in tasks) > MAX_TIME:
        check_time(_longest_delay(tasks))


def check_time(picoseconds: float) -> None:
    if picoseconds > MAX_TIME:
        raise InvalidScenario(
            f"the run would take more than {MAX_DAYS} days of simulated time, which is the limit; "
            "shorten its delays or its transfers"
        )


def _longest_delay(tasks: Sequence[Task]) -> int:
    members = defaultdict(list)
    for task in tasks:
        members[task.phase].append(task)
    ends: dict[int, int] = {}
    for phase in _phases_in_order(tasks):
        starts = (max(map(ends.__getitem__, t.after), default=0) + t.delay for t in members[phase])
        ends[phase] = max(starts, default=0)
    return max(ends.values())


def _phases_in_order(tasks: Sequence[Task]) -> list[int]:
    waits: dict[int, dict[int, int]] = {task.phase: {} for task in tasks}
    for task in tasks:
        for earlier in task.after:
            waits[task.phase].setdefault(earlier, task.id)
    try:
        return list(TopologicalSorter(waits).static_order())
    except CycleError as error:
        cycle = error.args[1]
        steps = [
            f"task {waits[phase][earlier]} of phase {phase} waits for phase {earlier}"
            for earlier, phase in pairwise(cycle)
        ]
        raise SimulationStuck(
            f"the run cannot finish, because of a dependency cycle: {listed(steps, SHOWN)}"
        ) from None
