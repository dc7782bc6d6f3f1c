"""Run seeded chaos on real processes, or the pause matrix. It needs root."""

import argparse
import os
import shutil
import sys
from collections import Counter
from pathlib import Path

TESTS = Path(__file__).parents[2]


def parse():
    parser = argparse.ArgumentParser(prog="python -m system.chaos", description=__doc__)
    add = parser.add_argument
    add("--runs", type=int, default=100, help="how many seeds (100)")
    add("--first", type=int, default=0, help="the first of them (0)")
    add("--seed", type=int, help="run this one, and keep its history")
    add("--matrix", type=float, metavar="SECONDS", help="pause each role this long, then kill it")
    add("--workload", help="only this module of workloads/")
    add("--jobs", type=int, help="runs side by side (7 for each core; every pause of the matrix)")
    add("--python", help="an interpreter that has the softub to test (this one)")
    add("--keep", action="store_true", help="keep the histories of runs that pass too")
    add("--folder", type=Path, default=TESTS.parent / "build/chaos", help="for the histories")
    return parser.parse_args()


def chaos(arguments):
    first, one = arguments.first, arguments.seed
    seeds = range(first, first + arguments.runs) if one is None else [one]
    plans = {f"seed-{seed}": plan.draw(seed, arguments.workload) for seed in seeds}
    total, failed = run.Report(None), 0
    for name, report in run.run_all(run.run, plans, arguments.folder, arguments.jobs or JOBS):
        seed, workload = report.plan.seed, report.plan.workload
        tell(f"seed {seed}, {workload}: {run.summary(report)}", report)
        if report.violations:
            print(f"  to repeat it: make chaos SEED={seed} WORKLOAD={workload}")
        keep(arguments.folder / name, report.violations or arguments.keep or one is not None)
        total.tally += report.tally
        total.tally += Counter({f"runs where {each.rule}": 1 for each in report.violations})
        failed += bool(report.violations)
    print(*(f"{name}: {times:,}" for name, times in sorted(total.tally.items())), sep="\n")
    print(f"{len(plans) - failed:,} of {len(plans):,} runs passed: {run.summary(total)}")
    return plans and not failed


def pause_matrix(arguments):
    names = [arguments.workload] if arguments.workload else matrix.workloads()
    pauses = matrix.plans(names, "pause", arguments.matrix)
    kills = matrix.plans(names, "kill", matrix.WATCH)
    failed = 0
    # Few kills run at once, since their times would otherwise measure the wait for a core.
    for plans, jobs in (pauses, len(pauses)), (kills, JOBS // 2):
        results = dict(run.run_all(matrix.run, plans, arguments.folder, arguments.jobs or jobs))
        for name in plans:
            report, cost = results[name]
            tell(f"{name}: {cost}; {run.summary(report)}", report)
            keep(arguments.folder / name, report.violations or arguments.keep)
            failed += bool(report.violations)
    print(f"{len(pauses) + len(kills) - failed} of {len(pauses) + len(kills)} cases passed")
    return not failed


def tell(line, report):
    print("FAILED" if report.violations else "ok    ", line)
    for complaint in run.complaints(report):
        print(complaint)


def keep(folder, wanted):
    if wanted:
        print(f"  its history: {folder / 'history.txt'}")
    else:
        shutil.rmtree(folder)


if __name__ == "__main__":
    arguments = parse()
    if arguments.python and arguments.python != sys.executable:
        command = [arguments.python, "-m", __package__, *sys.argv[1:], "--python="]
        os.execvpe(arguments.python, command, os.environ | {"PYTHONPATH": str(TESTS)})

    for name in [name for name in os.environ if name.startswith(("SOFTUB_", "MC_"))]:
        del os.environ[name]
    # Before numpy is loaded: a process that forks should have no threads.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    from . import conductor, matrix, plan, run

    JOBS = 7 * len(os.sched_getaffinity(0))
    if reason := conductor.unavailable():
        sys.exit(f"The chaos suite {reason}")
    sys.stdout.reconfigure(line_buffering=True)
    arguments.folder = arguments.folder.resolve()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    sys.exit(not (pause_matrix if arguments.matrix else chaos)(arguments))
