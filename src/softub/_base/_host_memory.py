"""How much memory this process can still take.

Reserving shared memory does not fail when there is too little: it triggers the OOM killer.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# By controller name in /proc/self/cgroup: the mount, the limit, the use, and the statistics that
# count reclaimable cache. Version 2 has no name.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def available_memory(root: Path = Path("/")) -> int | None:
    """The free bytes under the tightest of the machine's and the cgroups' limits, if known."""
    return min(_allowances(root), default=None)


def _allowances(root: Path) -> Iterator[int]:
    machine_room = 1 << 64
    with suppress(OSError, KeyError):
        machine = _table(root / "proc/meminfo")
        machine_room = (machine["MemAvailable:"] + machine["SwapFree:"]) * 1024
        yield machine_room

    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller not in _CGROUPS:
                continue
            mount, limit, usage, cache = _CGROUPS[controller]
            own = Path(group.lstrip("/"))
            for ancestor in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / mount / ancestor
                # A level may be hidden from a container, or have "max" for its limit.
                with suppress(OSError, ValueError, KeyError):
                    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    # Reading the statistics takes the kernel longer than all the rest.
                    if room >= machine_room:
                        continue
                    statistics = _table(folder / "memory.stat")
                    yield max(0, room + sum(statistics[name] for name in cache))


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
