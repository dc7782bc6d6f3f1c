"""Servers that several rows share. They end when another family's start, or with the run."""

import atexit
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, TypeVar

_Kept = TypeVar("_Kept")
_stack = ExitStack()
_started: dict[tuple[str, Hashable], Any] = {}
atexit.register(_stack.close)


def once(family: str, name: Hashable, start: Callable[[ExitStack], _Kept]) -> _Kept:
    if any(other != family for other, _ in _started):
        _stack.close()
        _started.clear()
    if (family, name) not in _started:
        _started[family, name] = start(_stack)
    return _started[family, name]
