"""Child processes that have a deadline and never outlive their parent."""

import contextlib
import ctypes
import os
import select
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from benchmarks import cores
from benchmarks.model import BenchmarkError

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT = 60.0
_GRACE = 3.0
_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)

Command = Sequence[str | int | Path]


def die_with_parent() -> None:
    """Have the kernel end this process if its parent is killed before it can clean up."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


class Child:
    """A process that is spoken to in lines. Leaving the `with` block ends its whole group."""

    def __init__(
        self, command: Command, *, env: Mapping[str, str] | None = None, cpu: int | None = None
    ) -> None:
        def prepare() -> None:
            die_with_parent()
            cores.pin(cpu)

        self._command = [str(word) for word in command]
        self._unread = b""
        # A file, since a pipe that nobody drains would stall a child that logs a lot.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                self._command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=ROOT,
                env={**os.environ, **(env or {})},
                start_new_session=True,
                preexec_fn=prepare,
            )
        except OSError as error:
            self._log.close()
            raise BenchmarkError(f"cannot start {self._command[0]}: {error.strerror}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # SIGTERM comes first so that mpirun can remove its ranks' shared-memory files.
        for signum in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signum)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE)
        for file in (self._process.stdin, self._process.stdout, self._log):
            assert file is not None
            file.close()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()

    def read_line(self, timeout: float = TIMEOUT) -> str:
        assert self._process.stdout is not None
        deadline = time.monotonic() + timeout
        while b"\n" not in self._unread:
            left = deadline - time.monotonic()
            if left <= 0 or not select.select([self._process.stdout], [], [], left)[0]:
                raise self.failure(f"gave no answer in {timeout:g} s")
            if not (chunk := self._process.stdout.read(4096)):
                raise self.failure("ended without an answer")
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode()

    def tell(self, line: str) -> None:
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(f"{line}\n".encode())
        except BrokenPipeError:
            raise self.failure("ended early") from None

    def ask(self, question: str) -> str:
        self.tell(question)
        return self.read_line()

    def finish(self, timeout: float = TIMEOUT) -> str:
        """Close the child's input, wait for it to succeed, and return the rest of its output."""
        try:
            self._unread += self._process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            raise self.failure(f"did not end in {timeout:g} s") from None
        if self._process.returncode != 0:
            raise self.failure(f"ended with status {self._process.returncode}")
        return self._unread.decode()

    def output(self) -> str:
        """Return the standard output that no `read_line` took, and then the error output."""
        log = os.pread(self._log.fileno(), 1 << 24, 0)
        return (self._unread + log).decode(errors="replace")

    def failure(self, what: str) -> BenchmarkError:
        """Return an error that quotes the child's last words."""
        last_words = self.output().splitlines()[-20:]
        return BenchmarkError("\n  ".join([f"`{shlex.join(self._command)}` {what}", *last_words]))


def run(command: Command, *, env: Mapping[str, str] | None = None, timeout: float = TIMEOUT) -> str:
    """Run a command to its end and return its output."""
    with Child(command, env=env) as child:
        return child.finish(timeout)


def run_for_figure(command: Command, *, env: Mapping[str, str] | None = None) -> float:
    """Run a command whose output ends with a number."""
    with Child(command, env=env) as child:
        try:
            return float(child.finish().split()[-1])
        except (IndexError, ValueError):
            raise child.failure("printed no figure") from None
