"""One scenario over a grid of values, each point in a process of its own."""

import itertools
import json
import math
import multiprocessing
import os
import signal
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from softub._base import Error, InvalidScenario
from softub.sim._csv import text_cell
from softub.sim._results import read_summary
from softub.sim._run import Progress, Source, find, simulate

MAX_POINTS = 4096
_VERSION = 1
_FIGURES = ("makespan_us", "task_mean_us", "task_p99_us", "packet_hops")


class Point(NamedTuple):
    source: Source
    folder: Path
    report: bool


# Each point as it ends, with why it failed or else None.
Outcomes = Generator[tuple[Point, str | None], None, None]


class Sweep:
    """`rows` has each point's folder and keys, and its figures or else why it has none."""

    def __init__(
        self, case: Path, values: Mapping[str, Sequence[object]], out: Path, *, report: bool
    ) -> None:
        self._out = out
        self._points: list[Point] = []
        self.rows: list[dict[str, Any]] = []
        for number, changes in enumerate(_grid(values)):
            folder, error = f"{number:04}", "it was not run"
            try:
                self._points.append(Point(find(case, changes), out / folder, report))
            except InvalidScenario as mistake:
                error = str(mistake)
            self.rows.append({"folder": folder, "set": changes, "error": error})
        if not self._points:
            raise InvalidScenario(self.rows[0]["error"])

    def run(self, jobs: int | None, ray: str | None, progress: Progress | None) -> None:
        """The points that have ended are saved, even if it is interrupted."""
        if ray is None:
            outcomes = run_locally(self._points, jobs or len(os.sched_getaffinity(0)))
        else:
            from softub.sim._sweep_ray import run_on_ray

            outcomes = run_on_ray(self._points, ray)
        ended = 0
        try:
            with closing(outcomes):
                for ended, (point, error) in enumerate(outcomes, 1):
                    row = self.rows[int(point.folder.name)]
                    if error is None:
                        summary = read_summary(point.folder)
                        row.update({key: summary[key] for key in (*_FIGURES, "warnings")})
                    row["error"] = error
                    if progress:
                        progress(ended, len(self._points))
        finally:
            if ended:
                self._save()

    @property
    def summary(self) -> dict[str, Any]:
        return {"version": _VERSION, "points": self.rows}

    def table(self, missing: str) -> list[list[str]]:
        """A header, and a line for each point. `missing` stands for a figure that one lacks."""
        lines = [["folder", *self.rows[0]["set"], *_FIGURES]]
        for row in self.rows:
            values = (v if isinstance(v, str) else json.dumps(v) for v in row["set"].values())
            lines.append([row["folder"], *values, *(str(row.get(k, missing)) for k in _FIGURES)])
        return lines

    def _save(self) -> None:
        errors = ["error", *(row["error"] or "" for row in self.rows)]
        lines = ([*line, error] for line, error in zip(self.table(""), errors, strict=True))
        text = "".join(",".join(map(text_cell, line)) + "\n" for line in lines)
        (self._out / "sweep.csv").write_text(text, encoding="utf-8", errors="replace")
        (self._out / "sweep.json").write_text(json.dumps(self.summary, indent=2))


def _grid(values: Mapping[str, Sequence[object]]) -> list[dict[str, object]]:
    """Every combination, with the last key changing fastest."""
    if (count := math.prod(map(len, values.values()))) > MAX_POINTS:
        raise InvalidScenario(f"the grid has {count:,} points, and the most is {MAX_POINTS:,}")
    return [
        dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())
    ]


def run_point(point: Point) -> str | None:
    """Why it failed, or None."""
    try:
        simulate(point.source.load(), samples=point.report).save(point.folder, report=point.report)
    except (Error, OSError, MemoryError) as error:
        return str(error) or "out of memory"
    return None


def run_locally(points: Sequence[Point], jobs: int) -> Outcomes:
    """A pool would lose every point when the kernel kills one for its memory."""
    context = multiprocessing.get_context("fork")
    waiting = list(reversed(points))
    running: dict[Connection, tuple[Point, BaseProcess]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                point = waiting.pop()
                answers, answer = context.Pipe(duplex=False)
                with answer:
                    child = context.Process(target=_serve, args=(point, answer), daemon=True)
                    child.start()
                running[answers] = point, child
            ready = wait(list(running))
            for answers in [answers for answers in running if answers in ready]:
                point, process = running[answers]
                error = _outcome(answers, process)
                del running[answers]
                yield point, error
    finally:
        for _, process in running.values():
            process.kill()
            process.join()


def _serve(point: Point, answer: Connection) -> None:
    # Ctrl-C reaches the whole group, and is the parent's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    answer.send(run_point(point))


def _outcome(answers: Connection, process: BaseProcess) -> str | None:
    with answers:
        try:
            error: str | None = answers.recv()
        except EOFError:
            process.join()
            if process.exitcode == -signal.SIGKILL:
                return "its process was killed, perhaps for lack of memory; try fewer --jobs"
            return f"its process ended with status {process.exitcode}"
    process.join()
    return error
