"""Writes to another process's heap from C: the programs in `programs`, compiled when first run."""

import functools
from pathlib import Path

from benchmarks import cores, liburma, processes, timing
from benchmarks.model import Contender, Work

_SOURCES = processes.ROOT / "benchmarks" / "programs"
_BUILD = processes.ROOT / "build" / "benchmarks"


def _urma(work: Work, peers: Path) -> float:
    program = build("urma_write", *liburma.compiler_flags())
    return processes.run_for_figure([program, *_arguments(work)], env=liburma.environment())


def _system_call(work: Work, peers: Path) -> float:
    return processes.run_for_figure([build("process_vm_write"), *_arguments(work)])


URMA = Contender("softub", {"pinned": _urma}, needs_peers=False)
SYSTEM_CALL = Contender("process_vm_writev", {"pinned": _system_call}, needs_peers=False)


def _arguments(work: Work) -> processes.Command:
    return [work.size, str(timing.SAMPLE_SECONDS), *cores.pair()]


@functools.cache
def build(name: str, *flags: str) -> Path:
    """Compile one file of `programs`."""
    _BUILD.mkdir(parents=True, exist_ok=True)
    program = _BUILD / name
    processes.run(["cc", "-O2", "-D_GNU_SOURCE", _SOURCES / f"{name}.c", "-o", program, *flags])
    return program
