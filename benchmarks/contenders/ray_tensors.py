"""A tensor from one Ray actor to another. Each line of input names a transport and a size."""

import importlib.util
import os
import sys
import tempfile
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path

from benchmarks import kept, processes, timing
from benchmarks.model import MIB, BenchmarkError, Contender, Work

_MODULE = "benchmarks.contenders.ray_tensors"
AVAILABLE = all(map(importlib.util.find_spec, ("ray", "torch")))


def _start(stack: ExitStack) -> processes.Child:
    home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    # Without this file Ray asks the clouds' metadata servers where it runs.
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    env = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return stack.enter_context(processes.Child([sys.executable, "-m", _MODULE], env=env))


def _contender(name: str, method: str) -> Contender:
    def sample(work: Work, peers: Path) -> float:
        return float(kept.once("ray", None, _start).ask(f"{method} {work.size}"))

    return Contender(name, {"unpinned": sample}, needs_peers=False)


SOFTUB, OBJECT_STORE = _contender("softub", "direct"), _contender("Ray's object store", "stored")


def _main() -> None:
    import ray
    import torch

    import softub.connectors.ray  # noqa: F401

    @ray.remote(num_cpus=0)
    class Actor:
        def renew(self, size: int) -> int:
            self.tensor = torch.frombuffer(timing.new_buffer(size), dtype=torch.uint8).clone()
            return self.checksum(self.tensor)

        @ray.method(tensor_transport="softub")
        def direct(self) -> torch.Tensor:
            return self.tensor

        def stored(self) -> torch.Tensor:
            return self.tensor

        def take(self, tensor: torch.Tensor) -> None:
            self.tensor = tensor

        def checksum(self, tensor: torch.Tensor | None = None) -> int:
            return timing.checksum((self.tensor if tensor is None else tensor).numpy())

    ray.init(
        address="local",
        num_cpus=0,
        num_gpus=0,
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=1024 * MIB,
        _temp_dir=os.environ["HOME"],
    )
    source, sink = Actor.remote(), Actor.remote()
    for method, size in map(str.split, sys.stdin):

        def loop(count: int, method: str = method) -> None:
            for _ in repeat(None, count):
                ray.get(sink.take.remote(getattr(source, method).remote()))

        ray.get(source.renew.remote(int(size)))
        count = timing.warm_up(loop)
        expected = ray.get(source.renew.remote(int(size)))
        cost = timing.time_each(loop, count)
        if ray.get(sink.checksum.remote()) != expected:
            raise BenchmarkError("the actors do not hold the same bytes")
        print(cost, flush=True)


if __name__ == "__main__":
    _main()
