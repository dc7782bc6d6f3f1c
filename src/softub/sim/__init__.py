"""Simulations, and managed fabrics in virtual time."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

__all__ = ["PortResult", "Results", "TaskResult", "run", "start"]

if TYPE_CHECKING:
    from softub.sim._backend import start
    from softub.sim._collective import load_collective
    from softub.sim._reports import templates
    from softub.sim._reports._topology import picture
    from softub.sim._results import Results, read_summary
    from softub.sim._rows import PortResult, TaskResult
    from softub.sim._run import find, run, simulate
    from softub.sim._scenario import Scenario
    from softub.sim._sweep import Sweep
else:
    __getattr__, __dir__ = lazy_exports(__name__)
