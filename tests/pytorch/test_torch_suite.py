"""PyTorch's own tests of a backend."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.torch_ranks import import_torch

import_torch()

# These look for gloo's words in the error of a timeout.
BY_WORDING = {
    "test_barrier_timeout_full_group",
    "test_barrier_timeout_group",
    "test_monitored_barrier_gloo_rank_0_timeout",
}
# Before 2.14, torch refuses `dist.monitored_barrier` to any backend that is not named gloo.
BY_NAME = "monitored_barrier is only implemented for GLOO backend"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_what_gloo_passes_ub_passes():
    script = Path(__file__).parents[1] / "support" / "torch_suite.py"
    report = subprocess.run([sys.executable, "-P", script], stdout=subprocess.PIPE, check=True)
    outcomes = json.loads(report.stdout)
    ours = outcomes["ub"]
    missed = [
        f"{name} {ours[name]['verdict']}, and on gloo {control['verdict']}: {ours[name]['output']}"
        for name, control in outcomes["gloo"].items()
        # One that fails on both would be this harness's fault.
        if control["verdict"] != "skipped"
        and name not in BY_WORDING
        and BY_NAME not in ours[name]["output"]
    ]
    assert not missed, "\n".join(missed)
    assert sum(each["verdict"] == "passed" for each in ours.values()) >= 90
