"""What the benchmarks' commands share."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NoReturn

from benchmarks.model import BenchmarkError, Row


def title(row: Row) -> str:
    return f"{row.name} vs {row.peer.name}" if row.peer else row.name


def select(rows: Sequence[Row], patterns: list[str]) -> list[Row]:
    def matches(row: Row, pattern: str) -> bool:
        return fnmatchcase(title(row).lower(), f"*{pattern.lower()}*")

    for pattern in patterns:
        if not any(matches(row, pattern) for row in rows):
            raise BenchmarkError(f"no row matches {pattern!r}; --help lists the rows")
    return [row for row in rows if not patterns or any(matches(row, p) for p in patterns)]


def parser(program: str, description: str, titles: Sequence[str]) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        prog=program,
        description=description,
        epilog="\n  ".join(titles),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    result.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="run the rows that contain this, in any case; * matches anything; repeatable",
    )
    result.add_argument(
        "--rounds", type=count, default=7, metavar="N", help="alternations per row (default: 7)"
    )
    return result


def run(main: Callable[[], int]) -> NoReturn:
    # As an exception, SIGTERM unwinds the `with` blocks that own the children.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except BenchmarkError as failure:
        sys.exit(f"benchmarks: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
