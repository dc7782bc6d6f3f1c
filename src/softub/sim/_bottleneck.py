"""What held a run back, in words. Every run pays for this, so it imports nothing heavy."""

from collections import Counter

from softub._base import count, duration, percent, rate, size
from softub.sim._loads import BYTE_TIME, FULL, Loads
from softub.sim._result import Result
from softub.sim._scenario import Task

# The share of a run from which a port's stalls count.
_STALLED = 0.05
# Loads within this factor of the highest are as good as equal to it.
_ALIKE = 0.95
# About what a packet spends in a switch, in picoseconds.
_HOP = 100_000


def bottleneck(result: Result) -> str:
    """One or two sentences."""
    return explain(Loads(result), critical_path(result))


def critical_path(result: Result) -> list[int]:
    """The indexes of the last task to complete and of those that it waited for, in order."""
    tasks, completions = result.scenario.tasks, result.completions
    last: dict[int, tuple[int, int]] = {}
    for index, (task, completion) in enumerate(zip(tasks, completions, strict=True)):
        known = last.get(task.phase)
        if known is None or completion >= known[0]:
            last[task.phase] = (completion, index)
    path = []
    awaited = list(last.values())
    while awaited:
        path.append(max(awaited)[1])
        awaited = [last[phase] for phase in tasks[path[-1]].after if phase in last]
    return path[::-1]


def _data_ends(task: Task) -> tuple[int, int]:
    """The node that the data leaves, and the node that it reaches."""
    if task.op in ("read", "load"):
        return task.destination, task.source
    return task.source, task.destination


def explain(loads: Loads, path: list[int]) -> str:
    if not path:
        return "The scenario has no tasks, so nothing limits it."
    tasks = loads.result.scenario.tasks
    delays = sum(tasks[index].delay for index in path)
    computing = (
        "The run is bound by compute: compute times and start delays take "
        f"{duration(delays)} of its {duration(loads.end)}."
    )
    if not loads.traffic or not loads.end:
        return computing if delays else "No data crossed a link, so the fabric limits nothing."

    busiest = max(loads.traffic, key=loads.load.__getitem__)
    load = loads.load[busiest]
    aside = f"The busiest link, {loads.name(busiest)}, is busy for {percent(load)} of the run."
    if load < FULL and 2 * delays > loads.end:
        return f"{computing} {aside}"
    stalled = [wire for wire in loads.traffic if loads.stall(wire) >= _STALLED]
    if load * loads.end >= FULL * (loads.end - delays):
        return _full_link(loads, busiest, stalled, delays)
    if stalled and (found := _backpressure(loads, stalled)):
        return found
    return f"{_no_full_link(loads, path, busiest)} {aside}"


def _full_link(loads: Loads, busiest: int, stalled: list[int], delays: int) -> str:
    least = _ALIKE * loads.load[busiest]
    alike = [wire for wire in loads.traffic if loads.load[wire] >= least]
    starts = _origins(loads, stalled)
    # Of links that are as busy, one where backpressure starts is the cause.
    wire = next((start for start in starts if loads.load[start] >= least), busiest)

    first = (
        f"The bottleneck is the link from {loads.name(wire)}, "
        f"busy for {percent(loads.load[wire])} of the run"
    )
    if cause := _slow(loads, wire) or _incast(loads, wire) or _uneven(loads, wire):
        first += f": {cause}"
    elif len(alike) > 1:
        first = (
            f"The run is bound by link bandwidth: {len(alike):,} of the {len(loads.traffic):,} "
            f"ports in use are about equally busy, such as {loads.name(wire)} "
            f"at {percent(loads.load[wire])} of the run"
        )
    else:
        first += f", against a mean of {percent(loads.mean(loads.traffic))} for the ports in use"
    if starts:
        where = "there" if wire in starts else f"at {loads.name(starts[0])}"
        return f"{first}. Backpressure starts {where}; in all, {_stalls(loads, stalled)}."
    if delays >= 0.1 * loads.end:
        return f"{first}. Compute and start delays take {percent(delays / loads.end)} of the run."
    return f"{first}."


