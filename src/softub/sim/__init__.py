"""Simulations, and managed fabrics in virtual time."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

__all__ = ["PortResult", "Results", "TaskResult", "run", "start"]

if TYPE_CHECKING:
    from softub.sim import _phrases as phrases
    from softub.sim._csv import text_cell
    from softub.sim._phrases import count, percent, rate, size
    from softub.sim._reports import templates
    from softub.sim._reports._topology import picture
    from softub.sim._results import SUMMARY_VERSION, Results
    from softub.sim._rows import PortResult, TaskResult
    from softub.sim._run import find, run, simulate
    from softub.sim._scenario import Scenario
    from softub.sim._scenario_file import changed, reporting
    from softub.sim._scenario_file._assembly import assemble, stage_of
    from softub.sim._scenario_file._keys import ScenarioFile
    from softub.sim._start import start
    from softub.sim._sweep import Point, grid, run_locally
    from softub.sim._sweep_ray import run_on_ray
    from softub.sim._text import read_text
    from softub.sim._workload import algorithm_of
    from softub.sim._workload._keys import COLLECTIVES
else:
    __getattr__, __dir__ = lazy_exports(__name__)
