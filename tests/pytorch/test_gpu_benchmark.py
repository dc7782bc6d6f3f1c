"""`python -m benchmarks.cuda`, with host memory in the GPU's place."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import namespaces, torch_ranks

pytestmark = pytest.mark.skipif(not torch_ranks.WANTED, reason="run by `make test-torch`")


def start(results, *options, env=None):
    command = [sys.executable, "-m", "benchmarks.cuda", "--device", "cpu", "--small"]
    return subprocess.Popen(
        [*command, "--rounds", "2", "--json", results, *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_every_row_is_measured(tmp_path):
    with start(results := tmp_path / "results") as benchmark:
        table, progress = benchmark.communicate()
    assert benchmark.returncode == 0, progress
    rows = json.loads(results.read_text())["rows"]
    kinds = {row["name"].partition(":")[0] for row in rows}
    assert kinds > {"one host", "engine", "pool", "KV cache", "checkpoint"}
    assert "two hosts" in kinds or namespaces.unavailable()
    for row in rows:
        assert len(row["ratio"]["samples"]) == 2
        assert row["name"] in table


def test_rows_run_on_loopback_where_there_are_no_namespaces(tmp_path):
    with start(
        results := tmp_path / "results", "--only", "wire: read 1 MiB", env={"PATH": ""}
    ) as benchmark:
        _, progress = benchmark.communicate()
    assert benchmark.returncode == 0, progress
    found = json.loads(results.read_text())
    assert found["setting"]["Two hosts"].startswith("skipped: cannot start unshare")
    assert [row["name"] for row in found["rows"]] == ["loopback wire: read 1 MiB"]


def test_a_crash_fails_only_its_own_row(tmp_path):
    with start(results := tmp_path / "results", "--only", "checkpoint") as benchmark:
        next(line for line in benchmark.stderr if line.startswith("[1/2]"))
        children = Path(f"/proc/{benchmark.pid}/task/{benchmark.pid}/children").read_text().split()
        (initiator,) = (
            pid for pid in children if "initiator" in Path(f"/proc/{pid}/cmdline").read_text()
        )
        os.kill(int(initiator), signal.SIGKILL)
        benchmark.communicate()
    crashed, later = json.loads(results.read_text())["rows"]
    assert benchmark.returncode == 1
    assert "ended" in crashed["error"]
    assert later["error"] is None