def _slow(loads: Loads, wire: int) -> str | None:
    link, tiers = loads.links[wire // 2], loads.tiers
    own = loads.slowest_rate(wire)
    if own < link.rate:
        return f"a fault slows it from {rate(link.rate)} to {rate(own)}"
    # Tiers differ in rate by design, so only links between the same two are compared.
    between = tiers[link.a] + tiers[link.b]
    rates = Counter(
        other.rate for other in loads.links if tiers[other.a] + tiers[other.b] == between
    )
    usual = max(rates, key=lambda each: (rates[each], each))
    return f"it runs at {rate(own)}, against the usual {rate(usual)}" if own < usual else None


def _incast(loads: Loads, wire: int) -> str | None:
    target = loads.ends(wire)[1]
    if loads.nodes[target].kind != "host":
        return None
    senders, sent, received = set(), 0, 0
    for task in loads.result.scenario.tasks:
        if task.op != "compute" and target in (task.source, task.destination):
            sender, receiver = _data_ends(task)
            if receiver != target:
                sent += task.size
            elif sender != target:
                senders.add(sender)
                received += task.size
    # In an all-to-all every node has many senders too, but sends as much as it receives.
    if len(senders) < 2 or received < 2 * sent:
        return None
    return f"{len(senders):,} nodes send {size(received)} to {loads.nodes[target].name} (incast)"


def _uneven(loads: Loads, wire: int) -> str | None:
    """Whether links that could have shared the wire's traffic carried much less."""
    near, far = loads.ends(wire)
    tiers = loads.tiers
    lower, upper = (near, far) if tiers[near] <= tiers[far] else (far, near)
    others = []
    for outward in loads.wires[lower].values():
        peer = loads.ends(outward)[1]
        if outward // 2 != wire // 2 and (
            peer == upper or tiers[peer] == tiers[upper] > tiers[lower]
        ):
            others.append(outward if lower == near else outward ^ 1)
    mean = loads.mean(others)
    if not others or mean > 0.75 * loads.load[wire]:
        return None
    spread = f"traffic is spread unevenly, with {percent(mean)} on the {len(others):,} links"
    spread = f"{spread} beside it" if others[1:] else f"the link beside it is at {percent(mean)}"
    if tiers[lower] == 0:
        return spread

    # One flow alone fills a path and leaves the others idle, but then a host's link is full too.
    edge = max(loads.load[other] for other in loads.traffic if tiers[loads.ends(other)[0]] == 0)
    if edge >= _ALIKE * loads.load[wire]:
        return None
    scenario = loads.result.scenario
    hashed = scenario.topology.settings.balancing == "flow" and not scenario.model.spray
    if hashed and not any(fault.change == "down" for fault in scenario.faults):
        return f"{spread}, as when flows hash onto the same path"
    return spread


def _stalls(loads: Loads, stalled: list[int]) -> str:
    worst = percent(max(map(loads.stall, stalled)))
    if len(stalled) == 1:
        return f"1 port stalls for {worst} of the run"
    return f"{len(stalled):,} ports stall for up to {worst} of the run"


def _backpressure(loads: Loads, stalled: list[int]) -> str | None:
    """For a run in which no link is full throughout."""
    worst = max(stalled, key=loads.stall)
    if loads.stall(worst) < 0.25:
        return None
    if starts := _origins(loads, stalled):
        origin = starts[0]
        return (
            f"Backpressure starts at the link from {loads.name(origin)}, which queues up to "
            f"{size(loads.traffic[origin].peak_queue)} and is busy for "
            f"{percent(loads.load[origin])} of the run. "
            f"In all, {_stalls(loads, stalled)}."
        )
    return (
        f"The run is bound by flow control: {loads.name(worst)} waits for room at the far end for "
        f"{percent(loads.stall(worst))} of the run, though no link beyond it stays full. "
        "Check that the buffers cover a link's round trip."
    )


