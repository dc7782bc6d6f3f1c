"""Run softub beside its peers, installing them first if they are missing.

The exit status is 1 if a row could not be measured or its bytes were wrong. A missed target
is only reported, since it depends on the machine.

The rows for the stock urma_perftest are added when SOFTUB_TEST_STOCK names the folder whose bin/
holds it, and those against ns-3-UB when its cases are in ../shared.
"""

import argparse
import signal
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import growth_rows, namespace, peers, report
from benchmarks.compare import compare
from benchmarks.model import BenchmarkError, Row
from benchmarks.rows import ROWS


def _title(row: Row) -> str:
    return f"{row.name} vs {row.peer.name}" if row.peer else row.name


def _select(rows: Sequence[Row], patterns: list[str]) -> list[Row]:
    def matches(row: Row, pattern: str) -> bool:
        return fnmatchcase(_title(row).lower(), f"*{pattern.lower()}*")

    for pattern in patterns:
        if not any(matches(row, pattern) for row in rows):
            raise BenchmarkError(f"no row matches {pattern!r}; --help lists the rows")
    return [row for row in rows if not patterns or any(matches(row, p) for p in patterns)]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n  ".join(
            ["rows:", *map(_title, ROWS), "with --growth:", *map(_title, growth_rows.ROWS)]
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="run the rows that contain this, in any case; * matches anything; repeatable",
    )
    parser.add_argument(
        "--rounds", type=int, default=7, metavar="N", help="alternations per row (default: 7)"
    )
    parser.add_argument(
        "--growth",
        action="store_true",
        help="instead, compare softub at ten times the usual size with itself; needs 11 GiB",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every sample")
    parser.add_argument(
        "--peers",
        type=Path,
        default=peers.DEFAULT_DIRECTORY,
        metavar="DIR",
        help="where the peers are installed (default: build/peers)",
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> int:
    arguments = _parse_arguments()
    rows = _select(growth_rows.ROWS if arguments.growth else ROWS, arguments.only)
    directory = arguments.peers.resolve()
    needs_peers = any(row.peer and row.peer.needs_peers for row in rows)
    if needs_peers:
        peers.install_missing(directory)  # First, since the namespace has no way out.
    namespace.enter()

    results = []
    for number, row in enumerate(rows, 1):
        print(f"[{number}/{len(rows)}] {_title(row)}", file=sys.stderr)
        results.append(compare(row, arguments.rounds, directory))
        if error := results[-1].error:
            print(f"FAILED: {error}", file=sys.stderr)

    about = report.setting(peers.versions(directory) if needs_peers else {}, arguments.rounds)
    print((report.as_json if arguments.json else report.as_markdown)(results, about))
    return 1 if any(result.error for result in results) else 0


if __name__ == "__main__":
    # As an exception, SIGTERM unwinds the `with` blocks that own the children.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except BenchmarkError as failure:
        sys.exit(f"benchmarks: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
