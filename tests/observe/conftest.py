from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import pytest
from support.cli import cli  # noqa: F401
from support.processes import Process
from support.watched import Program


@pytest.fixture
def program() -> Iterator[Any]:
    """Starts a `Program` in a process of its own, on `host` if one is given."""
    with ExitStack() as stack:

        def start(host: Any = None, **settings: Any) -> Any:
            process = stack.enter_context(Process())
            return (host.adopt(process) if host else process).make(Program, **settings)

        yield start
