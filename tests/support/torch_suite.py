"""Runs the CPU tests of PyTorch's own distributed_test.py on "ub", and on gloo those that fail.

    python tests/support/torch_suite.py [PATTERN]

It prints JSON. Each test's ranks are forked from this process, which has imported everything.
"""

import gc
import inspect
import json
import os
import re
import signal
import sys
import tempfile
import time
import traceback
import types
import unittest
from datetime import timedelta
from pathlib import Path

RANKS, AT_ONCE, TIMEOUT = 3, 3, 120
# The suite picks its tests as it is imported. It is to pick all that it would for gloo.
os.environ.update(
    BACKEND="gloo", WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
)
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch._dynamo  # noqa: E402, F401
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed, common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

import softub.torch  # noqa: E402, F401

SKIPS = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}
SKIPPED = common_distributed.TEST_SKIPS["generic"].exit_code


class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    world_size = RANKS

    def _barrier(self, wait_for=None, timeout=None):
        """Its own 10 s can run out on a busy machine."""
        super()._barrier(wait_for, TIMEOUT)


def wrapper_of(test, decorator):
    while test is not None and not re.match(decorator, test.__code__.co_qualname):
        test = getattr(test, "__wrapped__", None)
    return test


def needs_gpu(test):
    wrapper = wrapper_of(test, "skip_if_(no|lt_x)_gpu")
    return wrapper and not inspect.getclosurevars(wrapper).nonlocals.get("allow_cpu")


def names(pattern):
    for name in unittest.defaultTestLoader.getTestCaseNames(Case):
        test = getattr(Case, name)
        skipped = getattr(test, "__unittest_skip__", False) or needs_gpu(test)
        if re.search(pattern, name) and not skipped:
            yield name


def be_rank(name, backend, rank, folder):
    os.environ.update(BACKEND=backend, TEMP_DIR=folder, INIT_METHOD=f"file://{folder}/other")
    if wrapper_of(getattr(Case, name), "skip_if_small_worldsize"):
        os.environ["WORLD_SIZE"] = "8"  # they ask for so many, and use three
    suite.INIT_METHOD = os.environ["INIT_METHOD"]
    # These go by the name only to build a model for the CPU, on the default group.
    suite.BACKEND = "gloo" if name.startswith("test_accumulate_gradients") else backend
    case = Case(name)
    case.rank, case.file_name = rank, f"{folder}/store"
    dist.init_process_group(
        backend, case.init_method, timedelta(seconds=TIMEOUT / 2), world_size=RANKS, rank=rank
    )
    case._barrier()
    common_utils.set_rng_seed(1234)
    getattr(case, name)()
    case._barrier()
    dist.destroy_process_group()


def fork_rank(name, backend, rank, folder):
    if pid := os.fork():
        return pid
    status = 1
    try:
        output = os.open(f"{folder}/output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        signal.alarm(TIMEOUT)
        be_rank(name, backend, rank, folder)
        status = 0
    except unittest.SkipTest:
        status = SKIPPED
    except SystemExit as exit:
        status = exit.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


class Run:
    def __init__(self, name, backend):
        self.name, self.began, self.statuses = name, time.monotonic(), []
        self.folder = tempfile.TemporaryDirectory()
        for part in ("barrier", "test_dir"):
            Path(self.folder.name, part).mkdir()
        self.pids = {fork_rank(name, backend, rank, self.folder.name) for rank in range(RANKS)}

    def ended(self, pid, status):
        self.pids.remove(pid)
        self.statuses.append(status)
        for other in self.pids if status else ():
            os.kill(other, signal.SIGKILL)

    def outcome(self):
        status = next(filter(None, self.statuses), 0)
        with self.folder as folder:
            output = Path(folder, "output").read_text(errors="replace")
        verdict = "skipped" if status in SKIPS else "failed" if status else "passed"
        return {
            "verdict": verdict,
            "seconds": round(time.monotonic() - self.began, 1),
            "output": f"exit status {status}\n{output[-3000:]}" if verdict == "failed" else "",
        }


def run_all(tests, backend):
    waiting, running, outcomes = list(tests), [], {}
    while waiting or running:
        if waiting and len(running) < AT_ONCE:
            running.append(Run(waiting.pop(), backend))
            continue
        pid, status = os.wait()
        (run,) = [each for each in running if pid in each.pids]
        run.ended(pid, os.waitstatus_to_exitcode(status))
        if not run.pids:
            running.remove(run)
            outcomes[run.name] = run.outcome()
    return outcomes


def nap(seconds):
    """The suite's barrier looks at its files every 0.1 s, which would be most of a test's time."""
    time.sleep(0.01 if seconds == 0.1 else seconds)


def main(pattern=""):
    suite.time = types.SimpleNamespace(**vars(time) | {"sleep": nap})
    for profiled in (
        suite.PROFILING_SUPPORTED_BACKENDS,
        suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS,
    ):
        profiled.append("ub")
    for feature in ("ddp", "subgroup"):
        common_distributed.DistTestCases.backend_feature[feature].add("ub")
    # Or each child's first collection would copy the pages of every object.
    gc.freeze()
    ours = run_all(names(pattern), "ub")
    failed = [name for name, outcome in ours.items() if outcome["verdict"] != "passed"]
    json.dump({"ub": ours, "gloo": run_all(failed, "gloo")}, sys.stdout, indent=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
