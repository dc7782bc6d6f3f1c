import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from support.results import END, HOSTILE, US, incast, made_up, with_names
from support.work import at_most_calls

from softub._base import phrases
from softub._topology._loading._load import load_topology
from softub._topology._model import Link, Node, Topology
from softub.sim._bottleneck import bottleneck
from softub.sim._loads import Loads
from softub.sim._reports import write_report
from softub.sim._reports._charts import distribution, over_time, under_way
from softub.sim._reports._topology import picture
from softub.sim._result import Result, Sample, Traffic
from softub.sim._scenario import Fault, Scenario, Task


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.text = html, [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def page(tmp_path):
    def written(result):
        write_report(result, tmp_path / "report.html")
        return Page((tmp_path / "report.html").read_text("utf-8"))

    return written


def heights(series):
    """A series' values, in percent of the chart's height."""
    return [round(100 - float(down)) for down in re.findall(r"V([-\d.]+)", series.path)]


def test_a_report_has_every_part_and_refers_to_nothing_outside(page):
    result = incast(warnings=["ECN is not modelled"], faults=[Fault(US, 1, "down")])
    report = page(result)
    for part in [
        bottleneck(result),
        "384 Gbps",
        "ECN is not modelled",
        "host1 (port 0) to leaf0 goes down",
        "Completion times",
        "Queues",
        "Most stalled links",
        "7: host7 writes",
    ]:
        assert part in report.text
    assert re.findall(r'(?:href|src)="(.*?)"|url\(|@import', report.html) == ["data:,"]


def test_a_report_says_when_ports_are_missing_from_the_samples(page):
    result = incast()
    assert "most loaded ports" not in page(result).text
    assert "most loaded ports" in page(replace(result, samples=result.samples[-10:])).text


def test_a_report_marks_the_links_whose_rate_changed(page):
    report = page(incast(faults=[Fault(US, 4, "rate", 100e9)]))
    rows = re.findall(r"<tr>\s*<td>([^<]*)</td>(.*?)</tr>", report.html, re.DOTALL)
    assert {name for name, rest in rows if ", changed" in rest} == {"host4 (port 0) to leaf1"}


def test_names_stay_text(page):
    hostile, plain = page(with_names(incast(), HOSTILE)), page(with_names(incast(), "x" * 99))
    assert hostile.tags == plain.tags
    assert HOSTILE in hostile.text


def test_a_name_that_is_not_unicode_is_written_all_the_same(page):
    assert "caf?" in page(with_names(incast(), "caf\udce9")).text


def test_flow_mode_says_why_it_has_no_queues(page):
    text = page(incast(mode="flow")).text
    assert "Flow mode has no queues" in text
    assert "Peak queue" not in text


@pytest.mark.parametrize("tasks", [[], [Task(0, 0, 0, 0)], [Task(0, 0, 0, 0, "compute")]])
def test_runs_in_which_nothing_happens(page, tasks):
    topology = Topology(name="alone", nodes=(Node("a", "host", 1),), links=())
    times = [0] * len(tasks)
    scenario = Scenario(name="still", topology=topology, tasks=tasks)
    report = page(Result(scenario=scenario, starts=times, completions=times, traffic=[]))
    assert "1 host, 0 switches, 0 links" in report.text
    assert not re.search(r"nan\b|inf\b", report.html)


def test_the_distribution_is_cumulative_and_turns_logarithmic():
    narrow, wide = (
        distribution(np.array([1e6, 2e6, 3e6, 4e6])),
        distribution(np.array([0, 1e3, 1e7])),
    )
    assert heights(narrow.series[0]) == [25, 50, 75, 100]
    assert [label for _, label in wide.x.ticks] == ["1 ns", "10 ns", "100 ns", "1 µs", "10 µs"]


def test_transfers_under_way_are_counted():
    chart = under_way(np.array([0.0, 0.0]), np.array([END / 4, END]), END)
    at = {label: round(place) for place, label in chart.y.ticks}
    assert heights(chart.series[0]) == [at["2"]] * 100 + [at["1"]] * 300


def test_idle_intervals_are_drawn_as_zero():
    result = made_up("star:hosts=2", [(Task(0, 0, 1, 1), 0, END)], {"host0>switch0": 0.5})
    kept = [sample for sample in result.samples if sample.time // US in (10, 20, 100)]
    [chart] = over_time(Loads(replace(result, samples=kept)))
    assert [heights(series) for series in chart.series] == [[50, 50, 0, 50]] * 2


def test_intervals_shorter_than_a_packet_are_merged():
    result = made_up("star:hosts=2", [(Task(0, 0, 1, 1), 0, 8 * US)], {"host0>switch0": 0.5})
    # A packet of 80 ns in every fourth interval of 40 ns.
    samples = [Sample(40_000 * n, 0, 0, 0, 4000 * (n % 4 == 0), 0) for n in range(1, 201)]
    [chart] = over_time(Loads(replace(result, samples=samples)))
    assert set(heights(chart.series[0])) == {50}


def test_a_large_picture_groups_nodes_and_keeps_the_busiest_link_on_top():
    topology = load_topology("clos:hosts=256,leaves=32,spines=4")
    loads = [0.1] * len(topology.links)
    loads[200] = 0.9
    drawn = picture(topology.nodes, topology.links, loads)
    assert len(drawn.marks) == 32 + 16 + 4
    assert [line.band for line in drawn.lines[-2:]] == [1, 4]
    assert drawn.lines[-1].title == "host200 … host207 and leaf24 … leaf25: 8 links, 90% at most"


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (phrases.duration(999_700), "1 µs"),
        (phrases.duration(5e15), "5,000 s"),
        (phrases.size(1010), "1,010 B"),
        (phrases.rate(400e9), "400 Gbps"),
        (phrases.percent(0.001), "<1%"),
    ],
)
def test_amounts_are_rounded_for_reading(said, expected):
    assert said == expected


@pytest.mark.slow
def test_a_million_tasks_on_8192_hosts_make_a_small_report(tmp_path):
    hosts = 8192
    nodes = tuple(Node(f"npu{n}", "host", 32) for n in range(hosts))
    links = tuple(
        Link(n, port, (n + 1 + port**3) % hosts, 16 + port)
        for n in range(hosts)
        for port in range(16)
    )
    tasks = [Task(n, n % hosts, (n + 1) % hosts, 4096) for n in range(1_000_000)]
    result = Result(
        scenario=Scenario(
            name="pod", topology=Topology(name="pod", nodes=nodes, links=links), tasks=tasks
        ),
        starts=[0] * len(tasks),
        completions=range(US, US + len(tasks)),
        traffic=[Traffic(n, p, 1 + n * p, 1, 0, US, 0, 0) for n in range(hosts) for p in range(32)],
    )
    with at_most_calls(10 * len(tasks)):
        write_report(result, tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 1 << 20
