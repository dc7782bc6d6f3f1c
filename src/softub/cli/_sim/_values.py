"""The values of --set."""

import csv
import json
import tomllib
from collections.abc import Sequence

from softub.cli._failure import BadUsage


def single(items: Sequence[str], **options: object) -> dict[str, object]:
    """One value for each key, with those of `options` that were given."""
    given = {key: value for key, value in options.items() if value is not None}
    for key, text in map(_split, items):
        if key in given:
            raise BadUsage(f"{key} is given twice")
        given[key] = _value(text)
    return given


def several(items: Sequence[str]) -> dict[str, list[object]]:
    """The values of each key. One that holds a comma is in double quotes."""
    values: dict[str, list[object]] = {}
    for key, text in map(_split, items):
        try:
            (texts,) = csv.reader([text], skipinitialspace=True, strict=True)
        except csv.Error as error:
            raise BadUsage(f"cannot read the values of --set {key}: {error}") from None
        if not all(text.strip() for text in texts):
            raise BadUsage(f"--set {key} has an empty value")
        values.setdefault(key, []).extend(_value(text.strip()) for text in texts)
    return values


def _split(item: str) -> tuple[str, str]:
    key, _, text = (part.strip() for part in item.partition("="))
    if not key or not text:
        raise BadUsage(f"--set takes KEY=VALUE, such as workload.size=1MiB, not {item!r}")
    return key, text


def _value(text: str) -> object:
    """Text needs no quotes. Numbers stay text, which every key that takes a number reads."""
    if text not in ("true", "false") and not text.startswith(("[", "{", '"')):
        return text
    try:
        value = tomllib.loads(f"value = {text}")["value"]
        # No key takes a date, and a sweep could not record one.
        json.dumps(value)
        return value
    except (ValueError, TypeError, RecursionError):
        raise BadUsage(
            f"{text!r:.80} is not a TOML value; in a sweep, put one with commas in double quotes"
        ) from None
