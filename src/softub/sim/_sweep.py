"""One scenario over a grid of values, each point in a process of its own."""

import itertools
import math
import multiprocessing
import signal
from collections.abc import Generator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from softub._base import Error, InvalidScenario
from softub.sim._run import Source, simulate

MAX_POINTS = 4096


class Point(NamedTuple):
    source: Source
    folder: Path
    report: bool


# Each point as it ends, with why it failed or else None.
Endings = Generator[tuple[Point, str | None], None, None]


def grid(values: Mapping[str, Sequence[object]]) -> list[dict[str, object]]:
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


def run_locally(points: Sequence[Point], jobs: int) -> Endings:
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
                error = _ending(answers, process)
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


def _ending(answers: Connection, process: BaseProcess) -> str | None:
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
