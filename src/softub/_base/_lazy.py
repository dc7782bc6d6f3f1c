"""A package's exports: their public `__module__`, and their import on first use."""

import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import TypeVar

_Definition = TypeVar("_Definition")


def public(package: str) -> Callable[[_Definition], _Definition]:
    """Decorates each class and function in `package.__all__`, outermost, where it is defined.

    Tracebacks and pickles then name that package, which will not move.
    """

    def decorate(definition: _Definition) -> _Definition:
        definition.__module__ = package
        # cloudpickle copies a definition whose module is not loaded, instead of naming it.
        import_module(package)
        return definition

    return decorate


def lazy_exports(package: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, for the imports under its `if TYPE_CHECKING`.

    Those in its `__all__` are public. The rest are for softub's other parts.
    """
    module = sys.modules[package]
    # Not pathlib, whose import would delay the start of every daemon.
    with open(str(module.__file__), encoding="utf-8") as file:
        origins = dict(_imports(file.read()))
    listed = vars(module).get("__all__", ())

    def find(name: str) -> object:
        if name not in origins:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        origin, member = origins[name]
        if origin == package:
            found = import_module(f"{package}.{member}")
        else:
            found = getattr(import_module(origin), member)
        setattr(module, name, found)
        return found

    return find, lambda: sorted({*vars(module), *listed})


def _imports(source: str) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each name under `if TYPE_CHECKING`, with its module and its name there.

    It reads the text as ruff formats it, since importing `ast` adds a tenth to Python's start.
    """
    block = source.partition("TYPE_CHECKING:\n")[2].partition("\nelse:")[0]
    code = " ".join(line.partition("#")[0] for line in block.splitlines())
    for statement in code.split(" from ")[1:]:
        origin, _, names = statement.partition(" import ")
        for words in map(str.split, names.strip("() ").split(",")):
            if words:
                yield words[-1], (origin, words[0])
