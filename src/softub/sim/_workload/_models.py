"""The traffic of serving and training large models."""

from collections import Counter
from collections.abc import Sequence

from softub._base import InvalidScenario
from softub._schedules import extent
from softub.sim._workload._keys import Workload
from softub.sim._workload._plan import After, Group, Plan, joined
from softub.sim._workload._shapes import part_of

_MAX_DRAWS = 1 << 24


def moe(plan: Plan, workload: Workload, nodes: Sequence[int], after: After) -> After:
    """Each token goes to `top_k` ranks at random. An expert answers once it has all of its own."""
    count, draws = len(nodes), workload.tokens * workload.top_k
    if workload.top_k > count:
        raise InvalidScenario(f"top_k must be from 1 to the {count} ranks, not {workload.top_k}")
    plan.expect(count * (2 * min(draws, count - 1) + 1), "use fewer ranks or tokens")
    if count * draws * workload.repeat > _MAX_DRAWS:
        raise InvalidScenario(
            f"workload moe would route more than {_MAX_DRAWS:,} copies of tokens; "
            "use fewer and larger tokens, or all-to-all"
        )

    received: dict[int, Counter[int]] = {node: Counter() for node in nodes}
    for node in nodes:
        for _ in range(workload.tokens):
            for expert in plan.random.sample(nodes, workload.top_k):
                received[expert][node] += workload.size

    ends = []
    for expert, sizes in received.items():
        sizes.pop(expert, None)
        done = plan.phase([(a, expert, size) for a, size in sizes.items()], after, "dispatch")
        done = plan.compute(expert, workload.compute, done, "expert")
        ends.append(plan.phase([(expert, a, size) for a, size in sizes.items()], done, "combine"))
    return joined(ends)


def kv_transfer(plan: Plan, workload: Workload, nodes: Sequence[int], after: After) -> After:
    """Each prefill rank sends a layer's cache to its decode rank while it computes the next."""
    prefill, layers = workload.prefill or len(nodes) // 2, workload.layers
    if prefill >= len(nodes):
        raise InvalidScenario(
            f"prefill must be from 1 to {len(nodes) - 1}, to leave a rank to decode, not {prefill}"
        )
    plan.expect(2 * prefill * layers, "use fewer ranks or layers")

    ends = []
    decoders = nodes[prefill:]
    for n, node in enumerate(nodes[:prefill]):
        computed = sent = after
        for layer in range(layers):
            computed = plan.compute(node, workload.compute, computed, "prefill")
            size = extent(range(layer, layers, layers), layers, workload.size)
            move = (node, decoders[n % len(decoders)], size)
            sent = plan.phase([move], joined([computed, sent]), "kv")
        ends.append(sent)
    return joined(ends)


def training_step(plan: Plan, workload: Workload, group: Group, after: After) -> After:
    """Every microbatch forward, then every one backward, then the gradients' all-reduce."""
    step = _Step(plan, workload, group, after)
    stages = range(workload.pp)
    for order, label, time in (
        (stages, "forward", workload.forward),
        (stages[::-1], "backward", workload.backward),
    ):
        for _ in range(workload.microbatches):
            step.pass_through(order, label, time)
    return joined(step.reduce_gradients(stage) for stage in stages)


class _Step:
    """Ranks are ordered by pipeline stage, then by replica, then by tensor shard."""

    def __init__(self, plan: Plan, workload: Workload, group: Group, after: After) -> None:
        tp, pp, ep, count = workload.tp, workload.pp, workload.ep, len(group.nodes)
        if count % (tp * pp * ep):
            raise InvalidScenario(
                f"tp x pp x ep is {tp * pp * ep}, which must divide the {count} ranks; "
                "change one of them, or set ranks"
            )
        dp = count // (tp * pp)
        self._plan, self._workload = plan, workload
        self._tp_shape = part_of(group.shape, 1, tp)
        self._dp_shape = part_of(group.shape, tp, dp)
        # By stage and replica: the nodes, and what they last did.
        shards = [group.nodes[first : first + tp] for first in range(0, count, tp)]
        self._nodes = [shards[first : first + dp] for first in range(0, pp * dp, dp)]
        self._busy = [[after] * dp for _ in range(pp)]

        def count_tasks() -> int:
            layer = 1 + plan.cost("all-reduce", self._tp_shape, workload.size) + 2 * tp * (ep - 1)
            passes = 2 * workload.microbatches * dp * (pp * workload.layers * layer + (pp - 1) * tp)
            return passes + pp * tp * plan.cost("all-reduce", self._dp_shape, workload.gradients)

        if not plan.fits(count_tasks()):
            plan.saves_tasks = True
        plan.expect(
            count_tasks(), "use fewer layers or microbatches, each with larger sizes and times"
        )

    def pass_through(self, stages: range, label: str, time: int) -> None:
        plan, workload = self._plan, self._workload
        shard = workload.size // workload.tp
        arrived: list[After] = [()] * len(self._busy[0])
        for stage in stages:
            replicas = self._nodes[stage]
            busy = [joined(both) for both in zip(self._busy[stage], arrived, strict=True)]
            for _ in range(workload.layers):
                for n, nodes in enumerate(replicas):
                    done = plan.compute(nodes[0], time, busy[n], label)
                    shards = Group(nodes, self._tp_shape)
                    busy[n] = plan.collective("all-reduce", shards, workload.size, done, "tp")
                for first in range(0, len(replicas), workload.ep):
                    peers = slice(first, first + workload.ep)
                    done = self._exchange_with_experts(replicas[peers], shard, joined(busy[peers]))
                    busy[peers] = [done] * workload.ep
            self._busy[stage] = busy
            if stage != stages[-1]:
                arrived = [
                    plan.phase([(a, b, shard) for a, b in zip(old, new, strict=True)], done, "pp")
                    for old, new, done in zip(
                        replicas, self._nodes[stage + stages.step], busy, strict=True
                    )
                ]

    def reduce_gradients(self, stage: int) -> After:
        done, size = joined(self._busy[stage]), self._workload.gradients
        if not size:
            return done
        done = self._plan.barrier(self._nodes[stage][0][0], done)
        return joined(
            self._plan.collective("all-reduce", Group(nodes, self._dp_shape), size, done, "dp")
            for nodes in zip(*self._nodes[stage], strict=True)
        )

    def _exchange_with_experts(
        self, replicas: Sequence[Sequence[int]], size: int, after: After
    ) -> After:
        for label in ("ep dispatch", "ep combine"):
            lines = zip(*replicas, strict=True)
            after = self._plan.barrier(replicas[0][0], after)
            after = joined([self._plan.all_to_all(nodes, size, after, label) for nodes in lines])
        return after
