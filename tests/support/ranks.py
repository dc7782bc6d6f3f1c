"""Groups whose ranks are processes."""

import time
from pathlib import Path

from support.processes import MAX_WAIT, wait_until

import softub
from softub.collectives import Group


class FolderStore:
    def __init__(self, folder):
        self._folder = Path(folder)

    def set(self, key, value):
        path = self._folder / key.replace("/", "-")
        path.with_suffix(".new").write_bytes(value)
        path.with_suffix(".new").rename(path)

    def get(self, key):
        path = self._folder / key.replace("/", "-")
        wait_until(path.exists)
        return path.read_bytes()


class Ranks:
    """Processes that each keep a group. Functions that they run take it as their first argument."""

    def __init__(self, processes, folder):
        self.processes = processes
        self._store = FolderStore(folder)

    def join(self, device=None, **options):
        """`device` is the arguments of softub.open, or a list with those of each rank."""
        size = len(self.processes)
        options = {"name": str(time.monotonic_ns()), "timeout": MAX_WAIT / 2, **options}
        for rank, process in enumerate(self.processes):
            settings = device[rank] if isinstance(device, list) else device or {}
            process.start(_join, settings, rank, size, self._store, options)
        for process in self.processes:
            process.result()
        return self

    def start(self, function, *args, on=None):
        for rank in range(len(self.processes)) if on is None else on:
            self.processes[rank].start(_call, function, args)

    def run(self, function, *args):
        self.start(function, *args)
        return [process.result() for process in self.processes]


_joined = {}


def device():
    """In a rank's process, the device of its group."""
    return _joined["device"]


def _join(settings, rank, size, store, options):
    if _joined:
        _joined.pop("device").close()
    _joined["device"] = softub.open(**{"timeout": MAX_WAIT / 2, **settings})
    _joined["group"] = Group(_joined["device"], rank, size, store, **options)


def _call(function, args):
    return function(_joined["group"], *args)