def _no_full_link(loads: Loads, path: list[int], busiest: int) -> str:
    result = loads.result
    tasks = result.scenario.tasks
    transfers = [index for index in path if tasks[index].op != "compute"]
    taken = sum(result.completions[index] - result.starts[index] for index in transfers)
    moved = sum(tasks[index].size for index in transfers)
    on_wire = moved * BYTE_TIME / loads.links[busiest // 2].rate
    steps = f"the critical path moves {size(moved)} in {count(len(transfers), 'transfer')}"

    faults = sum(fault.at < loads.end for fault in result.scenario.faults)
    resent = result.counters.get("retransmits", 0)
    if faults or resent:
        events = [count(n, noun) for n, noun in [(faults, "fault"), (resent, "retransmit")] if n]
        return (
            f"No link stays full in a run with {' and '.join(events)}: "
            f"{steps} and takes {duration(taken)}."
        )
    # A transfer that took far longer than any round trip was held up by something else.
    hop = max(link.delay for link in loads.links) + _HOP
    if loads.load[busiest] < 0.3 and 2 * on_wire < taken <= 50 * hop * len(transfers):
        return (
            f"The run is bound by latency: {steps} and takes {duration(taken)}, "
            f"though one link could send that in {duration(on_wire)}."
        )
    if len(transfers) > 1:
        longest = max(transfers, key=lambda n: result.completions[n] - result.starts[n])
        sender, receiver = (loads.nodes[node].name for node in _data_ends(tasks[longest]))
        return (
            f"The run is bound by its dependencies: {steps}, one after another, of which the "
            f"longest takes {duration(result.completions[longest] - result.starts[longest])} "
            f"from {sender} to {receiver}."
        )
    if (full := _time_with_a_full_link(loads)) >= FULL * taken:
        return (
            "The bottleneck moves from link to link: one or another is full for "
            f"{percent(min(1.0, full / loads.end))} of the run."
        )
    return f"No link is full throughout the run: {steps} and takes {duration(taken)}."


def _time_with_a_full_link(loads: Loads) -> int:
    total = reached = 0
    for first, last in sorted(
        (sent.first, sent.last)
        for wire, sent in loads.traffic.items()
        if loads.load_in_use(wire) >= _ALIKE
    ):
        total += max(0, last - max(first, reached))
        reached = max(reached, last)
    return total


def _origins(loads: Loads, stalled: list[int]) -> list[int]:
    """Follows the worst stall downstream, to the wires that are full and not themselves stalled.

    Nothing records where a stalled packet was going, so the likeliest comes first.
    """
    if not stalled:
        return []
    waiting = set(stalled)
    trail = [max(stalled, key=loads.stall)]
    visited = set()
    found = []
    for wire in trail:
        near, far = loads.ends(wire)
        if far in visited:
            continue
        visited.add(far)
        held = loads.traffic[wire]
        for onward in loads.wires[far].values():
            sent = loads.traffic.get(onward)
            if sent is None or loads.ends(onward)[1] == near:
                continue
            if sent.first >= held.last or sent.last <= held.first:
                continue
            if onward in waiting:
                trail.append(onward)
            elif _holds_up(loads, onward, wire):
                found.append(onward)
    return sorted(found, key=lambda wire: -loads.traffic[wire].peak_queue * loads.load[wire])


def _holds_up(loads: Loads, wire: int, stalled: int) -> bool:
    # A port that keeps up with what arrives holds about one packet.
    if loads.traffic[wire].peak_queue < 2 * loads.result.scenario.topology.settings.mtu:
        return False
    # One that was full in bursts, with idle spells between, shows only in its total.
    return loads.load_in_use(wire) >= FULL or 4 * loads.load[wire] >= loads.stall(stalled)
