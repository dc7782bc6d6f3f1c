"""Results of simulations made up by hand, so that what limited them is known."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from softub._topology._loading._load import load_topology
from softub._topology._model import Topology
from softub.sim._result import Result, Sample, Traffic
from softub.sim._scenario import Scenario, Task

US = 10**6
END = 100 * US
HOSTILE = "</title></style></svg><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}\"'&"


def link_between(topology: Topology, a: str, b: str) -> int:
    names = [node.name for node in topology.nodes]
    return next(n for n, x in enumerate(topology.links) if {names[x.a], names[x.b]} == {a, b})


def made_up(
    topology: str | Topology,
    timed: Iterable[tuple[Task, int, int]],
    loads: Mapping[str, float],
    stalls: Mapping[str, float] | None = None,
    **scenario,
) -> Result:
    """Tasks come with their start and completion. Loads and stalls are steady, and keyed "a>b"."""
    topology = load_topology(topology)
    tasks, starts, completions = zip(*timed, strict=True)
    end = max(completions)
    traffic, samples = [], []
    for way, share in loads.items():
        near, far = way.split(">")
        link = topology.links[link_between(topology, near, far)]
        port = link[:2] if topology.nodes[link.a].name == near else link[2:4]
        sent, stalled = (
            round(share * link.rate * end / 8e12),
            round((stalls or {}).get(way, 0) * end),
        )
        queue = 200_000 if share > 0.9 or stalled else 0
        traffic.append(Traffic(*port, sent, sent // 4096 + 1, 0, end, stalled, queue))
        samples += [
            Sample(end * n // 10, *port, queue, sent // 10, stalled // 10) for n in range(1, 11)
        ]
    return Result(
        scenario=Scenario(name="made up", topology=topology, tasks=tasks, **scenario),
        starts=starts,
        completions=completions,
        traffic=traffic,
        samples=() if scenario.get("mode") == "flow" else samples,
    )


def incast(**scenario) -> Result:
    """host4 to host7 write to host0, across two spines."""
    tasks = [(Task(n, n, 0, 1_200_000), 0, END - (7 - n) * US) for n in range(4, 8)]
    upstream = {f"host{n}>leaf1": 0.24 for n in range(4, 8)} | dict.fromkeys(
        ["leaf1>spine0", "leaf1>spine1", "spine0>leaf0", "spine1>leaf0"], 0.49
    )
    stalls = {way: 0.95 - share for way, share in upstream.items()}
    return made_up(
        "clos:hosts=8,leaves=2,spines=2",
        tasks,
        upstream | {"leaf0>host0": 0.98},
        None if scenario.get("mode") == "flow" else stalls,
        **scenario,
    )


def with_names(result: Result, name: str) -> Result:
    """With this in every place that a user's files can fill."""
    scenario = result.scenario
    nodes = tuple(node._replace(name=name) for node in scenario.topology.nodes)
    scenario = replace(
        scenario,
        name=name,
        topology=replace(scenario.topology, name=f"{name}.", nodes=nodes, notes=(name,)),
        tasks=[task._replace(label=name) for task in scenario.tasks],
        warnings=[name],
    )
    return replace(result, scenario=scenario, counters={name: 1})
