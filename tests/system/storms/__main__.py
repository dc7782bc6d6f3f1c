"""Run storms on every core, or replay one and tell its story."""

import argparse
import faulthandler
import multiprocessing
import os
import signal
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from .storm import Storm

BATCH = 200
MAX_WAIT = 60


def run_batch(seeds):
    """A crash or a hang ends the run, with the seed that it was at."""
    happened, failures = Counter(), {}
    for seed in seeds:
        under_way[os.getpid() % len(under_way)] = seed
        signal.alarm(MAX_WAIT)
        try:
            happened += Storm(seed).run()
        except Exception as failure:
            failures[seed] = "".join(traceback.format_exception_only(failure)).splitlines()[0]
    signal.alarm(0)
    under_way[os.getpid() % len(under_way)] = -1
    return happened, failures


def run_all(first, count):
    seeds = range(first, first + count)
    happened, failed = Counter(), 0
    batches = [seeds[start : start + BATCH] for start in range(0, count, BATCH)]
    try:
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
            for tally, failures in pool.map(run_batch, batches):
                happened += tally
                failed += len(failures)
                for seed, cause in failures.items():
                    print(f"make storms SEED={seed}  # {cause}", flush=True)
    finally:
        for seed in under_way:
            if seed >= 0:
                print(f"make storms SEED={seed}  # was running when the run ended")
    print(*(f"{name}: {times:,}" for name, times in sorted(happened.items())), sep="\n")
    print(f"{count - failed:,} of {count:,} storms passed")
    return failed == 0


if __name__ == "__main__":
    faulthandler.enable()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replay", type=int, metavar="SEED")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100_000)
    arguments = parser.parse_args()
    if arguments.replay is not None:
        print(dict(Storm(arguments.replay, print).run()))
    else:
        under_way = multiprocessing.RawArray("q", [-1] * 4096)
        sys.exit(not run_all(arguments.first, arguments.count))
