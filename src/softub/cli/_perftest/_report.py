"""What `softub perf` prints: urma_perftest's columns, and what they mean here."""

import json
import textwrap

from softub.cli._perftest._plan import Plan
from softub.cli._perftest._timing import PERCENTILES, Figures

# By key in the JSON: the heading, and the digits after the point.
_COLUMNS = {
    "bytes": ("bytes", 0),
    "iterations": ("iterations", 0),
    **{f"t_{name}_us": (f"t_{name}[us]", 2) for name in ("min", "max", "median", "avg", "stdev")},
    **{f"p{p}_us": (f"{p}%[us]", 2) for p in PERCENTILES},
    "pps": ("pps", 0),
    "bw_peak_mib_s": ("BW peak[MB/sec]", 2),
    "bw_average_mib_s": ("BW average[MB/sec]", 2),
    "msg_rate_mpps": ("MsgRate[Mpps]", 6),
}
_LATENCIES = {
    "write": "one blocking write, from the call until it returns with the bytes in the target's "
    "memory: on the wire a whole round trip, not half a ping-pong",
    "read": "one blocking read, from the call until it returns with the bytes: on the wire a "
    "whole round trip",
    "atomic": "one blocking atomic, from the call until it returns the old value: on the wire a "
    "whole round trip",
    "send": "half a ping-pong, which runs from posting a receive and a send until the send has "
    "completed and the peer's Python loop has sent the message back",
}
_CHECKS = {
    "write": "the target found the written bytes in its own memory",
    "read": "the bytes read are those that the target holds",
    "atomic": "the target's word counted every atomic exactly once",
    "send": "the peer counted every message and byte, and compared the last message",
}
_FAULTS = ("lost", "reordered", "duplicated", "corrupted", "delayed")


class Report:
    """Prints each row as it comes, or everything at the end as JSON."""

    def __init__(self, plan: Plan, path: str, reason: str, as_json: bool) -> None:
        self._plan, self._path, self._reason, self._as_json = plan, path, reason, as_json
        self._rows: list[Figures] = []
        if not as_json:
            _print_field("Test", _title(plan))
            _print_field("Path", f"{path}: {reason}")
            _print_field("Latency" if plan.test.is_latency else "Rates", _meaning(plan))
            print(flush=True)

    def add(self, row: Figures) -> None:
        self._rows.append(row)
        if self._as_json:
            return
        headings, cells = [], []
        for key, value in row.items():
            heading, digits = _COLUMNS[key]
            width = max(len(heading), 9)
            headings.append(heading.rjust(width))
            cells.append(f"{value:{width}.{digits}f}")
        if len(self._rows) == 1:
            print(*headings, sep="  ")
        print(*cells, sep="  ", flush=True)

    def finish(self, counters: dict[str, int]) -> None:
        plan = self._plan
        if self._as_json:
            result = {
                "test": plan.test,
                "path": self._path,
                "reason": self._reason,
                "memory": "heap" if plan.heap else "shared",
                "depth": plan.depth,
                "atomic": plan.atomic,
                "meaning": _meaning(plan),
                "verified": True,
                "results": self._rows,
                "counters": counters,
            }
            print(json.dumps(result, indent=2))
            return
        print()
        _print_field("Checked", _CHECKS[plan.test.operation])
        faults = [f"{n:,} {name}" for name in _FAULTS if (n := counters[f"faults_{name}"])]
        if faults or counters["retransmits"]:
            _print_field("Packets", ", ".join([*faults, f"{counters['retransmits']:,} sent again"]))


def _title(plan: Plan) -> str:
    parts = [str(plan.test)]
    if plan.atomic is not None:
        parts.append("compare-and-swap" if plan.atomic == "cas" else "fetch-add")
    if plan.test.operation != "send":
        parts.append("on registered heap memory" if plan.heap else "on shared memory")
    return ", ".join([*parts, f"depth {plan.depth}"])


def _meaning(plan: Plan) -> str:
    if plan.test.is_latency:
        return f"{_LATENCIES[plan.test.operation]}. It includes Python's calls and a clock reading."
    return (
        "payload completed from the first post to the last completion, posted from Python. "
        "Peak is the best stretch of 10 ms or more. MB is 2^20 bytes."
    )


def _print_field(label: str, text: str) -> None:
    lines = textwrap.wrap(text, 70, break_on_hyphens=False)
    print(label.ljust(9) + ("\n" + " " * 9).join(lines))
