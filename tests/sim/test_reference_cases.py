"""ns-3-UB's cases give its answers, within the tolerances of its format description."""

import csv
import statistics

import pytest
from support.cases import RECORDED, needs_recorded_cases

from softub.sim import _packets
from softub.sim._ns3ub import load_case

pytestmark = needs_recorded_cases


def relative_errors(case):
    """Of each task's duration, and of the makespan."""
    with (case / "expected.csv").open() as file:
        rows = list(csv.reader(file))[1:]
    expected = {int(task): (float(start), float(end)) for task, start, end in rows}
    result = _packets.run(load_case(case), samples=False)
    assert sorted(task.id for task in result.scenario.tasks) == sorted(expected)
    errors = []
    for task, start, end in zip(
        result.scenario.tasks, result.starts, result.completions, strict=True
    ):
        wanted_start, wanted_end = expected[task.id]
        errors.append(abs((end - start) / 1e6 / (wanted_end - wanted_start) - 1))
    return errors, abs(max(result.completions) / 1e6 / max(end for _, end in expected.values()) - 1)


@pytest.mark.parametrize("case", sorted(RECORDED.glob("*")), ids=lambda case: case.name)
def test_a_case_has_the_reference_times(case):
    errors, makespan = relative_errors(case)
    if case.name.startswith("clos1024"):
        assert max(makespan, statistics.mean(errors)) <= 0.05
    elif "alltoall" in case.name:
        assert max(makespan, statistics.mean(errors)) <= 0.03
    elif case.name.startswith("clos") and case.name.endswith("spray"):
        assert makespan <= 0.03
        assert max(errors) <= 0.05
    else:
        assert max(errors) <= (0.02 if case.name.endswith("adaptive") else 0.01)
