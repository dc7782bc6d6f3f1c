"""Saying what is wrong with a topology: the key, and what it may be."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from softub._topology._loading._values import Section

_MAX_MISTAKES = 10
_MAX_CHOICES = 30
_WANTED = {
    "string_type": "text in quotes",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "a table",
    "model_type": "a table",
}

S = TypeVar("S", bound=Section)


class Mistake(ValueError):
    """One or more lines of "key: what is wrong". The loader adds where the topology came from."""


def unknown(what: str, written: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(written.lower(), choices, n=1)
    guess = f" (did you mean {close[0]}?)" if close else ""
    listed = ", ".join(list(choices)[:_MAX_CHOICES])
    more = ", ..." if len(choices) > _MAX_CHOICES else ""
    return f"there is no {what} {written!r}{guess}; choose from {listed}{more}"


def validated(section: type[S], written: Mapping[str, object]) -> S:
    try:
        return section.model_validate(written)
    except ValidationError as error:
        lines = [_describe(section, found) for found in error.errors()[:_MAX_MISTAKES]]
        if error.error_count() > _MAX_MISTAKES:
            lines.append(f"and {error.error_count() - _MAX_MISTAKES} more")
        raise Mistake("\n".join(lines)) from None


def _describe(section: type[Section], error: Mapping[str, Any]) -> str:
    path = [step for step in error["loc"] if step != "[key]"]
    match error["type"]:
        case "extra_forbidden":
            cause = unknown("key", path[-1], _keys_beside(section, path))
        case "missing":
            cause = "is required"
        case "value_error":
            cause = str(error["ctx"]["error"])
        case "literal_error":
            cause = f"must be {error['ctx']['expected']}, not {error['input']!r}"
        case kind if kind in _WANTED:
            cause = f"must be {_WANTED[kind]}, not {error['input']!r:.60}"
        case _:
            cause = error["msg"]
    key = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return f"{key[1:]}: {cause}" if key else cause


def _keys_beside(section: Any, path: list[str | int]) -> list[str]:
    for step in path[:-1]:
        held = get_args(section)
        section = held[-1] if held else section.model_fields[step].annotation
    return list(section.model_fields)
