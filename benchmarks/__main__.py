"""Run softub beside its peers, installing them first if they are missing.

The exit status is 1 if a row could not be measured or its bytes were wrong. A missed target
is only reported, since it depends on the machine.

The rows for the stock urma_perftest are added when SOFTUB_TEST_STOCK names the folder whose bin/
holds it, those against softub 0.1 when SOFTUB_TEST_RELEASE names its Python, and those against
ns-3-UB when its cases are in ../shared.

softub is the one that this Python has. Of its settings, only SOFTUB_TCP is passed on.
"""

import argparse
import sys
from itertools import groupby

from benchmarks import collective_rows, command, growth_rows, namespace, peers, report
from benchmarks.compare import compare
from benchmarks.rows import ROWS


def _parse_arguments() -> argparse.Namespace:
    titles = ["rows:", *map(command.title, ROWS)]
    titles += ["with --growth:", *map(command.title, growth_rows.ROWS)]
    titles += ["with --collectives:", *map(command.title, collective_rows.ROWS)]
    parser = command.parser("python -m benchmarks", __doc__, titles)
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--collectives",
        action="store_const",
        dest="rows",
        const=collective_rows.ROWS,
        default=ROWS,
        help="instead, compare every collective through torch with gloo's; all of them take hours",
    )
    instead.add_argument(
        "--growth",
        action="store_const",
        dest="rows",
        const=growth_rows.ROWS,
        help="instead, compare softub at ten times the usual size with itself; needs 11 GiB",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every sample")
    peers.add_option(parser)
    return parser.parse_args()


def main() -> int:
    arguments = _parse_arguments()
    rows = command.select(arguments.rows, arguments.only)
    directory = arguments.peers.resolve()
    needs_peers = any(row.peer and row.peer.needs_peers for row in rows)
    if needs_peers:
        peers.install_missing(directory)  # First, since the namespace has no way out.
    namespace.enter()

    results = []
    for _, group in groupby(rows, lambda row: (row.work, row.ours)):
        alike = list(group)
        for number, row in enumerate(alike, len(results) + 1):
            print(f"[{number}/{len(rows)}] {command.title(row)}", file=sys.stderr)
        for result in compare(alike, arguments.rounds, directory):
            results.append(result)
            if result.error:
                print(f"FAILED: {result.error}", file=sys.stderr)

    about = report.setting(peers.versions(directory) if needs_peers else {}, arguments.rounds)
    print((report.as_json if arguments.json else report.as_markdown)(results, about))
    return 1 if any(result.error for result in results) else 0


if __name__ == "__main__":
    command.run(main)
