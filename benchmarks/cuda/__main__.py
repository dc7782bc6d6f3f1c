"""Time softub on GPU memory, against torch's own copies and against softub on host memory.

The exit status is 1 if a row could not be measured or its bytes were wrong. A missed target is
only reported. Where two network namespaces cannot be joined, their rows are skipped, and the same
work runs on loopback in their place.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

from benchmarks import command, namespace, processes, report
from benchmarks.compare import Result, compare
from benchmarks.cuda import rows
from benchmarks.cuda.calls import Callee
from benchmarks.model import BenchmarkError

_ADDRESSES = "192.0.2.1", "192.0.2.2"
_MTU = 1500
_SMALL = 64


def _parse_arguments() -> argparse.Namespace:
    titles = ["rows:", *map(command.title, rows.table(lambda **trial: 0.0))]
    parser = command.parser("python -m benchmarks.cuda", __doc__, titles)
    parser.add_argument(
        "--device", default="cuda:0", help="cpu puts host memory in the GPU's place (cuda:0)"
    )
    parser.add_argument(
        "--small", action="store_true", help=f"move 1/{_SMALL} of the bytes, as a quick check"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    return parser.parse_args()


@contextmanager
def _lender(folder: str) -> Iterator[dict[str, str]]:
    """Give the environment of a new pool. It is started here, to outlast an initiator's crash."""
    from softub.memory import Pool

    name, store = f"benchmark-{os.getpid()}", f"{folder}/pool"
    with Pool(name=name, store=store) as pool:
        lender = pool.lend("16GiB")
        try:
            yield {"SOFTUB_POOL": name, "SOFTUB_POOL_STORE": store}
        finally:
            pool.drain(lender, force=True)


def _progress(result: Result, remarks: list[str]) -> str:
    if result.ours is None or result.peer is None:
        return f"FAILED: {result.error}"
    ours, peer = (median(result.figures(side)) for side in (result.ours, result.peer))
    figures = f"{ours:.3g} against {peer:.3g} {result.row.unit.symbol}"
    return "\n  ".join([f"  {median(result.ratios):.3g}x: {figures}", *remarks])


def main() -> int:
    arguments = _parse_arguments()
    with ExitStack() as stack:
        skipped = {}
        try:
            namespace.enter()
            far = stack.enter_context(namespace.another())
            namespace.join(dict(zip((os.getpid(), far), _ADDRESSES, strict=True)), _MTU)
            wire = {"prefix": namespace.inside(far), "addresses": _ADDRESSES}
        except BenchmarkError as error:
            skipped = {"Two hosts": f"skipped: {' '.join(str(error).split())}"}
            wire = {"prefix": [], "addresses": ["127.0.0.1"] * 2}
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        processes.run([sys.executable, "-m", "softub", "keygen", key := f"{folder}/key"])
        initiator = Callee(
            "benchmarks.cuda.initiator",
            {"device": arguments.device, "rounds": arguments.rounds, "key": key, **wire},
            env=stack.enter_context(_lender(folder)),
        )
        stack.enter_context(closing(initiator))
        table = rows.table(
            lambda **trial: initiator.call("sample", **trial),
            divisor=_SMALL if arguments.small else 1,
            two_hosts=not skipped,
        )
        chosen = command.select(table, arguments.only)
        about = report.setting({}, arguments.rounds) | initiator.call("describe") | skipped
        if arguments.small:
            about["Sizes"] = f"1/{_SMALL} of those named"

        results = []
        for number, row in enumerate(chosen, 1):
            print(f"[{number}/{len(chosen)}] {command.title(row)}", file=sys.stderr)
            (result,), remarks = compare([row], arguments.rounds, Path()), []
            try:
                remarks = initiator.call("end_row")
            except BenchmarkError as error:
                result = Result(row, error=result.error or str(error))
            print(_progress(result, remarks), file=sys.stderr)
            results.append(result)

    print(report.as_markdown(results, about))
    if arguments.json:
        arguments.json.write_text(report.as_json(results, about))
    return 1 if any(result.error for result in results) else 0


if __name__ == "__main__":
    command.run(main)
