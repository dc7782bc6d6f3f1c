"""Puts native shortcuts in front of the methods whose cost is mostly that of calling Python."""

import inspect
from collections.abc import Callable

from softub._core import _native


def install(remote_segment: type[_native.Remote], jetty: type[_native.Jetty]) -> None:
    _native.install_shortcuts(remote_segment, jetty)


def builtin_doc(method: Callable[..., object]) -> str:
    """The docstring from which help() and inspect read a built-in method's signature."""
    parameters = inspect.signature(method).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return f"{method.__name__}(${str(bare)[1:]}\n--\n\n{inspect.getdoc(method)}"
