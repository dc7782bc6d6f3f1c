"""`softub sim sweep`."""

import json
import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from softub._base import InvalidScenario
from softub.cli._failure import BadUsage, Failure
from softub.cli._output import progress_bar, show, table, warn
from softub.cli._sim._compare import read_summary
from softub.cli._sim._run import prepare
from softub.cli._sim._values import several
from softub.sim import Point, find, grid, run_locally, run_on_ray, text_cell

_VERSION = 1
_FIGURES = ("makespan_us", "task_mean_us", "task_p99_us", "packet_hops")

_Row = dict[str, Any]


def sweep(
    case: str,
    items: Sequence[str],
    out: str,
    jobs: int | None,
    ray: str | None,
    *,
    report: bool,
    as_json: bool,
) -> None:
    if jobs and ray is not None:
        raise BadUsage("--jobs is for local processes; Ray uses the cores that its cluster has")
    rows: list[_Row] = [
        {"folder": f"{n:04}", "set": changes, "error": "it was not run"}
        for n, changes in enumerate(grid(several(items)))
    ]
    points = _points(Path(os.path.abspath(case) if ray else case), rows, Path(out), report)
    if any(Path(out).glob("[0-9]" * 4)):
        raise Failure(f"{out} holds an earlier sweep; remove it, or choose another --out")
    prepare(out)

    cores = jobs or len(os.sched_getaffinity(0))
    endings = run_locally(points, cores) if ray is None else run_on_ray(points, ray)
    ended = 0
    try:
        with closing(endings), progress_bar("points") as progress:
            for ended, (point, error) in enumerate(endings, 1):
                row = rows[int(point.folder.name)]
                if error is None:
                    summary = read_summary(point.folder)
                    row.update({key: summary[key] for key in (*_FIGURES, "warnings")})
                row["error"] = error
                if progress:
                    progress(ended, len(points))
    finally:
        if ended:
            _save(rows, Path(out))

    warn(dict.fromkeys(warning for row in rows for warning in row.get("warnings", ())))
    if as_json:
        print(json.dumps({"version": _VERSION, "points": rows}))
    else:
        show(table([_header(rows), *(_cells(row, "failed") for row in rows)]))
    if failed := [row for row in rows if row["error"]]:
        raise Failure(
            f"{len(failed)} of {len(rows)} points failed, and {Path(out, 'sweep.csv')} says why. "
            f"The first is {failed[0]['folder']}: {failed[0]['error']}"
        )


def _points(case: Path, rows: list[_Row], out: Path, report: bool) -> list[Point]:
    """A point whose file cannot be read has failed already. If all have, nothing is written."""
    points = []
    for row in rows:
        try:
            points.append(Point(find(case, row["set"]), out / row["folder"], report))
        except InvalidScenario as error:
            row["error"] = str(error)
    if not points:
        raise Failure(rows[0]["error"])
    return points


def _header(rows: list[_Row]) -> list[str]:
    return ["folder", *rows[0]["set"], *_FIGURES]


def _cells(row: _Row, missing: str) -> list[str]:
    values = (v if isinstance(v, str) else json.dumps(v) for v in row["set"].values())
    return [row["folder"], *values, *(str(row.get(key, missing)) for key in _FIGURES)]


def _save(rows: list[_Row], out: Path) -> None:
    lines = [[*_header(rows), "error"], *([*_cells(row, ""), row["error"] or ""] for row in rows)]
    text = "".join(",".join(map(text_cell, line)) + "\n" for line in lines)
    (out / "sweep.csv").write_text(text, encoding="utf-8", errors="replace")
    (out / "sweep.json").write_text(json.dumps({"version": _VERSION, "points": rows}, indent=2))
