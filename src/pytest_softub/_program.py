"""A program that runs on softub, and can be made to fail."""

import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Any


class Program(subprocess.Popen[Any]):
    """A Popen that runs as under `softub run`, and starts with the rules `inject`.

    `env` adds to the environment, where Popen's would replace it.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        inject: str | None = None,
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        from softub._core import Settings, checked_rules, program_environment

        variables = {**os.environ, **(env or {})}
        variables |= program_environment(Settings(), base=variables)
        if inject is not None:
            variables["SOFTUB_INJECT"] = checked_rules(inject)
        super().__init__(command, env=variables, **options)

    def inject(self, rules: str, timeout: float | None = 30.0) -> None:
        """Give `rules` to all of its devices, waiting up to `timeout` seconds for the first."""
        import softub
        from softub._core import deadline_after, inject_into

        deadline = deadline_after(timeout, time.monotonic())
        while self.poll() is None:
            if inject_into(self.pid, rules):
                return
            if time.monotonic() >= deadline:
                raise softub.Timeout(
                    f"inject: process {self.pid} opened no device in {timeout:g} s; if it is a "
                    "script that starts the real program, have it use exec"
                )
            time.sleep(0.01)
        raise softub.Error(f"inject: the program has exited, with status {self.returncode}")
