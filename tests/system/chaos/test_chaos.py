"""The first of the runs, and a corner of the pause matrix. `make chaos` runs more."""

import re

import pytest
from support.chaos import chaos
from system.chaos.plan import DIRECTORY_FAULTS, NETWORK_FAULTS, ROTATION

pytestmark = pytest.mark.slow


def test_every_workload_keeps_its_promises(tmp_path):
    done = chaos(tmp_path, "--runs", len(ROTATION), "--jobs", 9)
    assert done.returncode == 0, done.stdout

    tally = dict(re.findall(r"^(.+): ([\d,]+)$", done.stdout, re.MULTILINE))
    kinds = "pause", "kill", "terminate", *NETWORK_FAULTS, *DIRECTORY_FAULTS
    faults = [f"faults: {kind}" for kind in kinds]
    effects = ["operations failed", "operations cancelled", "packets held or dropped"]
    runs = [*(f"runs: {name}" for name in ROTATION), "runs with no error allowed"]
    runs += ["runs with sqlite", "runs with etcd"]
    assert [name for name in faults + effects + runs if name not in tally] == []


def test_the_matrix_pauses_and_kills_each_role(tmp_path):
    done = chaos(tmp_path, "--matrix", 1, "--workload", "counters")
    assert done.returncode == 0, done.stdout
    assert "8 of 8 cases passed" in done.stdout
    assert "kill-counters-Home-direct: reported after" in done.stdout
