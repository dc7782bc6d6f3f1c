"""A run as one HTML page that needs no script and no network."""

import heapq
import os
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from softub._base import count, duration, percent, rate, size
from softub.sim._bottleneck import critical_path, explain
from softub.sim._loads import BYTE_TIME, Loads
from softub.sim._reports._charts import distribution, over_time, under_way
from softub.sim._reports._topology import picture
from softub.sim._result import Result

_ROWS = 10


class LinkClass(NamedTuple):
    name: str
    ports: int
    used: int
    mean: float
    highest: float


def write_report(result: Result, path: str | os.PathLike[str]) -> None:
    page = templates().get_template("report.html").render(_contents(result))
    # A name taken from a file's name may hold bytes that are not text.
    Path(path).write_text(page, encoding="utf-8", errors="replace")


def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("_templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        duration=duration, percent=percent, rate=rate, size=size, number="{:,}".format
    )
    return environment


def _contents(result: Result) -> dict[str, object]:
    scenario, tasks = result.scenario, result.scenario.tasks
    loads = Loads(result)

    sizes = np.fromiter((-1 if task.op == "compute" else task.size for task in tasks), float)
    transfers = np.flatnonzero(sizes >= 0)
    starts = np.asarray(result.starts, float)[transfers]
    completions = np.asarray(result.completions, float)[transfers]
    order = np.argsort(starts - completions, kind="stable")
    durations = (completions - starts)[order[::-1]]
    moved = float(sizes[transfers].sum())

    figures = {"Makespan": duration(loads.end), "Tasks": f"{len(tasks):,}", "Data": size(moved)}
    charts = []
    if loads.end:
        figures["Total throughput"] = rate(BYTE_TIME * moved / loads.end)
    figures["Highest link load"] = percent(max(loads.load, default=0))
    if len(transfers):
        quantiles = np.quantile(durations, [0.5, 0.99, 1], method="inverted_cdf")
        names = ["Median transfer", "99th percentile", "Slowest transfer"]
        figures.update(zip(names, map(duration, quantiles), strict=True))
        charts = [distribution(durations), under_way(starts, completions, loads.end)]

    by_link = list(map(max, loads.load[::2], loads.load[1::2]))
    stalled = [wire for wire, sent in loads.traffic.items() if sent.stalled]
    hosts = sum(node.kind == "host" for node in loads.nodes)
    return {
        "result": result,
        "scenario": scenario,
        "loads": loads,
        "parts": [
            count(hosts, "host"),
            count(len(loads.nodes) - hosts, "switch", "switches"),
            count(len(loads.links), "link"),
        ],
        "bottleneck": explain(loads, critical_path(result)),
        "figures": figures,
        "picture": picture(loads.nodes, loads.links, by_link),
        "classes": _link_classes(loads),
        "task_charts": charts,
        "port_charts": over_time(loads),
        "sampled": sum(each.bytes for each in loads.samples)
        / max(1, sum(each.bytes for each in result.traffic)),
        "busiest": heapq.nlargest(_ROWS, loads.traffic, key=loads.load.__getitem__),
        "stalled": heapq.nlargest(_ROWS, stalled, key=loads.stall),
        "faults": [
            f"At {duration(fault.at)}, {loads.describe(fault)}." for fault in scenario.faults
        ],
        "slowest": transfers[order[:_ROWS]].tolist(),
        "counters": {name: value for name, value in sorted(result.counters.items()) if value},
    }


def _link_classes(loads: Loads) -> list[LinkClass]:
    """The ports, by the tier that they are in and the tier that they lead to."""
    tiers = np.minimum(loads.tiers, 4)
    ends = tiers[np.array([end for link in loads.links for end in (link.a, link.b)], int)]
    kinds = ends * 8 + ends.reshape(-1, 2)[:, ::-1].ravel()
    load = np.array(loads.load)
    names = ["host", "tier 1", "tier 2", "tier 3", "higher tiers"]
    classes = []
    for kind in np.unique(kinds).tolist():
        own = load[kinds == kind]
        name = f"{names[kind // 8]} to {names[kind % 8]}"
        classes.append(LinkClass(name, len(own), int((own > 0).sum()), own.mean(), own.max()))
    return classes
