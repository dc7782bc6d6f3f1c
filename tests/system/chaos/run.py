"""Runs plans side by side, and judges their histories."""

import gc
import multiprocessing
import os
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field

from . import checks, history
from .conductor import Conductor, isolated
from .history import FAILED, OK
from .plan import Plan, workload


@dataclass
class Report:
    plan: Plan
    tally: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)


def run_all(function, plans, folder, jobs):
    """Yields `function(plan, its folder, the key file)` for each named plan, as they finish."""
    key = folder / f"{os.getpid()}.key"
    subprocess.run([sys.executable, "-m", "softub", "keygen", key], check=True, capture_output=True)
    # This process is the fork server. Its children would copy each page that a collection touched.
    gc.freeze()
    pool = ProcessPoolExecutor(min(jobs, len(plans)), multiprocessing.get_context("fork"))
    try:
        names = {pool.submit(function, plans[name], folder / name, key): name for name in plans}
        for future in as_completed(names):
            yield names[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        key.unlink()


def perform(plan, folder, key, **options):
    """Returns the conductor's run, its faults and the workers' calls, timed from its start."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    log = folder / "conductor.log"
    if not isolated(lambda: Conductor(plan, folder, key).conduct(**options), log):
        raise RuntimeError(f"the conductor of {folder.name} failed:\n{log.read_text()}")
    # The workers die in any order after the end, and the last see errors.
    whole = history.read(folder, "conductor")[0]
    ops = history.read(folder, since=whole.start, until=whole.end)
    (folder / "history.txt").write_text("\n".join(map(str, [plan, *ops, ""])))
    whole, *faults = (op for op in ops if op.who == "conductor")
    return whole, faults, [op for op in ops if op.who != "conductor"]


def run(plan, folder, key):
    return judge(plan, *perform(plan, folder, key))


def judge(plan, whole, faults, ops):
    events = sorted([*ops, *faults], key=lambda op: op.start)
    report = Report(plan, violations=list(workload(plan.workload).check(events)))
    if plan.gentle:
        report.violations += checks.no_errors(ops)
    if whole.outcome == FAILED:
        report.violations.append(
            checks.violation("a process crashed or did not recover", whole.error)
        )
    elif not _exercised(faults, ops):
        report.violations.append(checks.violation("the run exercised nothing"))

    report.tally.update(operations=len(ops), faults=len(faults))
    report.tally.update(f"operations {op.outcome}" for op in ops)
    report.tally.update(f"faults: {fault.kind}" for fault in faults)
    report.tally.update(f"errors: {op.error.split(':')[0]}" for op in ops if op.outcome == FAILED)
    report.tally["packets held or dropped"] = sum(getattr(fault, "packets", 0) for fault in faults)
    report.tally.update([f"runs: {plan.workload}"] + ["runs with no error allowed"] * plan.gentle)
    report.tally.update({"runs that gave up a dead lender" for op in ops if op.kind == "give up"})
    if store := plan.variant.get("store"):
        report.tally[f"runs with {store}"] = 1
    return report


def _exercised(faults, ops):
    """Whether calls to a peer had worked before the faults, and went on into them."""
    calls = [op for op in ops if op.kind != "look"]
    return (
        faults
        and any(op.outcome == OK and op.end < faults[0].start for op in calls)
        and any(op.end > faults[0].start for op in calls)
    )


def summary(report):
    tally = report.tally
    return (
        f"{tally['operations']:,} operations, {tally['operations failed']:,} failed,"
        f" {tally['operations cancelled']:,} cancelled, {tally['faults']:,} faults"
    )


def complaints(report):
    """The first violation of each rule."""
    for rule, times in Counter(each.rule for each in report.violations).items():
        first = next(each for each in report.violations if each.rule == rule)
        yield f"  {times} x {first}"
