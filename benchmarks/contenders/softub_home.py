"""softub's Home: a process that lends a segment and then sleeps, blocked on its input."""

import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping

from benchmarks import timing
from benchmarks.processes import Child, Command, run


class Home:
    """The initiator's handle on that process."""

    def __init__(self, child: Child) -> None:
        self._child = child
        self.ticket = child.read_line()

    def checksum(self) -> int:
        """Read the segment at the Home, so that the check does not rely on softub."""
        return int(self._child.ask("checksum"))

    def cpu_seconds(self) -> float:
        return float(self._child.ask("cpu"))


@contextlib.contextmanager
def start(
    path: str, size: int, faults: str | None, cpu: int | None, env: Mapping[str, str] | None = None
) -> Iterator[Home]:
    """Start a Home with a zeroed segment of `size` bytes, pinned from its first instruction."""
    command: Command = [sys.executable, "-m", __name__, path, size, faults or ""]
    with Child(command, cpu=cpu, env=env) as child:
        yield Home(child)
        child.finish()


@contextlib.contextmanager
def new_key() -> Iterator[str]:
    """The path of a key file, for a Home and its initiators."""
    with tempfile.TemporaryDirectory() as folder:
        run([sys.executable, "-m", "softub", "keygen", f"{folder}/key"])
        yield f"{folder}/key"


def _serve(path: str, size: int, faults: str | None) -> None:
    import softub

    with softub.open(path=path, faults=faults) as device:
        segment = device.alloc(size)
        segment.buffer[:size] = bytes(size)  # Touches every page.
        print(str(segment.grant()), flush=True)
        for question in sys.stdin:
            if question == "cpu\n":
                print(time.process_time(), flush=True)
            else:
                print(timing.checksum(segment.buffer[:size]), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]), sys.argv[3] or None)
