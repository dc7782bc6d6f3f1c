"""Collectives through torch.distributed. Run alone, it prints the seconds that a call takes:

    python -m benchmarks.contenders.collectives ub all-reduce 1048576 2 pinned

The process that is started is rank 0, and it forks the others. Any further arguments are hosts, as
PID:ADDRESS, each of which gets an equal run of ranks.
"""

import importlib.util
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from benchmarks import cores, hosts, namespace, processes, timing
from benchmarks.contenders import softub_home
from benchmarks.model import BenchmarkError, Contender, Work

_MODULE = "benchmarks.contenders.collectives"
HAS_TORCH = importlib.util.find_spec("torch") is not None


@dataclass(frozen=True)
class Setting:
    """What softub and gloo both meet."""

    ranks: int = 2
    two_hosts: bool = False
    """Joined by a veth. Only softub takes a key."""
    busy: bool = False
    """A process spins on each core."""


def softub(setting: Setting, **env: str) -> Contender:
    return _contender("softub", "ub", setting, env)


def gloo(setting: Setting) -> Contender:
    link = "eth0" if setting.two_hosts else "lo"
    return _contender("gloo", "gloo", setting, {"GLOO_SOCKET_IFNAME": link})


def _contender(name: str, backend: str, setting: Setting, env: dict[str, str]) -> Contender:
    def sample(placement: str, work: Work, peers: Path) -> float:
        command = [sys.executable, "-m", _MODULE, backend, work.op, str(work.size)]
        command += [str(setting.ranks), placement]
        # As torchrun sets it.
        settings = {"OMP_NUM_THREADS": "1", **env}
        with ExitStack() as stack:
            if setting.two_hosts:
                command += [f"{host.pid}:{host.address}" for host in hosts.veth(stack)]
                settings["SOFTUB_KEY"] = stack.enter_context(softub_home.new_key())
            for cpu in os.sched_getaffinity(0) if setting.busy else ():
                stack.enter_context(processes.Child(["sh", "-c", "while :; do :; done"], cpu=cpu))
            return processes.run_for_figure(command, env=settings)

    placements = ("pinned", "unpinned") if setting.ranks == 2 else ("unpinned",)
    return Contender(name, {how: partial(sample, how) for how in placements}, needs_peers=False)


DIRECT, WIRE = (softub(Setting(), SOFTUB_PATH=path) for path in ("direct", "wire"))
GLOO = gloo(Setting())


def _call(op: str, rank: int, ranks: int, data: Any) -> tuple[Callable[[], object], Any]:
    """The call, and the tensor that has its result. `data` is the whole buffer."""
    import torch.distributed as dist

    out = data.clone()
    part = out[: len(data) // ranks]
    if op == "send":

        def there_and_back() -> None:
            for turn in (0, 1):
                if rank % 2 == turn:
                    dist.send(data, rank ^ 1)
                else:
                    dist.recv(out, rank ^ 1)

        return there_and_back, out
    return {
        "all-reduce": (partial(dist.all_reduce, data), data),
        "all-gather": (partial(dist.all_gather_single, out, data[: len(part)]), out),
        "reduce-scatter": (partial(dist.reduce_scatter_single, part, data), part),
        "all-to-all": (partial(dist.all_to_all_single, out, data), out),
        "broadcast": (partial(dist.broadcast, data, 0), data),
        "barrier": (dist.barrier, data),
    }[op]


def _expected(op: str, rank: int, ranks: int, data_of: Callable[[int], Any]) -> Any:
    import torch

    everyone = map(data_of, range(ranks))
    match op:
        case "all-reduce":
            return sum(everyone)
        case "reduce-scatter":
            return sum(data.chunk(ranks)[rank] for data in everyone)
        case "all-gather" | "all-to-all":
            which = rank if op == "all-to-all" else 0
            return torch.cat([data.chunk(ranks)[which].clone() for data in everyone])
        case _:
            return data_of({"broadcast": 0, "send": rank ^ 1, "barrier": rank}[op])


def _rank(rank: int, folder: str, arguments: list[str]) -> float:
    import torch
    import torch.distributed as dist

    backend, op, size, count_of_ranks, placement, *places = arguments
    ranks, length = int(count_of_ranks), int(size) // 4
    processes.die_with_parent()
    cores.pin(cores.pair()[rank % 2] if placement == "pinned" else None)
    if places:
        pid, os.environ["SOFTUB_ADDRESS"] = places[rank * len(places) // ranks].split(":")
        namespace.move_to(int(pid))
    if backend == "ub":
        import softub.torch  # noqa: F401

    def data_of(owner: int) -> Any:
        """Whole numbers, whose sum is the same in any order."""
        return torch.randint(1 << 16, [length], generator=torch.manual_seed(owner)).float()

    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    data = torch.zeros(length)
    call, result = _call(op, rank, ranks, data)

    def loop(count: int) -> None:
        for _ in repeat(None, count):
            call()
        # A rank that only sends may be done before its data have arrived.
        dist.barrier()

    loop(3)
    # The ranks' clocks differ, and they must make the same number of calls.
    count = torch.tensor([max(3, round(timing.SAMPLE_SECONDS / timing.time_each(loop, 3)))])
    dist.broadcast(count, 0)
    cost = timing.time_each(loop, int(count))

    # Repeated sums of anything but zeros would overflow, so one more call is the check.
    data.copy_(data_of(rank))
    loop(1)
    if not torch.equal(result, _expected(op, rank, ranks, data_of)):
        raise BenchmarkError(f"rank {rank} has a wrong result")
    dist.destroy_process_group()
    return cost / 2 if op == "send" else cost


def _main(arguments: list[str]) -> None:
    import torch.distributed  # noqa: F401

    with tempfile.TemporaryDirectory() as folder:
        others = [
            multiprocessing.get_context("fork").Process(
                target=_rank, args=(rank, folder, arguments), daemon=True
            )
            for rank in range(1, int(arguments[3]))
        ]
        for other in others:
            other.start()
        cost = _rank(0, folder, arguments)
        for other in others:
            other.join()
            if other.exitcode != 0:
                raise BenchmarkError(f"a rank ended with status {other.exitcode}")
    print(cost)


if __name__ == "__main__":
    _main(sys.argv[1:])
