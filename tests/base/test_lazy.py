"""Lazy exports are read from a package's text, and must be those that a type checker sees."""

import ast
from pathlib import Path

import softub
from softub._base._lazy import _imports

COMMENTED = """
if TYPE_CHECKING:
    # Taken from a, (b) import c
    from a import b as c, from_d
    from e.f import (
        g,  # and from h
        i as j,
    )
else:
    from k import m
"""


def parsed(source):
    return {
        alias.asname or alias.name: (line.module, alias.name)
        for block in ast.parse(source).body
        if isinstance(block, ast.If)
        for line in block.body
        for alias in line.names
    }


def test_the_exports_are_those_that_python_parses():
    texts = [file.read_text() for file in Path(softub.__file__).parent.rglob("__init__.py")]
    lazy = [text for text in texts if "lazy_exports(" in text]
    assert len(lazy) > 10
    for source in (COMMENTED, *lazy):
        assert dict(_imports(source)) == parsed(source)
