"""Mooncake's transfer engine over TCP. The program runs in the peers' interpreter."""

import ctypes
import sys
from itertools import repeat
from pathlib import Path
from typing import Any

from benchmarks import cores, peers, processes, timing
from benchmarks.model import BenchmarkError, Contender, Sampler, Work

_MODULE = "benchmarks.contenders.mooncake"
_TUNED = {"MC_TCP_SLICE_SIZE": "4194304", "MC_TCP_ENABLE_CONNECTION_POOL": "1"}


def _form(settings: dict[str, str], placement: str) -> Sampler:
    def sample(work: Work, directory: Path) -> float:
        assert work.op == "write"
        command = [*peers.python(directory), "-m", _MODULE, placement, str(work.size)]
        return processes.run_for_figure(command, env=settings)

    return sample


TCP = Contender(
    "Mooncake TCP",
    {
        "defaults, pinned": _form({}, "pinned"),
        "defaults, unpinned": _form({}, "unpinned"),
        "tuned, pinned": _form(_TUNED, "pinned"),
        "tuned, unpinned": _form(_TUNED, "unpinned"),
    },
)


def _open(buffer: memoryview) -> tuple[Any, int]:
    """Return an engine with `buffer` registered, and the buffer's address."""
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    if engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") != 0:
        raise BenchmarkError("Mooncake could not start")
    if engine.register_memory(address, len(buffer)) != 0:
        raise BenchmarkError("Mooncake could not register memory")
    return engine, address


def _serve(size: int) -> None:
    buffer = timing.new_buffer(size)
    engine, address = _open(buffer)
    print(f"127.0.0.1:{engine.get_rpc_port()} {address}", flush=True)
    for _ in sys.stdin:
        print(timing.checksum(buffer), flush=True)


def _measure(size: int, pinned: bool) -> float:
    cpu, target_cpu = cores.pair() if pinned else (None, None)
    command = [*peers.python(Path(sys.prefix)), "-m", _MODULE, "target", str(size)]
    with processes.Child(command, cpu=target_cpu) as target:
        # The caller spins while it waits, and would starve an I/O thread on its own core.
        # So it gets one core to itself, and the threads of both engines share the other.
        cores.pin(target_cpu)
        source = timing.new_buffer(size)
        engine, address = _open(source)
        cores.pin(cpu)
        name, remote_text = target.read_line().split()
        write, remote = engine.transfer_sync_write, int(remote_text)

        def loop(count: int) -> None:
            for _ in repeat(None, count):
                if write(name, address, remote, size) != 0:
                    raise BenchmarkError("a Mooncake write failed")

        count = timing.warm_up(loop)
        timing.scramble(source)
        cost = timing.time_each(loop, count)
        timing.verify(source, int(target.ask("checksum")))
        return cost


if __name__ == "__main__":
    if sys.argv[1] == "target":
        _serve(int(sys.argv[2]))
    else:
        print(_measure(int(sys.argv[2]), pinned=sys.argv[1] == "pinned"))
