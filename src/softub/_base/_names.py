"""The names of fabrics, endpoints, partitions and labels, and patterns that match them."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from softub._base._errors import InvalidSetting

DEFAULT_FABRIC = "default"
MAX_PATTERNS = 256
NAME = re.compile(r"[A-Za-z0-9._@-]{1,48}")
_PATTERN = re.compile(r"[A-Za-z0-9._@*?-]{1,48}")


def fabric_name(given: str | None) -> str:
    """The name of a managed fabric: `given`, or else SOFTUB_FABRIC, or else the default."""
    if given is None:
        given = os.environ.get("SOFTUB_FABRIC", "").strip() or DEFAULT_FABRIC
    return checked_name("a fabric's name", given)


def matches(name: str | None, patterns: Iterable[str]) -> bool:
    """An endpoint with no name matches only "*"."""
    return any(fnmatchcase(name or "", pattern) for pattern in patterns)


def listed(names: Iterable[object], limit: int = 32) -> str:
    """Join names for a message. A list longer than `limit` is cut to its two ends."""
    every = list(map(str, names))
    if len(every) <= limit:
        return ", ".join(every) or "none"
    first, last = every[: limit // 2], every[-(limit // 2) :]
    return f"{', '.join(first)}, ... {', '.join(last)} ({len(every):,} in all)"


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise InvalidSetting(
            f"{what} must be 1 to 48 letters, digits and . _ @ -, got {name!r:.80}"
        )
    return name


def checked_patterns(patterns: object) -> list[str]:
    if not isinstance(patterns, list) or len(patterns) > MAX_PATTERNS:
        raise InvalidSetting(f"expected a list of at most {MAX_PATTERNS} endpoint names")
    for pattern in patterns:
        if not isinstance(pattern, str) or not _PATTERN.fullmatch(pattern):
            raise InvalidSetting(
                "expected an endpoint's name, perhaps with * and ? as wildcards, "
                f"got {pattern!r:.80}"
            )
    return patterns
