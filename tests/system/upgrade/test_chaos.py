"""The release has no fencing and trusts its directory, which shows that chaos runs can fail."""

import pytest
from support.chaos import chaos
from support.release import PYTHON


@pytest.mark.parametrize(
    ("workload", "first", "runs", "rule"),
    [
        ("devices", 0, 12, "a write landed after its failure was reported"),
        ("regions", 11, 1, "data was lost although a copy survived"),
        ("replicas", 0, 5, "a read saw a value that had been replaced"),
        ("checkpoints", 5, 1, "a restart silently loaded an older save"),
    ],
)
def test_the_checker_catches_the_faults_of_the_release(tmp_path, workload, first, runs, rule):
    seeds = "--first", first, "--runs", runs, "--jobs", runs
    done = chaos(tmp_path, "--python", PYTHON, "--workload", workload, *seeds)
    assert done.returncode == 1, done.stdout
    assert f"runs where {rule}" in done.stdout, done.stdout
