"""A lender's reserve of descriptors and mappings. Each replica takes one of both.

With none left it could not reach the directory, and so could never free anything.
"""

import os
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path

# For the directory, moves, and a connection from each borrower on this host.
_MAX_RESERVE = 1024
# For libraries, the stacks of threads, and the rings of those borrowers.
_RESERVED_MAPPINGS = 8192


def shortage(replicas: int) -> str:
    """Why a lender that has this many replicas can take no other, or nothing if it can."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    # The kernel gives the lowest number that is free, so the highest are never a replica's.
    lowest = limit
    with suppress(OSError):
        os.close(lowest := os.eventfd(0, os.EFD_CLOEXEC))
    if lowest >= limit - min(limit // 3, _MAX_RESERVE):
        cause = f"descriptors; raise its hard limit of {limit:,} (`ulimit -Hn`, LimitNOFILE)"
    elif replicas >= _max_mappings() - _RESERVED_MAPPINGS:
        cause = f"mappings; raise vm.max_map_count from {_max_mappings():,} and restart it"
    else:
        return ""
    return f"it takes no more stripes, since it is out of {cause}, or use fewer, larger regions"


@cache
def _max_mappings() -> int:
    with suppress(OSError):
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    return 65_530
