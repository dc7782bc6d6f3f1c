"""The release has no fencing, so it shows that the chaos suite can fail."""

from support.chaos import chaos
from support.release import PYTHON


def test_the_checker_catches_the_late_writes_of_the_release(tmp_path):
    done = chaos(tmp_path, "--python", PYTHON, "--workload", "devices", "--runs", 12, "--jobs", 12)
    assert done.returncode == 1, done.stdout
    assert "runs where a write landed after its failure was reported" in done.stdout, done.stdout
