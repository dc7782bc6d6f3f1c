"""Kills workers and the UBFM at random, and watches the processes that it never kills."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from support.managed import CLOS

import softub
import softub.fabric
from softub.memory import Pool

from .worker import SLOTS, work

SURVIVORS = 2
HUNG = 60

_context = multiprocessing.get_context("forkserver")


class Usage(NamedTuple):
    mebibytes: float
    descriptors: int
    threads: int
    mappings: int

    @classmethod
    def of(cls, pid):
        folder = Path(f"/proc/{pid}")
        status = dict(line.split(":") for line in (folder / "status").read_text().splitlines())
        return cls(
            int(status["VmRSS"].split()[0]) / 1024,
            len(os.listdir(folder / "fd")),
            int(status["Threads"]),
            (folder / "maps").read_text().count("\n"),
        )


def soak(seconds, folder):
    """Returns the totals, and each lasting process's `Usage` through the run."""
    rng = random.Random(0)
    board = SimpleNamespace(
        lives=_context.RawArray("q", SLOTS),
        visits=_context.RawArray("q", SLOTS),
        interruptions=_context.RawArray("q", SLOTS),
        heartbeats=_context.RawArray("d", SLOTS),
    )
    subprocess.check_output([sys.executable, "-m", "softub", "keygen", folder / "key"])
    workers, usage, manager_kills = {}, defaultdict(list), 0

    def start(slot):
        board.heartbeats[slot] = time.monotonic()
        arguments = dict(os.environ), slot, board, folder, fabric.name
        workers[slot] = _context.Process(target=_work_in, args=arguments)
        workers[slot].start()

    def kill(slot):
        board.lives[slot] += 1
        workers[slot].kill()
        workers[slot].join()

    with ExitStack() as stack:
        fabric = stack.enter_context(softub.fabric.start(CLOS))
        pool = stack.enter_context(Pool())
        pool.lend("1GiB", "lender")
        for slot in range(SLOTS):
            start(slot)
            stack.callback(kill, slot)
        lasting = {f"worker {slot}": workers[slot].pid for slot in range(SURVIVORS)}
        lasting["switches"] = fabric.describe()["pid"]
        lasting["lender"] = pool.describe()["lenders"][0]["pid"]

        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(rng.uniform(0.05, 1))
            for slot, worker in workers.items():
                assert worker.is_alive(), f"worker {slot} ended with status {worker.exitcode}"
                assert time.monotonic() - board.heartbeats[slot] < HUNG, f"worker {slot} hangs"
            for name, pid in lasting.items():
                usage[name].append(Usage.of(pid))
            if rng.random() < 0.03:
                with suppress(ProcessLookupError):
                    os.kill(fabric.describe()["ubfm"]["pid"], signal.SIGKILL)
                manager_kills += 1
            else:
                kill(slot := rng.randrange(SURVIVORS, SLOTS))
                start(slot)

        totals = {
            "workers killed": sum(board.lives),
            "UBFMs killed": manager_kills,
            "checked visits": sum(board.visits),
            "visits cut short": sum(board.interruptions),
        }
    return totals, usage


def _work_in(environment, *arguments):
    os.environ.update(environment)
    work(*arguments)
