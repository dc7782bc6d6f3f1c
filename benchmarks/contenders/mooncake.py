"""One program for Mooncake's engine: in the peers' interpreter over its TCP, or on softub's."""

import sys
from importlib import import_module
from itertools import repeat
from pathlib import Path
from typing import Any

from benchmarks import cores, peers, processes, timing
from benchmarks.model import BenchmarkError, Contender, Sampler, Work

_MODULE = "benchmarks.contenders.mooncake"
TUNED = {"MC_TCP_SLICE_SIZE": "4194304", "MC_TCP_ENABLE_CONNECTION_POOL": "1"}


def _form(settings: dict[str, str], placement: str, engine: str = "mooncake") -> Sampler:
    def sample(work: Work, directory: Path) -> float:
        assert work.op in ("write", "blocks")
        arguments = [placement, str(work.size), work.op]
        return processes.run_for_figure([*_program(engine, directory), *arguments], env=settings)

    return sample


def _program(engine: str, directory: Path) -> list[str | Path]:
    python = peers.python(directory) if engine == "mooncake" else [sys.executable]
    return [*python, "-m", _MODULE, engine]


TCP = Contender(
    "Mooncake TCP",
    {
        "defaults, pinned": _form({}, "pinned"),
        "defaults, unpinned": _form({}, "unpinned"),
        "tuned, pinned": _form(TUNED, "pinned"),
        "tuned, unpinned": _form(TUNED, "unpinned"),
    },
)
SOFTUB = Contender("softub", {"default": _form({}, "unpinned", "softub")}, needs_peers=False)


def open_engine(kind: str, host: str, buffer: memoryview, parts: list[tuple[int, int]]) -> Any:
    """Return an engine that has registered each offset and length of `buffer`."""
    module = import_module("mooncake.engine" if kind == "mooncake" else "softub.transfer")
    engine, base = module.TransferEngine(), timing.address_of(buffer)
    if engine.initialize(host, "P2PHANDSHAKE", "tcp", "") != 0:
        raise BenchmarkError(f"{kind} could not start")
    if any(engine.register_memory(base + offset, length) != 0 for offset, length in parts):
        raise BenchmarkError(f"{kind} could not register memory")
    return engine


def _open(kind: str, buffer: memoryview) -> tuple[Any, int]:
    """Return an engine with `buffer` registered, and the buffer's address."""
    return open_engine(kind, "127.0.0.1", buffer, [(0, len(buffer))]), timing.address_of(buffer)


def _serve(kind: str, size: int) -> None:
    buffer = timing.new_buffer(size)
    engine, address = _open(kind, buffer)
    print(f"127.0.0.1:{engine.get_rpc_port()} {address}", flush=True)
    for _ in sys.stdin:
        print(timing.checksum(buffer), flush=True)


def _measure(kind: str, size: int, op: str, pinned: bool) -> float:
    cpu, target_cpu = cores.pair() if pinned else (None, None)
    command = [*_program(kind, Path(sys.prefix)), "target", str(size), op]
    with processes.Child(command, cpu=target_cpu) as target:
        # The caller spins while it waits, and would starve an I/O thread on its own core.
        # So it gets one core to itself, and the threads of both engines share the other.
        cores.pin(target_cpu)
        source = timing.new_buffer(size)
        engine, address = _open(kind, source)
        cores.pin(cpu)
        name, remote_text = target.read_line().split()
        write, remote = engine.transfer_sync_write, int(remote_text)
        local: Any = address
        there: Any = remote
        length: Any = size
        if op == "blocks":
            offsets = timing.shuffled_blocks(size)
            write, length = engine.batch_transfer_sync_write, [timing.BLOCK] * len(offsets)
            local, there = [address + n for n in offsets], [remote + n for n in offsets]

        def loop(count: int) -> None:
            for _ in repeat(None, count):
                if write(name, local, there, length) != 0:
                    raise BenchmarkError(f"a write by {kind} failed")

        count = timing.warm_up(loop)
        timing.scramble(source)
        cost = timing.time_each(loop, count)
        timing.verify(source, int(target.ask("checksum")))
        return cost


if __name__ == "__main__":
    kind, role, size, op = sys.argv[1:]
    if role == "target":
        _serve(kind, int(size))
    else:
        print(_measure(kind, int(size), op, pinned=role == "pinned"))
