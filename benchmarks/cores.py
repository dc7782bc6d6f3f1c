"""Which core each side of a contender is pinned to."""

import os
from pathlib import Path


def pair() -> tuple[int, int]:
    """Return CPUs for the initiator and the target, on different physical cores if possible."""
    first, *others = sorted(os.sched_getaffinity(0))
    apart = [cpu for cpu in others if _core(cpu) != _core(first)]
    return first, (apart or others or [first])[0]


def pin(cpu: int | None) -> None:
    """Pin the calling thread, and so every thread that it starts later."""
    if cpu is not None:
        os.sched_setaffinity(0, {cpu})


def _core(cpu: int) -> str:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.read_text() if siblings.exists() else str(cpu)
