"""`softub sim compare`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from softub.cli._failure import BadUsage, Failure
from softub.cli._output import show, table
from softub.sim import SUMMARY_VERSION, read_text

MAX_RUNS = 4096
# Each key's title and format.
_ROWS = {
    "name": ("scenario", "s"),
    "mode": ("mode", "s"),
    "tasks": ("tasks", ",d"),
    "payload_bytes": ("payload (bytes)", ",d"),
    "makespan_us": ("makespan (us)", ",.3f"),
    "makespan_ratio": ("against the first", ".3f"),
    "task_mean_us": ("mean task (us)", ",.3f"),
    "task_p50_us": ("median task (us)", ",.3f"),
    "task_p99_us": ("99th percentile (us)", ",.3f"),
    "task_max_us": ("slowest task (us)", ",.3f"),
    "packet_hops": ("packet-hops", ",d"),
}


def compare(folders: Sequence[str], as_json: bool) -> None:
    if not 2 <= len(folders) <= MAX_RUNS:
        raise BadUsage(f"give 2 to {MAX_RUNS} folders that `softub sim run` wrote")
    runs: list[dict[str, Any]] = [
        read_summary(Path(folder)) | {"folder": folder} for folder in folders
    ]
    first = runs[0]["makespan_us"]
    for run in runs:
        run["makespan_ratio"] = run["makespan_us"] / first if first else None
    if as_json:
        print(json.dumps({"runs": runs}))
        return
    rows = [
        [title, *("-" if run[key] is None else format(run[key], spec) for run in runs)]
        for key, (title, spec) in _ROWS.items()
    ]
    lines = [table([["", *folders], *rows]), ""]
    for run in runs:
        lines.append(f"{run['folder']}: {run['bottleneck']}")
        lines += (f"  warning: {warning}" for warning in run["warnings"])
    show("\n".join(lines))


def read_summary(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    if not path.is_file():
        raise Failure(f"{folder} has no summary.json; give a folder that `softub sim run` wrote")
    text = read_text(path)
    try:
        summary: dict[str, Any] = json.loads(text)
        if (version := summary["version"]) > SUMMARY_VERSION:
            raise Failure(f"{path} has version {version}; upgrade softub to read it")
        for key in _ROWS.keys() - {"makespan_ratio"}:
            format(summary[key], _ROWS[key][1])
        "".join([summary["bottleneck"], *summary["warnings"]])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Failure(f"{path} is damaged, or not from softub; run the scenario again") from None
    return summary
