"""torch.distributed.checkpoint's `save` from one process. Run alone, it prints one figure:

python -m benchmarks.contenders.checkpoints pool 268435456
"""

import itertools
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks import processes, timing
from benchmarks.contenders.pool import own_pool
from benchmarks.model import BenchmarkError, Contender, Sampler, Work

_MODULE = "benchmarks.contenders.checkpoints"
_TENSORS = 32
# Both sides keep two, so that each timed save also removes one.
_KEEP, _TIMED = 2, 4


def _form(target: str) -> Sampler:
    def sample(work: Work, peers: Path) -> float:
        return processes.run_for_figure([sys.executable, "-m", _MODULE, target, work.size])

    return sample


POOL = Contender("softub", {"unpinned": _form("pool")}, needs_peers=False)
TMPFS = Contender(
    "torch's writer on tmpfs",
    {"one thread": _form("tmpfs-1"), "two threads": _form("tmpfs-2")},
    needs_peers=False,
)


class _Folders:
    """What `Checkpoints` does, with torch's own writer and reader."""

    def __init__(self, root: str, threads: int) -> None:
        self._root, self._threads, self._last = root, threads, 0

    def writer(self, id: int) -> Any:
        from torch.distributed.checkpoint import FileSystemWriter

        self._last = id
        shutil.rmtree(f"{self._root}/{id - _KEEP - 1}", ignore_errors=True)
        return FileSystemWriter(f"{self._root}/{id}", sync_files=False, thread_count=self._threads)

    def reader(self) -> Any:
        from torch.distributed.checkpoint import FileSystemReader

        return FileSystemReader(f"{self._root}/{self._last}")


@contextmanager
def _series(target: str) -> Iterator[Any]:
    if target == "pool":
        from softub.torch import Checkpoints

        with own_pool("64GiB", 1) as pool:
            yield Checkpoints("bench", pool, keep=_KEEP)
    else:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
            yield _Folders(root, int(target.removeprefix("tmpfs-")))


def _measure(target: str, size: int) -> float:
    import torch
    from torch.distributed.checkpoint.state_dict_loader import load
    from torch.distributed.checkpoint.state_dict_saver import save

    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    state = {f"layer-{n}": torch.rand(size // _TENSORS // 4) for n in range(_TENSORS)}
    ids = itertools.count()
    with _series(target) as series:

        def loop(count: int) -> None:
            for number in itertools.islice(ids, count):
                # So that an earlier save cannot pass the check.
                for tensor in state.values():
                    tensor[0] = tensor[-1] = number
                save(state, storage_writer=series.writer(number))

        loop(_KEEP + 1)
        cost = timing.time_each(loop, _TIMED)
        loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        load(loaded, storage_reader=series.reader())
    if not all(torch.equal(loaded[name], state[name]) for name in state):
        raise BenchmarkError("the last save does not load as it was saved")
    return cost


if __name__ == "__main__":
    print(_measure(sys.argv[1], int(sys.argv[2])))
