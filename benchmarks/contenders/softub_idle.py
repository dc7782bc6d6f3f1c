"""What devices cost once they are left alone. Run alone, it prints the share of one core."""

import contextlib
import sys
import time
from pathlib import Path

from benchmarks import processes, timing
from benchmarks.contenders import softub_home
from benchmarks.model import MIB, Contender, Work

SECONDS = 2.0


def _sample(work: Work, peers: Path) -> float:
    return processes.run_for_figure([sys.executable, "-m", __name__])


IDLE = Contender("softub", {"unpinned": _sample}, needs_peers=False)


def _measure() -> float:
    with contextlib.ExitStack() as stack:
        # The Homes start first, while this process has no thread to confuse a fork.
        homes = {
            path: stack.enter_context(softub_home.start(path, MIB, None, None))
            for path in ("direct", "wire")
        }
        import softub

        source = timing.new_buffer(MIB)
        remotes = []  # Held, so that the connections stay open while they are idle.
        for path, home in homes.items():
            device = stack.enter_context(softub.open(path=path))
            remotes.append(device.import_segment(home.ticket))
            remotes[-1].fetch_add(0, 1)
            remotes[-1].write(source, 0)
            timing.verify(source, home.checksum())

        clocks = [time.process_time, *(home.cpu_seconds for home in homes.values())]
        start = time.monotonic()
        before = [clock() for clock in clocks]
        time.sleep(SECONDS)
        busiest = max(clock() - then for clock, then in zip(clocks, before, strict=True))
        return busiest / (time.monotonic() - start)


if __name__ == "__main__":
    print(f"{_measure():.6f}")
