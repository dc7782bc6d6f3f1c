"""Results as Markdown or JSON."""

import json
import os
import platform
import re
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from statistics import median

from benchmarks import namespace
from benchmarks.compare import Result, Side

_HEADINGS = (
    "Work",
    "softub",
    "Peer",
    "Peer's figure",
    "Ratio",
    "Spread",
    "Target",
    "Result",
    "How",
)


def setting(peer_versions: Mapping[str, str], rounds: int) -> dict[str, str]:
    """Describe the machine and the software that the figures belong to."""
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    try:
        version = metadata.version("softub")
    except metadata.PackageNotFoundError:
        version = "of unknown version"
    congestion = Path("/proc/sys/net/ipv4/tcp_congestion_control")
    return {
        "CPU": f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} CPUs",
        "Kernel": f"{platform.system()} {platform.release()}",
        **({"TCP": congestion.read_text().strip()} if congestion.exists() else {}),
        "softub": f"{version} on Python {platform.python_version()}",
        **{name: os.environ[name] for name in namespace.PASSED_ON if name in os.environ},
        "Peers": ", ".join(" ".join(peer) for peer in peer_versions.items()) or "none",
        "Rounds": str(rounds),
    }


def as_markdown(results: Sequence[Result], about: Mapping[str, str]) -> str:
    methods = list(dict.fromkeys(result.row.method for result in results))
    table = [
        _HEADINGS,
        *((*_cells(result), str(methods.index(result.row.method) + 1)) for result in results),
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, tuple("-" * width for width in widths))
    return "\n".join(
        [
            *("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in table),
            "",
            "Figures and ratios are medians over the rounds. A ratio says how many times faster",
            "softub was than the peer in the same round; the spread is its least and greatest.",
            "",
            *(f"{number}. {method}" for number, method in enumerate(methods, 1)),
            "",
            *(f"- {name}: {value}" for name, value in about.items()),
        ]
    )


def as_json(results: Sequence[Result], about: Mapping[str, str]) -> str:
    return json.dumps({"setting": about, "rows": [_record(r) for r in results]}, indent=2)


def _cells(result: Result) -> tuple[str, ...]:
    row = result.row

    def figure(side: Side | None) -> str:
        return f"{_number(median(result.figures(side)))} {row.unit.symbol}" if side else ""

    peer = row.peer.name if row.peer else ""
    if row.peer and result.peer and len(row.peer.forms) > 1:
        peer += f" ({result.peer.form})"

    ratio = spread = ""
    if ratios := result.ratios:
        ratio = f"{_number(median(ratios))}x"
        spread = f"{_number(min(ratios))}..{_number(max(ratios))}"
    elif result.ours:
        figures = result.figures(result.ours)
        spread = f"{_number(min(figures))}..{_number(max(figures))}"

    target = "none"
    if row.target is not None:
        bound = "at least" if row.floor else "under"
        target = f"{row.target:.3g}x" if row.peer else f"{bound} {row.target:.3g}"
    verdict = "FAILED" if result.error else {True: "met", False: "MISSED", None: ""}[result.met]
    return row.name, figure(result.ours), peer, figure(result.peer), ratio, spread, target, verdict


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _record(result: Result) -> dict[str, object]:
    row = result.row

    def side(measured: Side | None) -> dict[str, object] | None:
        if measured is None:
            return None
        return {"form": measured.form, **_summary(result.figures(measured))}

    return {
        "name": row.name,
        "op": row.work.op,
        "size": row.work.size,
        "peer_name": row.peer.name if row.peer else None,
        "unit": row.unit.symbol,
        "softub": side(result.ours),
        "peer": side(result.peer),
        "ratio": _summary(result.ratios) if result.ratios else None,
        "target": row.target,
        "met": result.met,
        "error": result.error,
        "method": row.method,
    }


def _summary(values: list[float]) -> dict[str, object]:
    return {"median": median(values), "min": min(values), "max": max(values), "samples": values}
