"""Processes that form torch.distributed groups through files, so that no store listens anywhere."""

import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import pytest
from support.processes import Process

WANTED = "SOFTUB_TEST_TORCH" in os.environ


def import_torch():
    """Skips the calling module unless it is wanted, which saves other runs the import."""
    if not WANTED:
        pytest.skip("needs torch; `make test-torch` runs it", allow_module_level=True)
    import torch

    dist = torch.distributed
    if not hasattr(dist, "all_gather_single"):  # before torch 2.13
        dist.all_gather_single = dist.all_gather_into_tensor
        dist.reduce_scatter_single = dist.reduce_scatter_tensor
    return torch


class Ranks:
    def __init__(self, processes):
        self.processes = list(processes)

    def __getitem__(self, rank):
        return self.processes[rank]

    def first(self, count):
        return Ranks(self.processes[:count])

    def start(self, function, *arguments, **options):
        for process in self.processes:
            process.start(function, *arguments, **options)

    def run(self, function, *arguments, **options):
        self.start(function, *arguments, **options)
        return self.results()

    def results(self):
        """All are collected before any failure is raised, so the processes stay usable."""
        results, failures = [], []
        for process in self.processes:
            try:
                results.append(process.result(110))
            except Exception as failure:
                failures.append(failure)
        if failures:
            raise failures[0]
        return results

    def begin(self, folder, timeout=60, **environment):
        settings = {name: value for name, value in os.environ.items() if "SOFTUB" in name}
        for rank, process in enumerate(self.processes):
            place = rank, len(self.processes)
            process.start(_begin, folder, *place, timeout, settings | environment)

    def end(self):
        self.run(_end)

    @contextmanager
    def group(self, timeout=60, **environment):
        """The default group, on "ub", with this process's SOFTUB variables and those given."""
        with tempfile.TemporaryDirectory() as folder:
            self.begin(folder, timeout, **environment)
            self.results()
            try:
                yield self
            finally:
                self.end()


@contextmanager
def started(count):
    with ExitStack() as stack:
        yield Ranks(stack.enter_context(Process()) for _ in range(count))


def _begin(folder, rank, size, timeout, environment):
    for name in [name for name in os.environ if "SOFTUB" in name and "TEST" not in name]:
        del os.environ[name]
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    import torch
    import torch.distributed as dist

    import softub.torch  # noqa: F401

    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(
        "ub", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )


def _end():
    dist = sys.modules["torch.distributed"]
    if dist.is_initialized():
        dist.destroy_process_group()
