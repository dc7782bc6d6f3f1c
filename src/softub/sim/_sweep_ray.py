"""The points of a sweep as Ray tasks. Inputs and results travel with them, so no disk is shared."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path

from softub._base import Error
from softub.sim._ns3ub import OPTIONAL, REQUIRED
from softub.sim._run import Case
from softub.sim._sweep import Outcomes, Point, run_point

_Files = dict[str, bytes]


def run_on_ray(points: Sequence[Point], address: str) -> Outcomes:
    try:
        ray = import_module("ray")
    except ImportError:
        raise Error("--ray needs Ray; install it with: pip install 'softub[ray]'") from None
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise Error(f"cannot join the Ray cluster at {address}: {error}") from None
    try:
        case: _Files = {}
        if isinstance(source := points[0].source, Case):
            case = _read(source.folder / name for name in REQUIRED + OPTIONAL)
        shared, task = ray.put(case), ray.remote(max_retries=1)(_serve)
        running = {task.remote(point, shared): point for point in points}
        while running:
            (done,), _ = ray.wait(list(running))
            point = running.pop(done)
            try:
                failure, files = ray.get(done)
            except ray.exceptions.RayError as error:
                failure, files = f"Ray could not run it: {error}", {}
            if files:
                _write(point.folder, files)
            yield point, failure
    finally:
        ray.shutdown()


def _serve(point: Point, case: _Files) -> tuple[str | None, _Files]:
    with tempfile.TemporaryDirectory() as scratch:
        source, inputs, out = point.source, Path(scratch, "in"), Path(scratch, "out")
        if isinstance(source, Case):
            source = source._replace(folder=inputs / source.folder.name)
            _write(source.folder, case)
        if failure := run_point(point._replace(source=source, folder=out)):
            return failure.replace(f"{inputs}/", ""), {}
        return None, _read(out.iterdir())


def _read(paths: Iterable[Path]) -> _Files:
    return {path.name: path.read_bytes() for path in paths if path.exists()}


def _write(folder: Path, files: _Files) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
