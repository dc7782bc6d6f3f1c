"""Workloads as people describe them, and their expansion into tasks."""

import random
from collections.abc import Sequence

from softub._base import InvalidScenario, phrases
from softub._schedules import Algorithm
from softub._topology import Topology
from softub.sim._limits import MAX_TASK_SIZE
from softub.sim._scenario import Task
from softub.sim._workload._keys import COLLECTIVES, Workload
from softub.sim._workload._models import kv_transfer, moe, training_step
from softub.sim._workload._plan import After, Group, Plan
from softub.sim._workload._shapes import part_of, shape_of

__all__ = ["Workload", "algorithm_of", "expand", "shape_of"]


def expand(
    workload: Workload,
    topology: Topology,
    ranks: Sequence[int],
    shape: tuple[int, ...],
    seed: int,
) -> list[Task]:
    """`ranks` holds the node of each rank, and `shape` lays the ranks out as a grid."""
    count = workload.ranks or len(ranks)
    if count > len(ranks) or count < 2:
        raise InvalidScenario(
            f"workload {workload.kind} needs {max(count, 2)} ranks, and {topology.name} has "
            f"{len(ranks)}; give fewer ranks or a larger topology"
        )
    if workload.root >= count:
        raise InvalidScenario(f"root must be a rank from 0 to {count - 1}, not {workload.root}")

    everyone = Group(ranks[:count], part_of(shape, 1, count))
    plan = Plan(workload, topology, Group(ranks, shape), seed)
    after: After = ()
    for _ in range(workload.repeat):
        after = _once(plan, workload, everyone, plan.barrier(ranks[0], after))
    if (largest := max((task.size for task in plan.tasks), default=0)) > MAX_TASK_SIZE:
        raise InvalidScenario(
            f"workload {workload.kind} would move {phrases.size(largest)} in one task, and the "
            f"most is {phrases.size(MAX_TASK_SIZE)}; lower its size"
        )
    return plan.tasks


def algorithm_of(
    workload: Workload, topology: Topology, ranks: Sequence[int], shape: tuple[int, ...]
) -> Algorithm | None:
    """The algorithm that `expand` gives a collective."""
    if (collective := COLLECTIVES.get(workload.kind)) is None:
        return None
    used = part_of(shape, 1, workload.ranks or len(ranks))
    plan = Plan(workload, topology, Group(ranks, shape), seed=0)
    return plan.algorithm(collective, used, workload.size)


def _once(plan: Plan, workload: Workload, group: Group, after: After) -> After:
    nodes, size, kind = group.nodes, workload.size, workload.kind
    match kind:
        case "permutation":
            plan.expect(len(nodes), "use fewer ranks")
            partners = _derangement(nodes, plan.random)
            moves = [(a, b, size) for a, b in zip(nodes, partners, strict=True)]
            return plan.phase(moves, after, kind)
        case "incast":
            plan.expect(len(nodes) - 1, "use fewer ranks")
            root = nodes[workload.root]
            return plan.phase([(a, root, size) for a in nodes if a != root], after, kind)
        case "all-to-all":
            plan.expect(len(nodes) * (len(nodes) - 1), "use fewer ranks, or a permutation")
            return plan.all_to_all(nodes, size, after, kind)
        case "moe":
            return moe(plan, workload, nodes, after)
        case "kv-transfer":
            return kv_transfer(plan, workload, nodes, after)
        case "training-step":
            return training_step(plan, workload, group, after)
        case _:
            plan.expect(
                plan.cost(kind, group.shape, size),
                "use the algorithm dimensions or halving-doubling, or fewer ranks",
            )
            return plan.collective(kind, group, size, after, kind)


def _derangement(nodes: Sequence[int], rng: random.Random) -> list[int]:
    """A shuffle in which none keeps its place. About one in three is such."""
    partners = list(nodes)
    while any(a == b for a, b in zip(nodes, partners, strict=True)):
        rng.shuffle(partners)
    return partners
