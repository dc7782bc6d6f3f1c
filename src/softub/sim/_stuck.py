"""Why a run at packet level could not finish."""

from collections.abc import Sequence

from softub._base import SimulationStuck, listed
from softub._core import _native
from softub._topology import ENTITY_BITS
from softub.sim._order import SHOWN
from softub.sim._scenario import Scenario


def explain(
    scenario: Scenario, runner: _native.Runner, numbers: Sequence[int], now: int
) -> SimulationStuck:
    started: list[int] = []
    waiting: list[int] = []
    for task, start, completion in zip(scenario.tasks, *runner.times(), strict=True):
        if completion < 0:
            (waiting if start < 0 else started).append(task.id)
    behind = f", and tasks {listed(waiting, SHOWN)} wait for them" if waiting else ""
    return SimulationStuck(
        f"the run cannot finish, because {_cause(scenario, runner, numbers)}. "
        f"At {now / 1e6:,.3f} us, tasks {listed(started, SHOWN)} are under way{behind}"
    )


def _cause(scenario: Scenario, runner: _native.Runner, numbers: Sequence[int]) -> str:
    names = [node.name for node in scenario.topology.nodes]
    unroutable, stalled = runner.obstacles()
    if unroutable:
        by_number = dict(zip(numbers, names, strict=True))
        ways = [
            f"from {names[node]} to {by_number[cna >> ENTITY_BITS]}" for node, cna in unroutable
        ]
        return (
            f"there is no route {listed(ways, SHOWN)}; acknowledgements need one too, and no "
            "packet leaves by the port that it came in by"
        )
    if stalled:
        ports = listed([f"port {port} of {names[node]}" for node, port in stalled], SHOWN)
        if scenario.model.pfc:
            return f"of a PFC deadlock at {ports}; the routes form a cycle"
        return (
            f"of a credit deadlock at {ports}; either the routes form a cycle, or a link's credit "
            "is too little to reach the threshold at which it is returned"
        )
    totals = runner.totals()
    if lost := totals["ports"]["dropped"] + totals["nodes"]["out_of_layers"]:
        advice = "turn on retransmission or flow control, or give the buffers more room"
        if runner.failed is not None:
            advice = f"task {scenario.tasks[runner.failed].id} has timed out"
        return f"{lost:,} packets were dropped and not made good; {advice}"
    if runner.failed is not None:
        return f"task {scenario.tasks[runner.failed].id} got no answer within the timeout"
    return "their channels leave by ports that have no working link"
