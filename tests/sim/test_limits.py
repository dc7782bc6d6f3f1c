"""Scenarios that are too large, too long or without end."""

from pathlib import Path

import pytest

import softub.sim
from softub import InvalidScenario
from softub.sim import _limits
from softub.sim._run import find

HOURS = {"kind": "kv-transfer", "size": 10, "compute": "3600s"}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "s.toml").write_text('topology = "star:hosts=4"')
    return tmp_path / "s.toml"


@pytest.mark.parametrize("mode", ["packet", "flow"])
def test_delays_that_would_overflow_the_clock_are_refused(file, mode):
    with pytest.raises(InvalidScenario, match="more than 30 days"):
        softub.sim.run(file, mode=mode, changes={"workload": HOURS | {"layers": 3000}})


def test_delays_that_pass_side_by_side_do_not_add_up(file):
    results = softub.sim.run(file, changes={"workload": HOURS | {"layers": 400}})
    assert results.makespan_us == pytest.approx(400 * 3600e6)


def test_a_transfer_that_would_overflow_the_clock_is_refused(file):
    changes = {"topology.rate": "1Mbps", "workload": {"kind": "incast", "size": "16TiB"}}
    with pytest.raises(InvalidScenario, match="more than 30 days"):
        softub.sim.run(file, mode="flow", changes=changes)


@pytest.mark.parametrize("kind", ["incast", "moe"])
def test_a_workload_makes_no_task_that_is_too_large(file, kind):
    with pytest.raises(InvalidScenario, match="the most is 16 TiB"):
        find(file, {"workload": {"kind": kind, "size": "1024TiB"}}).load()


@pytest.mark.parametrize("mode", ["packet", "flow"])
@pytest.mark.parametrize("second", ["repeat", "after"])
def test_many_tasks_wait_for_many_phases_through_one(file, second, mode):
    moe = {"kind": "moe", "size": 1, "tokens": 4, "name": "first"}
    workloads = [moe | {"repeat": 2}]
    if second == "after":
        workloads = [moe, moe | {"name": "second", "after": ["first"]}]
    changes = {"topology.hosts": 100, "workloads": workloads}
    assert sum(len(task.after) > 1 for task in find(file, changes).load().tasks) == 1

    tasks = softub.sim.run(file, mode=mode, changes=changes).tasks
    (join,) = (task.id for task in tasks if task.label.endswith("join"))
    ended = max(task.completion_us for task in tasks[:join])
    assert ended == min(task.start_us for task in tasks[join + 1 :])


def test_a_file_with_no_size_is_read_only_as_far_as_the_limit(monkeypatch):
    monkeypatch.setattr(_limits, "MAX_FILE_SIZE", 100)
    with pytest.raises(InvalidScenario, match="larger than 100 B"):
        _limits.read_within_limit(Path("/proc/self/status"))
