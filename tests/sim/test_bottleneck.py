import subprocess
import sys
from dataclasses import replace

import pytest
from support.results import END, US, incast, link_between, made_up

from softub._topology._loading._load import load_topology
from softub.sim import _flow, _packets
from softub.sim._bottleneck import bottleneck, critical_path
from softub.sim._scenario import Fault, Scenario, Task

CLOS = "clos:hosts=8,leaves=2,spines=2"
STAR = "star:hosts=4"
ONE_WRITE = [(Task(0, 0, 4, 1 << 20), 0, END)]


def chain(steps, size, took, delay=0):
    """Transfers from host0 to host1, each after the one before."""
    period = took + delay
    return [
        (
            Task(n, 0, 1, size, delay=delay, phase=n, after=(n - 1,)),
            n * period + delay,
            (n + 1) * period,
        )
        for n in range(steps)
    ]


def test_incast_names_the_receivers_link_and_the_backpressure():
    assert bottleneck(incast()) == (
        "The bottleneck is the link from leaf0 (port 0) to host0, busy for 98% of the run: "
        "4 nodes send 4.58 MiB to host0 (incast). "
        "Backpressure starts there; in all, 8 ports stall for up to 71% of the run."
    )


def test_flow_mode_needs_no_samples():
    assert bottleneck(incast(mode="flow")).endswith("4 nodes send 4.58 MiB to host0 (incast).")


def test_reads_make_an_incast_at_the_reader():
    reads = [(Task(n, 0, n, 1 << 20, "read"), 0, END) for n in (1, 2, 3)]
    assert "3 nodes send 3 MiB to host0" in bottleneck(made_up(STAR, reads, {"switch0>host0": 1}))


def test_an_all_to_all_is_no_incast():
    tasks = [(Task(4 * a + b, a, b, 1 << 20), 0, END) for a in range(4) for b in range(4) if a != b]
    loads = {f"switch0>host{n}": 0.9 for n in range(4)}
    assert "bound by link bandwidth: 4 of the 4 ports" in bottleneck(made_up(STAR, tasks, loads))


@pytest.mark.parametrize(
    ("full", "named"),
    [("leaf0>spine1", "leaf0 (port 5) to spine1"), ("spine1>leaf1", "spine1 (port 1) to leaf1")],
)
def test_a_hash_collision(full, named):
    said = bottleneck(made_up(CLOS, ONE_WRITE, {"host0>leaf0": 0.5, "host1>leaf0": 0.5, full: 1}))
    assert named in said
    assert "the link beside it is at 0%, as when flows hash onto the same path" in said


def test_a_lone_flow_collides_with_nothing():
    loads = dict.fromkeys(["leaf0>spine1", "host0>leaf0", "spine1>leaf1", "leaf1>host4"], 0.98)
    assert "bound by link bandwidth" in bottleneck(made_up(CLOS, ONE_WRITE, loads))


def test_a_slow_link_is_named_though_it_sent_no_more():
    topology = load_topology(CLOS)
    links = list(topology.links)
    slow = link_between(topology, "spine0", "leaf1")
    links[slow] = links[slow]._replace(rate=100e9)
    loads = {"host0>leaf0": 0.25, "leaf0>spine0": 0.25, "spine0>leaf1": 0.99}
    said = bottleneck(made_up(replace(topology, links=tuple(links)), ONE_WRITE, loads))
    assert "spine0 (port 1) to leaf1, busy for 99% of the run: it runs at 100 Gbps" in said


@pytest.mark.parametrize("mode", ["packet", "flow"])
def test_a_link_that_a_fault_slows_is_judged_by_its_new_rate(mode):
    faults = [Fault(0, link_between(load_topology(CLOS), "spine0", "leaf1"), "rate", 40e9)]
    loads = {"host0>leaf0": 0.1, "spine0>leaf1": 0.1}
    said = bottleneck(made_up(CLOS, ONE_WRITE, loads, faults=faults, mode=mode))
    assert "to leaf1, busy for 100% of the run: a fault slows it from 400 Gbps to 40 Gbps" in said


def test_backpressure_is_followed_to_a_link_that_is_full_for_a_while():
    result = incast()
    said = bottleneck(replace(result, completions=[2 * END] * 4))
    assert said.startswith("Backpressure starts at the link from leaf0 (port 0) to host0")


def test_a_full_link_that_the_stalled_traffic_only_passes_is_not_blamed():
    loads = {"host0>leaf0": 0.3, "leaf0>host1": 0.92, "leaf0>spine0": 0.3, "spine0>leaf1": 1}
    said = bottleneck(made_up(CLOS, ONE_WRITE, loads, {"host0>leaf0": 0.7, "leaf0>spine0": 0.6}))
    assert "spine0 (port 1) to leaf1" in said
    assert "Backpressure starts there" in said


