"""A run as a trace for ui.perfetto.dev, in the Chrome JSON format."""

import heapq
import itertools
import json
import os
from collections.abc import Iterator

from softub.sim._bottleneck import critical_path
from softub.sim._loads import Loads
from softub.sim._result import Result, Sample

MAX_TASKS = 100_000
MAX_PORTS = 128

Event = dict[str, object]

# Perfetto keeps process 0 for the kernel. Nodes follow the run's own process.
_RUN = 1
_FIRST_NODE = 2


def write_trace(result: Result, path: str | os.PathLike[str]) -> None:
    with open(path, "w", encoding="ascii") as file:
        file.write('{"displayTimeUnit": "ns", "traceEvents": [\n')
        for n, event in enumerate(_events(result)):
            file.write((",\n" if n else "") + json.dumps(event))
        file.write("\n]}\n")


def _microseconds(picoseconds: int) -> float:
    """Perfetto counts whole nanoseconds, and its own rounding could make slices overlap."""
    return picoseconds // 1000 / 1000


def _name(kind: str, pid: int, tid: int, name: str) -> Event:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def _instant(time: int, name: str) -> Event:
    return {"ph": "i", "s": "t", "name": name, "pid": _RUN, "tid": _RUN, "ts": _microseconds(time)}


def _events(result: Result) -> Iterator[Event]:
    scenario = result.scenario
    loads = Loads(result)
    critical = set(critical_path(result)[:MAX_TASKS])
    by_node = _chosen_tasks(result, critical)
    wires = heapq.nlargest(
        MAX_PORTS, loads.traffic, key=lambda wire: loads.load[wire] + loads.stall(wire)
    )

    yield _name("process", _RUN, _RUN, scenario.name)
    yield _name("thread", _RUN, _RUN, "events")
    yield _instant(
        0,
        f"showing {sum(map(len, by_node.values())):,} of {len(scenario.tasks):,} tasks "
        f"and {len(wires):,} of {len(loads.traffic):,} ports in use",
    )
    for fault in scenario.faults:
        yield _instant(fault.at, loads.describe(fault))
    for node in sorted(by_node.keys() | {loads.ends(wire)[0] for wire in wires}):
        yield _name("process", _FIRST_NODE + node, _FIRST_NODE + node, loads.nodes[node].name)

    # Perfetto takes thread ids to be unique across processes.
    tids = itertools.count(_FIRST_NODE + len(loads.nodes))
    for node, indexes in sorted(by_node.items()):
        yield from _slices(result, node, indexes, critical, tids)

    for wire, samples in loads.samples_of(wires).items():
        yield from _counters(loads, wire, sorted(samples))


def _chosen_tasks(result: Result, critical: set[int]) -> dict[int, list[int]]:
    """By node: the critical path, and then the tasks of one node after another, up to the cap."""
    tasks = result.scenario.tasks
    sources = [task.source for task in tasks]
    in_order = sorted(range(len(sources)), key=sources.__getitem__)
    others = (index for index in in_order if index not in critical)
    by_node: dict[int, list[int]] = {}
    for index in itertools.islice(itertools.chain(critical, others), MAX_TASKS):
        by_node.setdefault(sources[index], []).append(index)
    return by_node


def _slices(
    result: Result, node: int, indexes: list[int], critical: set[int], tids: Iterator[int]
) -> Iterator[Event]:
    """Slices of one thread may not overlap, so a node has a thread for each task under way."""
    tasks, nodes = result.scenario.tasks, result.scenario.topology.nodes
    pid = _FIRST_NODE + node

    def start_of(index: int) -> int:
        task = tasks[index]
        return result.starts[index] - (task.delay if task.op == "compute" else 0)

    free_at: list[tuple[int, int]] = []
    for index in sorted(indexes, key=start_of):
        task, start, stop = tasks[index], start_of(index), result.completions[index]
        if free_at and free_at[0][0] <= start:
            _, tid = heapq.heappop(free_at)
        else:
            tid = next(tids)
            yield _name("thread", pid, tid, "tasks")
        heapq.heappush(free_at, (stop, tid))
        peer = nodes[task.destination].name
        yield {
            "ph": "X",
            "name": task.label or ("compute" if task.op == "compute" else f"{task.op} {peer}"),
            "cat": task.op,
            "pid": pid,
            "tid": tid,
            "ts": _microseconds(start),
            "dur": (stop // 1000 - start // 1000) / 1000,
            "args": {
                "task": task.id,
                "peer": peer,
                "bytes": task.size,
                "phase": task.phase,
                "critical": index in critical,
            },
        }


def _counters(loads: Loads, wire: int, samples: list[Sample]) -> Iterator[Event]:
    sent = loads.traffic[wire]
    # A counter keeps its value until the next, so each interval closes with a 0 that the next
    # one overwrites.
    tracks: dict[str, dict[int, float]] = {}
    if not samples:
        tracks["mean load %"] = {sent.first: 100 * loads.load_in_use(wire), sent.last: 0}
    for sample in samples:
        start, stop = loads.interval_before(sample.time), sample.time
        load = loads.share(wire, sample.bytes, start, stop)
        tracks.setdefault("load %", {}).update({start: 100 * load, stop: 0})
        if sent.stalled:
            stall = min(1.0, sample.stalled / max(1, stop - start))
            tracks.setdefault("stalled %", {}).update({start: 100 * stall, stop: 0})
        tracks.setdefault("queue bytes", {}).update({stop: sample.queue, 2 * stop - start: 0})
    for track, values in tracks.items():
        for time, value in sorted(values.items()):
            yield {
                "ph": "C",
                "name": loads.name(wire),
                "pid": _FIRST_NODE + sent.node,
                "ts": _microseconds(time),
                "args": {track: round(value, 1)},
            }
