"""Running the `softub` command."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

DEADLINE = 60


class Cli:
    """Runs the real command. Whatever a test leaves running is killed after it."""

    def __init__(self, folder: Path) -> None:
        self.command = [sys.executable, "-m", "softub"]
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("SOFTUB_")}
        self.env["SOFTUB_LOG_DIR"] = os.environ["SOFTUB_LOG_DIR"]
        self.started: list[subprocess.Popen[str]] = []
        self._folder = folder

    def start(
        self, *args: object, inside: Sequence[str] = (), **options: Any
    ) -> subprocess.Popen[str]:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [*inside, *self.command, *map(str, args)],
            env=self.env,
            text=True,
            process_group=0,
            # A shell starts background jobs, perhaps this one, with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **pipes | options,
        )
        self.started.append(process)
        return process

    def output(self, *args: object, stdin: str = "", **options: Any) -> str:
        process = self.start(*args, **options)
        out, errors = process.communicate(stdin, DEADLINE)
        assert (process.returncode, errors) == (0, "")
        return out

    def failure(self, *args: object, status: int = 1, **options: Any) -> str:
        return self.last_words(self.start(*args, **options), status)

    def last_words(self, process: subprocess.Popen[str], status: int = 1) -> str:
        """The one line with which `process` fails."""
        _, errors = process.communicate(timeout=DEADLINE)
        assert process.returncode == status, errors
        assert errors.startswith("softub: "), errors
        assert errors.count("\n") == 1, errors
        return errors

    def sabotage(self, code: str) -> None:
        """Run `code` at the start of every Python process, to break the device under a check."""
        (self._folder / "sitecustomize.py").write_text(f"import softub\n{code}\n")
        self.env["PYTHONPATH"] = str(self._folder)

    def child_of(self, process: subprocess.Popen[str]) -> int:
        """Wait until `process` has started its peer."""
        deadline = time.monotonic() + DEADLINE
        while process.poll() is None and time.monotonic() < deadline:
            for folder in Path("/proc").glob("[0-9]*"):
                with suppress(OSError):
                    is_child = f"\nPPid:\t{process.pid}\n" in (folder / "status").read_text()
                    if is_child and "softub.cli" in (folder / "cmdline").read_text():
                        return int(folder.name)
            time.sleep(0.01)
        raise AssertionError("no child appeared")

    def ends(self, pid: int) -> bool:
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            try:
                if "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text():
                    return True
            except OSError:
                return True
            time.sleep(0.01)
        return False


@pytest.fixture
def cli(tmp_path: Path) -> Iterator[Cli]:
    runner = Cli(tmp_path)
    yield runner
    for process in runner.started:
        with process:
            process.kill()
