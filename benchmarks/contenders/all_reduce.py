"""All-reduce between two ranks through torch.distributed. Run alone, it prints one figure:

    python -m benchmarks.contenders.all_reduce ub 1048576 pinned

The process that is started is rank 0, and rank 1 is its child.
"""

import importlib.util
import sys
import tempfile
from itertools import repeat
from pathlib import Path

from benchmarks import cores, processes, timing
from benchmarks.model import BenchmarkError, Contender, Sampler, Work

_MODULE = "benchmarks.contenders.all_reduce"
HAS_TORCH = importlib.util.find_spec("torch") is not None


def _form(backend: str, placement: str, **env: str) -> Sampler:
    def sample(work: Work, peers: Path) -> float:
        command = [sys.executable, "-m", _MODULE, backend, str(work.size), placement]
        # As torchrun sets it.
        return processes.run_for_figure(command, env={"OMP_NUM_THREADS": "1", **env})

    return sample


DIRECT, WIRE = (
    Contender("softub", {"pinned": _form("ub", "pinned", SOFTUB_PATH=path)}, needs_peers=False)
    for path in ("direct", "wire")
)
GLOO = Contender(
    "gloo",
    {how: _form("gloo", how, GLOO_SOCKET_IFNAME="lo") for how in ("pinned", "unpinned")},
    needs_peers=False,
)


def _rank(rank: int, backend: str, size: int, folder: str) -> float:
    import torch
    import torch.distributed as dist

    if backend == "ub":
        import softub.torch  # noqa: F401

    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    data = torch.zeros(size // 4, dtype=torch.float32)
    noise = [torch.rand(len(data), generator=torch.manual_seed(seed)) for seed in range(2)]

    def timed(count: int) -> float:
        def loop(count: int) -> None:
            for _ in repeat(None, count):
                dist.all_reduce(data)

        return timing.time_each(loop, count)

    timed(3)
    # The ranks' clocks differ, and they must make the same number of calls.
    count = torch.tensor([max(3, round(timing.SAMPLE_SECONDS / timed(3)))])
    dist.broadcast(count, 0)
    cost = timed(int(count))

    # Repeated sums of anything but zeros would overflow, so one more call is the check.
    dist.all_reduce(data.copy_(noise[rank]))
    if not torch.equal(data, noise[0] + noise[1]):
        raise BenchmarkError(f"rank {rank} has a wrong sum")
    dist.destroy_process_group()
    return cost


def _main(backend: str, size: str, placement: str, folder: str | None = None) -> None:
    if folder is not None:
        _rank(1, backend, int(size), folder)
        return
    cpu, other = cores.pair() if placement == "pinned" else (None, None)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", _MODULE, backend, size, placement, folder]
        with processes.Child(command, cpu=other) as child:
            cores.pin(cpu)
            cost = _rank(0, backend, int(size), folder)
            child.finish()
    print(cost)


if __name__ == "__main__":
    _main(*sys.argv[1:])
