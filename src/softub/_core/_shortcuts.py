"""The docstrings of the native shortcuts, which native/bindings/shortcuts.cpp asks for."""

import inspect
from collections.abc import Callable


def builtin_doc(method: Callable[..., object]) -> str:
    """The docstring from which help() and inspect read a built-in method's signature."""
    parameters = inspect.signature(method).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return f"{method.__name__}(${str(bare)[1:]}\n--\n\n{inspect.getdoc(method)}"
