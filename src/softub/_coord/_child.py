"""Starting a Python process, daemon or not, and hearing that it is ready or why it is not.

The child's standard input is a socket. The parent sends arguments on it, so that no secret is on a
command line, and the child's first message is its answer. native/abi/obmm/start.c does the same.
"""

import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from softub._base import Error
from softub._coord._connection import Connection, Disconnected
from softub._coord._envelope import Message, checked
from softub._coord._parent import CHILD


class Child(Connection):
    """Runs `module`, which uses `parent`. It imports while the caller prepares its arguments.

    words: for `ps` to show. options: those of subprocess.Popen.
    """

    def __init__(self, name: str, module: str, *words: str, **options: Any) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                # -P keeps files in the working directory from shadowing modules.
                command = [sys.executable, "-P", "-m", module, *words]
                self.process: subprocess.Popen[bytes] = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, **options
                )
            except BaseException:
                ours.close()
                raise
        super().__init__(ours, CHILD, name)

    def start(self, arguments: Mapping[str, Any], timeout: float | None = None) -> Message:
        """Return the child's answer once it is ready, or raise what stopped it.

        A child whose stderr is a pipe must be one that becomes a daemon, and lets go of that.
        """
        with suppress(Disconnected):  # it may have said why
            self.send(arguments)
        stderr = self._wait(self._read_stderr, timeout) if self.process.stderr else b""
        try:
            answer = self.receive(timeout)
        except Disconnected:
            trace = stderr.decode(errors="replace")[-2000:] or "see its stderr or its log"
            raise Error(f"{self.peer} died at its start: {trace}") from None
        return checked(answer)

    def _read_stderr(self, timeout: float) -> bytes | None:
        try:
            return self.process.communicate(timeout=timeout)[1]
        except subprocess.TimeoutExpired:
            return None

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def kill(self) -> None:
        """It also ends a child that is stopped."""
        with self.process:
            self.process.kill()
        self.close()
