"""A scenario file as read, with keys replaced, before it is checked."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from softub._base import InvalidScenario, InvalidTopology
from softub._topology import Mistake, load_topology, read_toml, validated
from softub.sim._limits import read_within_limit
from softub.sim._scenario import Scenario
from softub.sim._scenario_file._assembly import assemble
from softub.sim._scenario_file._keys import VERSION, ScenarioFile

_LISTS = ("workloads", "tasks", "faults")


class Document(NamedTuple):
    """It holds any topology file that it names, so it can be built on another machine."""

    path: Path
    keys: dict[str, Any]
    text: str

    def load(self) -> Scenario:
        with reporting(f"cannot load scenario {self.path}", self.text):
            return assemble(validated(ScenarioFile, self.keys), self.path.stem)


def read_document(path: Path, changes: Mapping[str, object]) -> Document:
    text = read_within_limit(path)
    with reporting(f"cannot load scenario {path}"):
        keys = changed(read_toml(text, VERSION), changes)
        if isinstance(spec := keys.get("topology"), str) and spec.lower().endswith(".toml"):
            keys["topology"] = load_topology(path.parent / spec)
    return Document(path, keys, text)


def changed(keys: dict[str, Any], changes: Mapping[str, object]) -> dict[str, Any]:
    """Replace keys in place. Sorting puts a table before the keys inside it."""
    for key in sorted(changes):
        _change(keys, key, deepcopy(changes[key]))
    return keys


@contextmanager
def reporting(what: str, text: str = "") -> Iterator[None]:
    """`text` is the file's, in which to find the line of a mistake."""
    try:
        yield
    except (Mistake, InvalidTopology, InvalidScenario) as mistake:
        lines = [_with_line(line.strip(), text) for line in str(mistake).splitlines()]
        causes = "\n  ".join(["", *lines]) if lines[1:] else f" {lines[0]}"
        raise InvalidScenario(f"{what}:{causes}") from None


def _with_line(mistake: str, text: str) -> str:
    """Add the line number of a key such as tasks[57]. tomllib keeps no positions."""
    if not (found := re.match(r"(\w+)\[(\d+)\]\.?(\w*)", mistake)):
        return mistake
    name, index, key = found.groups()
    lines = [line.partition("#")[0].replace(" ", "").strip() for line in text.split("\n")]
    headers = [n for n, line in enumerate(lines) if line == f"[[{name}]]"]
    if int(index) >= len(headers):
        return mistake
    header = headers[int(index)]
    own = takewhile(lambda n: not lines[n].startswith("["), range(header + 1, len(lines)))
    at = next((n for n in own if lines[n].startswith(f"{key}=")), header)
    return f"line {at + 1}, {mistake}"


def _change(keys: dict[str, Any], key: str, value: object) -> None:
    *path, last = key.split(".")
    spec = keys.get("topology")
    if path == ["topology"] and isinstance(spec, str) and ":" in spec:
        keys["topology"] = _with_key(spec, last, value)
        return
    place: Any = keys
    for step in path:
        slot = _slot(place, step, key)
        if isinstance(place, dict):
            place.setdefault(slot, [] if slot in _LISTS else {})
        place = place[slot]
    place[_slot(place, last, key)] = value


def _slot(place: object, step: str, key: str) -> int | str:
    if isinstance(place, dict):
        return step
    if not isinstance(place, list):
        raise Mistake(f"{key}: cannot be set, since {place!r:.60} is not a table")
    if step not in map(str, range(len(place))):
        raise Mistake(
            f"{key}: the list has {len(place)} entries, so {step!r} must be an index below that"
        )
    return int(step)


def _with_key(short_form: str, key: str, value: object) -> str:
    """An item with no key is the size of a mesh or a torus."""
    kind, _, rest = short_form.partition(":")
    kept = [
        item
        for item in rest.split(",")
        if (item.partition("=")[0].strip() if "=" in item else "size") != key
    ]
    return f"{kind}:{','.join([*kept, f'{key}={value}'])}"
