"""Whether the tasks of a scenario can all start."""

from collections import defaultdict
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from softub._errors import SimulationStuck
from softub.fabric._names import listed
from softub.sim._scenario import Task

# The most tasks or ports that a stuck run names.
SHOWN = 8


def check_order(tasks: Sequence[Task]) -> None:
    """Raise SimulationStuck if some phases wait for each other."""
    if all(earlier < task.phase for task in tasks for earlier in task.after):
        return
    waits: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for task in tasks:
        for earlier in task.after:
            waits[task.phase].setdefault(earlier, task.id)
    try:
        TopologicalSorter(waits).prepare()
    except CycleError as error:
        cycle = error.args[1]
        steps = [
            f"task {waits[phase][earlier]} of phase {phase} waits for phase {earlier}"
            for earlier, phase in pairwise(cycle)
        ]
        raise SimulationStuck(
            f"the run cannot finish, because of a dependency cycle: {listed(steps, SHOWN)}"
        ) from None
