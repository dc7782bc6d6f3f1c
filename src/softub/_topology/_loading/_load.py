"""Topologies from short forms and TOML files."""

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from softub._base import InvalidTopology, read_text
from softub._topology._loading._assembly import assemble_topology
from softub._topology._loading._mistakes import Mistake, validated
from softub._topology._loading._schema import VERSION, File
from softub._topology._loading._shapes import SHAPES
from softub._topology._model import Topology

# Room for the most links, each with all its keys.
MAX_FILE_SIZE = 256 << 20


def load_topology(spec: str | os.PathLike[str] | Topology) -> Topology:
    """The topology that a short form or a TOML file describes."""
    if isinstance(spec, Topology):
        return spec
    if isinstance(spec, str) and _is_short_form(spec):
        with _reporting(repr(spec)):
            return assemble_topology(File(shape=spec), spec.strip())

    path = Path(spec)
    with _reporting(str(path)):
        advice = "; give a TOML file or a short form such as star:hosts=4"
        text = read_text(path, MAX_FILE_SIZE, Mistake, advice)
        return assemble_topology(validated(File, read_toml(text, VERSION)), path.stem)


def _is_short_form(spec: str) -> bool:
    kind, colon, _ = spec.partition(":")
    if os.path.isfile(spec) or spec.endswith(".toml"):
        return False
    return kind.strip() in SHAPES or (bool(colon) and "/" not in kind)


def read_toml(text: str, latest: int) -> dict[str, Any]:
    """The keys of a file whose version is at most `latest`."""
    try:
        written = tomllib.loads(text)
    except RecursionError:
        raise Mistake("its lists or tables are nested too deeply") from None
    except ValueError as error:
        # The line is quoted with escapes, since the cause is often a character that cannot be seen.
        at = re.search(r"at line (\d+)", str(error))
        lines = text.split("\n")
        line = f" in {lines[int(at[1]) - 1]!a:.120}" if at else ""
        raise Mistake(f"it is not valid TOML: {error}{line}") from None
    # A later version may have any keys, so this comes before them.
    if isinstance(version := written.get("version"), int) and version > latest:
        raise Mistake(f"version: is {version}, and this softub reads {latest}; upgrade softub")
    return written


@contextmanager
def _reporting(source: str) -> Iterator[None]:
    try:
        yield
    except Mistake as mistake:
        lines = str(mistake).splitlines()
        causes = "\n  ".join(["", *lines]) if lines[1:] else f" {mistake}"
        raise InvalidTopology(f"cannot load topology {source}:{causes}") from None
