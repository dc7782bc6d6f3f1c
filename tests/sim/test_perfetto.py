import json
from dataclasses import replace
from itertools import pairwise

import pytest
from support.results import HOSTILE, US, incast, made_up, with_names

from softub.sim import _perfetto
from softub.sim._scenario import Task


@pytest.fixture
def trace(tmp_path):
    def events(result, kind):
        _perfetto.write_trace(result, tmp_path / "trace.json")
        written = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        return [event for event in written if event["ph"] == kind]

    return events


def counter(events, link, track):
    return {e["ts"]: e["args"][track] for e in events if e["name"] == link and track in e["args"]}


def test_tasks_are_slices_of_their_node(trace):
    names = {
        e["pid"]: e["args"]["name"] for e in trace(incast(), "M") if e["name"] == "process_name"
    }
    slices = [(names[e["pid"]], e["name"], e["ts"], e["dur"]) for e in trace(incast(), "X")]
    assert slices == [(f"host{n}", "write host0", 0, 93 + n) for n in range(4, 8)]


def test_slices_of_a_thread_never_overlap(trace):
    tasks = [(Task(n, n % 2, 2, 1), n * 1600, n * 1600 + 9600) for n in range(50)]
    threads = {}
    for event in trace(made_up("star:hosts=3", tasks, {}), "X"):
        threads.setdefault(event["tid"], []).append(event)
    assert len(threads) == 6
    for slices in threads.values():
        assert len({event["pid"] for event in slices}) == 1
        for one, other in pairwise(slices):
            assert round(1000 * one["ts"]) + round(1000 * one["dur"]) <= round(1000 * other["ts"])


def test_a_compute_task_spans_its_delay(trace):
    task = Task(0, 0, 0, 0, "compute", delay=3 * US)
    [event] = trace(made_up("star:hosts=2", [(task, 5 * US, 5 * US)], {}), "X")
    assert (event["name"], event["ts"], event["dur"]) == ("compute", 2, 3)


def test_counters_fall_to_zero_while_a_port_is_idle(trace):
    result = incast()
    kept = [sample for sample in result.samples if sample.time // US in (10, 20, 100)]
    events = trace(replace(result, samples=kept), "C")
    link = "leaf0 (port 0) to host0"
    assert counter(events, link, "load %") == {0: 98, 10: 98, 20: 0, 90: 98, 100: 0}
    assert counter(events, link, "queue bytes").items() >= {(20, 200_000), (30, 0)}
    assert counter(events, "host4 (port 0) to leaf1", "stalled %")[0] == 71


def test_flow_mode_has_the_mean_load(trace):
    events = trace(incast(mode="flow"), "C")
    assert counter(events, "leaf0 (port 0) to host0", "mean load %") == {0: 98, 100: 0}


def test_the_caps_are_stated_and_keep_the_critical_path(trace, monkeypatch):
    monkeypatch.setattr(_perfetto, "MAX_TASKS", 2)
    monkeypatch.setattr(_perfetto, "MAX_PORTS", 1)
    assert trace(incast(), "i")[0]["name"] == "showing 2 of 4 tasks and 1 of 9 ports in use"
    assert [event["args"]["task"] for event in trace(incast(), "X")] == [4, 7]
    assert {event["name"] for event in trace(incast(), "C")} == {"leaf0 (port 0) to host0"}


def test_names_come_through_unchanged(trace):
    assert {event["name"] for event in trace(with_names(incast(), HOSTILE), "X")} == {HOSTILE}
