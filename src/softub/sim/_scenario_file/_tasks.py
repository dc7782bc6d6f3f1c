"""A scenario file's own tasks and its workloads, as one list."""

from collections.abc import Callable, Iterator, Sequence

from softub._base import InvalidScenario
from softub._topology import Layout, Mistake, Topology, unknown
from softub.sim._limits import MAX_TASKS
from softub.sim._scenario import Task
from softub.sim._scenario_file._keys import ScenarioFile, TaskSection, WorkloadSection
from softub.sim._workload import expand
from softub.sim._workload._plan import MAX_AWAITED, join


def node_finder(topology: Topology, kind: str = "") -> Callable[[str, str], int]:
    """A function of a key and a name that gives the node's index. `kind` admits only those."""
    index = {node.name: n for n, node in enumerate(topology.nodes) if kind in ("", node.kind)}

    def find(key: str, name: str) -> int:
        if name not in index:
            raise Mistake(f"{key}: {unknown(kind or 'node', name, index)}")
        return index[name]

    return find


def all_tasks(file: ScenarioFile, layout: Layout) -> list[Task]:
    """The file's tasks keep their phases. Those of each workload follow on."""
    topology, _, ranks, shape = layout
    workloads = {f"workloads[{n}]": workload for n, workload in enumerate(file.workloads)}
    if "workload" in file.model_fields_set:
        if workloads:
            raise Mistake("workload: give one [workload] or several [[workloads]], not both")
        workloads["workload"] = file.workload
    if not workloads and not file.tasks:
        raise Mistake("there is nothing to run; give a [workload], [[workloads]] or [[tasks]]")

    tasks = list(_listed(file.tasks, topology))
    # By a workload's name, the phases that none of its own tasks waits for.
    ends: dict[str, tuple[int, ...]] = {}
    next_phase = max((task.phase + 1 for task in tasks), default=0)
    for n, (key, workload) in enumerate(workloads.items()):
        if len(after := _awaited(key, workload, ends)) > MAX_AWAITED:
            tasks.append(join(len(tasks), ranks[0], next_phase, after))
            after, next_phase = (next_phase,), next_phase + 1
        try:
            own = expand(workload, topology, ranks, shape, file.seed + n)
        except InvalidScenario as error:
            raise Mistake(f"{key}: {error}") from None
        if len(tasks) + len(own) > MAX_TASKS:
            raise Mistake(f"{key}: brings the scenario to more than {MAX_TASKS:,} tasks")
        if tasks or workload.delay or workload.name:
            own = _appended(own, len(tasks), next_phase, workload, after)
        if workload.name:
            awaited = {phase for task in own for phase in task.after}
            ends[workload.name] = tuple(sorted({task.phase for task in own} - awaited))
        tasks += own
        next_phase = own[-1].phase + 1 if own else next_phase
    return tasks


def _listed(sections: Sequence[TaskSection], topology: Topology) -> Iterator[Task]:
    host_of = node_finder(topology, "host")
    phases = {task.phase for task in sections}
    for n, task in enumerate(sections):
        if missing := set(task.after) - phases:
            known = [str(phase) for phase in sorted(phases)]
            raise Mistake(f"tasks[{n}].after: {unknown('phase', str(min(missing)), known)}")
        source = host_of(f"tasks[{n}].source", task.source)
        far = task.destination
        yield Task(
            id=n,
            source=source,
            destination=source if far is None else host_of(f"tasks[{n}].destination", far),
            size=task.size or 0,
            op=task.op,
            priority=task.priority,
            delay=task.delay,
            phase=task.phase,
            after=tuple(dict.fromkeys(task.after)),
            label=task.label,
        )


def _awaited(
    key: str, workload: WorkloadSection, ends: dict[str, tuple[int, ...]]
) -> tuple[int, ...]:
    if workload.name in ends:
        raise Mistake(f"{key}.name: an earlier workload is also named {workload.name!r}")
    for name in workload.after:
        if not ends:
            raise Mistake(f"{key}.after: no earlier workload has a name")
        if name not in ends:
            raise Mistake(f"{key}.after: {unknown('earlier workload', name, ends)}")
    return tuple(dict.fromkeys(phase for name in workload.after for phase in ends[name]))


def _appended(
    own: list[Task],
    first_id: int,
    first_phase: int,
    workload: WorkloadSection,
    after: tuple[int, ...],
) -> list[Task]:
    """A workload's tasks, numbered on from the earlier ones. Its first tasks wait for `after`."""
    prefix = f"{workload.name}: " if workload.name else ""
    return [
        task._replace(
            id=first_id + task.id,
            phase=first_phase + task.phase,
            after=tuple(first_phase + phase for phase in task.after) or after,
            delay=task.delay if task.after else task.delay + workload.delay,
            label=prefix + task.label,
        )
        for task in own
    ]
