"""What a live 16-host Clos costs. Run alone, it prints the seconds to start or the idle share."""

import sys
import time
from pathlib import Path

from benchmarks import processes, timing
from benchmarks.model import MIB, Contender, Work

TOPOLOGY = "clos:hosts=16,leaves=4,spines=2"
# On different leaves, so that a packet crosses three switches.
ENDS = "host0", "host15"
IDLE_SECONDS = 6.0
_MODULE = "benchmarks.contenders.softub_fabric"


def _sample(work: Work, peers: Path) -> float:
    return processes.run_for_figure([sys.executable, "-m", _MODULE, work.op])


FABRIC = Contender("softub", {"unpinned": _sample}, needs_peers=False)


def _cpu_seconds(pid: str = "self") -> float:
    """Of every thread of a process and its descendants."""
    total = 0.0
    for task in Path(f"/proc/{pid}/task").iterdir():
        total += int((task / "schedstat").read_text().split()[0]) / 1e9
        total += sum(map(_cpu_seconds, (task / "children").read_text().split()))
    return total


def _measure(op: str) -> float:
    began = time.monotonic()
    import softub.fabric

    with softub.fabric.start(TOPOLOGY) as fabric:
        started = time.monotonic() - began
        devices = [fabric.open(f"host{number}") for number in range(16)]
        segment, source = devices[-1].alloc(MIB), timing.new_buffer(MIB)
        remotes = [device.import_segment(segment.grant()) for device in devices[:-1]]
        for remote in remotes:
            remote.write(source)
        timing.verify(source, timing.checksum(segment.buffer))
        if op == "start":
            return started

        began, before = time.monotonic(), _cpu_seconds()
        time.sleep(IDLE_SECONDS)
        return (_cpu_seconds() - before) / (time.monotonic() - began)


if __name__ == "__main__":
    print(f"{_measure(sys.argv[1]):.6f}")
