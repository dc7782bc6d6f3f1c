"""Calling the methods of an object in a child process, one line of JSON each way."""

import faulthandler
import json
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from benchmarks.model import BenchmarkError
from benchmarks.processes import Child, Command


class Callee:
    """A module that runs `serve`. If it has ended or hung, the next call starts it again."""

    def __init__(
        self,
        module: str,
        settings: Mapping[str, Any],
        *,
        prefix: Command = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._command = [*prefix, sys.executable, "-m", module, json.dumps(settings)]
        self._env = env
        self._stack = ExitStack()
        self._child: Child | None = None

    def call(self, method: str, /, **arguments: Any) -> Any:
        self._child = self._child or self._stack.enter_context(Child(self._command, env=self._env))
        try:
            answer = json.loads(self._child.ask(json.dumps([method, arguments])))
        except (BenchmarkError, ValueError) as error:
            self.close()
            raise BenchmarkError(str(error)) from None
        if "error" in answer:
            error = self._child.failure(f"raised:\n{answer['error']}")
            if not answer["usable"]:
                self.close()
            raise error
        return answer["value"]

    def close(self) -> None:
        self._child = None
        self._stack.close()


def serve(factory: Callable[..., Any], is_usable: Callable[[], bool]) -> None:
    """Answer calls on `factory(**settings)`. `is_usable` is asked after one has failed."""
    faulthandler.enable()
    answers, sys.stdout = sys.stdout, sys.stderr
    served = factory(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            answer = {"value": getattr(served, method)(**arguments)}
        except Exception:
            answer = {"error": traceback.format_exc(-4).rstrip(), "usable": is_usable()}
        print(json.dumps(answer), file=answers, flush=True)
