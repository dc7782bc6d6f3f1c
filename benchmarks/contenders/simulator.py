"""The whole `softub sim run` process, and what was recorded of ns-3-UB on the same cases."""

import csv
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks import processes
from benchmarks.model import BenchmarkError, Contender, Work

REFERENCE = processes.ROOT.parent / "shared" / "ns3ub"
_LARGEST = "clos1024_permutation_spray"
_CASES = (
    "clos128_permutation_spray",
    "clos256_permutation_spray",
    _LARGEST,
    "clos128_alltoall_spray",
)
_TOLERANCE = 0.03
_PERMUTATION = """
topology = "clos:hosts=64,leaves=8,spines=8,balancing=packet"
workload = {{ kind = "permutation", size = "{size}B" }}
"""


class _Run(NamedTuple):
    seconds: float
    mebibytes: float
    makespan_us: float


def _run(source: Path) -> _Run:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "softub", "sim", "run", str(source), "--out", out]
        quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        began = time.monotonic()
        pid = os.posix_spawn(command[0], [*command, "--no-report"], os.environ, file_actions=quiet)
        _, status, usage = os.wait4(pid, 0)
        seconds = time.monotonic() - began
        if status != 0:
            raise BenchmarkError(f"the simulation of {source.name} failed")
        summary = json.loads(Path(out, "summary.json").read_text())
    return _Run(seconds, usage.ru_maxrss / 1024, summary["makespan_us"])


def _recorded(case: str) -> _Run:
    with (REFERENCE / "speed.csv").open() as file:
        (row,) = (row for row in csv.DictReader(file) if row["case"] == case)
    return _Run(*(float(row[key]) for key in ("wall_s_best", "peak_rss_mib", "makespan_us")))


def _checked(case: str) -> _Run:
    run, wanted = _run(REFERENCE / "cases" / case), _recorded(case).makespan_us
    if abs(run.makespan_us / wanted - 1) > _TOLERANCE:
        raise BenchmarkError(f"{case} took {run.makespan_us} us, and in ns-3-UB {wanted}")
    return run


def _on_cases(name: str, run: Callable[[str], _Run]) -> Contender:
    def sample(work: Work, peers: Path) -> float:
        if work.op == "memory":
            return run(_LARGEST).mebibytes
        return geometric_mean(run(case).seconds for case in _CASES)

    return Contender(name, {"unpinned": sample}, needs_peers=False)


def _on_permutation(name: str, times: int) -> Contender:
    def sample(work: Work, peers: Path) -> float:
        with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
            print(_PERMUTATION.format(size=times * work.size), file=file, flush=True)
            run = _run(Path(file.name))
        return run.mebibytes if work.op == "memory" else run.seconds

    return Contender(name, {"unpinned": sample}, needs_peers=False)


CASES = _on_cases("softub", _checked)
NS3_UB = _on_cases("ns-3-UB, as recorded", _recorded)
TENFOLD = _on_permutation("softub", 10)
ONEFOLD = _on_permutation("softub, a tenth of the traffic", 1)
