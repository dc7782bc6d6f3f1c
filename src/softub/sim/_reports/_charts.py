"""The report's line charts, laid out in percent of the width and height."""

import math
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from softub._base import duration, percent, size
from softub.sim._loads import BYTE_TIME, Loads
from softub.sim._result import Sample

Floats = NDArray[np.float64]

_POINTS = 400
_PORTS = 3


class Series(NamedTuple):
    name: str
    path: str


class Axis(NamedTuple):
    place: Callable[[Floats], Floats]
    # Where each tick is, and its label.
    ticks: list[tuple[float, str]]


class Chart(NamedTuple):
    title: str
    caption: str
    x: Axis
    y: Axis
    # The first is drawn as an area, and the rest as lines over it.
    series: list[Series]


def _linear(largest: float, label: Callable[[float], str], *, binary: bool = False) -> Axis:
    """From 0 to `largest` or a little more, in at most 5 whole steps."""
    least = max(1.0, largest / 5)
    if binary:
        step = 1 << math.ceil(math.log2(least))
    else:
        decade = 10 ** math.floor(math.log10(least))
        step = next(n * decade for n in (1, 2, 5, 10) if n * decade >= least)
    top = max(1.0, largest * 1.04)
    ticks = [
        (round(100 * n / top, 2), label(n) if n else "0") for n in range(0, int(top) + 1, step)
    ]
    return Axis(lambda values: 100 * values / top, ticks)


def _logarithmic(least: float, largest: float) -> Axis:
    low, high = math.floor(math.log10(least)), math.ceil(math.log10(largest))
    powers = range(low, high + 1, math.ceil((high - low) / 4))
    return Axis(
        lambda values: 100 * (np.log10(np.maximum(values, least)) - low) / (high - low),
        [(round(100 * (power - low) / (high - low), 2), duration(10**power)) for power in powers],
    )


_SHARES = Axis(lambda values: 100 * values, [(n, percent(n / 100)) for n in range(0, 101, 25)])


def _steps(name: str, x: Axis, edges: Floats, y: Axis, values: Floats) -> Series:
    """Each value holds from one edge to the next. The path starts at 0."""
    across, down = x.place(edges), 100 - y.place(values)
    moves = "".join(f"V{v:.1f}H{h:.2f}" for v, h in zip(down, across[1:], strict=True))
    return Series(name, f"M{across[0]:.2f} 100{moves}")


def distribution(durations: Floats) -> Chart:
    """`durations` is sorted, and not empty."""
    ranks = np.unique(np.linspace(0, len(durations) - 1, _POINTS).round().astype(int))
    least, largest = float(durations[durations > 0].min(initial=math.inf)), float(durations[-1])
    wide = largest > 50 * least
    x = _logarithmic(least, largest) if wide else _linear(largest, duration)
    edges = np.append(durations[ranks], largest * (1 if wide else 1.04))
    return Chart(
        "Completion times",
        "The share of transfers that took no longer than this, from start to completion."
        + (" The time axis is logarithmic." if wide else ""),
        x,
        _SHARES,
        [_steps("transfers", x, edges, _SHARES, (ranks + 1) / len(durations))],
    )


def under_way(starts: Floats, completions: Floats, end: int) -> Chart:
    edges = np.linspace(0, max(1, end), _POINTS + 1)

    def time_since(times: Floats) -> Floats:
        """At each edge, the sum of the time that has passed since each of these."""
        passed = np.searchsorted(edges, times)
        number = np.bincount(passed, minlength=len(edges)).cumsum()
        total = np.bincount(passed, times, minlength=len(edges)).cumsum()
        return np.asarray(number * edges - total, float)

    mean = np.maximum(0, np.diff(time_since(starts) - time_since(completions)) / np.diff(edges))
    x, y = _linear(end, duration), _linear(float(mean.max()), "{:,}".format)
    caption = "Transfers that have started and not completed. A long tail is a few stragglers."
    return Chart("Transfers under way", caption, x, y, [_steps("transfers", x, edges, y, mean)])


def over_time(loads: Loads) -> list[Chart]:
    """Load, queues and backpressure, as far as the samples have any."""
    samples = loads.samples
    if not samples:
        return []
    width = len(Sample._fields)
    table = np.fromiter(chain.from_iterable(samples), np.int64, width * len(samples))
    time, node, port, queue, sent, stalled = table.reshape(-1, width).T

    ports, row = np.unique(node << 32 | port, return_inverse=True)
    wires = [loads.wires[key >> 32][key & 0xFFFF_FFFF] for key in ports.tolist()]
    stops = np.unique(time).tolist()
    # With each interval's start among the edges, idle stretches become columns of their own.
    edges = np.unique([0, *stops, *map(loads.interval_before, stops)]).astype(float)
    column = np.maximum(1, np.searchsorted(edges, time)) - 1
    start, stop = edges[column], edges[column + 1]
    x = _linear(max(loads.end, stops[-1]), duration)

    def chart(title: str, caption: str, y: Axis, values: Floats) -> Chart:
        highest = np.zeros(len(edges) - 1)
        np.maximum.at(highest, column, values)
        series = [_steps("the highest of all ports", x, edges, y, highest)]
        totals = np.bincount(row, values)
        for leader in np.argsort(-totals, kind="stable")[:_PORTS]:
            if totals[leader] > totals.max() / 100:
                own = row == leader
                line = np.bincount(column[own], values[own], len(edges) - 1).astype(float)
                series.append(_steps(loads.name(wires[leader]), x, edges, y, line))
        return Chart(title, caption, x, y, series)

    rates = np.array([loads.links[wire // 2].rate for wire in wires])
    load = np.minimum(1, sent * BYTE_TIME / (rates[row] * (stop - start)))
    changed = np.array([wire in loads.rate_changes for wire in wires])
    for n in np.flatnonzero(changed[row]):
        load[n] = loads.share(wires[row[n]], int(sent[n]), int(start[n]), int(stop[n]))
    charts = [chart("Link load", "The share of each interval spent sending.", _SHARES, load)]
    if queue.any():
        depth = _linear(float(queue.max()), size, binary=True)
        caption = "The bytes waiting for a port at the end of each interval."
        charts.append(chart("Queues", caption, depth, queue.astype(float)))
    if stalled.any():
        caption = "The share of each interval for which a port waited for room at the far end."
        charts.append(
            chart("Backpressure", caption, _SHARES, np.minimum(1, stalled / (stop - start)))
        )
    return charts