def test_links_that_are_full_in_turn():
    result = made_up(STAR, chain(1, 5 << 20, END), {"host0>switch0": 0.5, "host1>switch0": 0.5})
    halves = [result.traffic[0]._replace(last=END // 2), result.traffic[1]._replace(first=END // 2)]
    assert "one or another is full for 100%" in bottleneck(replace(result, traffic=halves))


def test_stalls_with_nothing_full_beyond_blame_the_buffers():
    loads = {"host0>leaf0": 0.2, "leaf0>spine0": 0.2}
    said = bottleneck(made_up(CLOS, ONE_WRITE, loads, {"host0>leaf0": 0.8}))
    assert "bound by flow control: host0 (port 0) to leaf0 waits" in said


def test_stalls_in_a_circle_end():
    loads = dict.fromkeys(["host0>host1", "host1>host2", "host2>host0"], 0.3)
    said = bottleneck(made_up("mesh:size=3", chain(1, 1 << 20, END), loads, loads))
    assert "bound by flow control" in said


@pytest.mark.parametrize(
    ("tasks", "busy", "expected"),
    [
        (
            chain(10, 64, US),
            0.01,
            "bound by latency: the critical path moves 640 B in 10 transfers",
        ),
        (chain(8, 1 << 20, 300 * US), 0.25, "the longest takes 300 µs from host0 to host1"),
        (chain(4, 1 << 20, 22 * US), 0.25, "bound by its dependencies"),
        (chain(4, 1 << 20, 22 * US, 78 * US), 0.22, "bound by compute"),
        (chain(4, 1 << 20, 60 * US, 40 * US), 0.58, "Compute and start delays take 40% of the run"),
        (chain(1, 1 << 20, 40 * US), 0.5, "No link is full throughout"),
    ],
)
def test_runs_that_fill_no_link_throughout(tasks, busy, expected):
    said = bottleneck(made_up(STAR, tasks, {"host0>switch0": busy}))
    assert expected in said
    assert "host0 (port 0) to switch0" in said


def test_losses_are_not_taken_for_latency():
    result = made_up(STAR, chain(1, 4096, END), {"host0>switch0": 0.01})
    assert "with 3 retransmits" in bottleneck(replace(result, counters={"retransmits": 3}))


def test_runs_that_move_nothing():
    result = made_up(STAR, [(Task(0, 0, 0, 0, "compute", delay=US), US, US)], {})
    assert "bound by compute" in bottleneck(result)
    empty = replace(result, scenario=replace(result.scenario, tasks=[]), starts=[], completions=[])
    assert "no tasks" in bottleneck(empty)


def test_the_critical_path_takes_the_last_task_of_the_last_phase_awaited():
    tasks = [
        (Task(0, 0, 1, 1, phase=0), 0, 5),
        (Task(1, 0, 1, 1, phase=1), 0, 9),
        (Task(2, 0, 1, 1, phase=1), 0, 3),
        (Task(3, 0, 1, 1, phase=2, after=(0, 1, 77)), 9, 12),
    ]
    assert critical_path(made_up(STAR, tasks, {})) == [1, 3]


@pytest.mark.parametrize("mode", ["packet", "flow"])
def test_simulated_runs(mode):
    def said(topology, pairs):
        tasks = [Task(n, a, b, 2 << 20) for n, (a, b) in enumerate(pairs)]
        scenario = Scenario(name="run", topology=topology, tasks=tasks, mode=mode)
        return bottleneck((_flow if mode == "flow" else _packets).run(scenario))

    topology = load_topology(CLOS)
    crowded = said(topology, [(n, 0) for n in range(2, 8)])
    assert "the link from leaf0 (port 0) to host0" in crowded
    assert "6 nodes send 12 MiB to host0 (incast)" in crowded
    assert ("Backpressure starts there" in crowded) == (mode == "packet")

    # Three flows cannot share two spines evenly.
    assert "hash onto the same path" in said(topology, [(0, 4), (1, 5), (2, 6)])

    slowed = (topology.links[0]._replace(rate=50e9), *topology.links[1:])
    assert "it runs at 50 Gbps" in said(replace(topology, links=slowed), [(4, 0), (5, 1)])


def test_it_imports_nothing_heavy():
    program = "import sys, softub.sim._bottleneck; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "jinja2", "pydantic", "rustworkx", "rich"}.intersection(modules)
