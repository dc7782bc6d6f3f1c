"""Simulations, and managed fabrics in virtual time."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from softub._lazy import exports as _exports

__all__ = ["PortResult", "Results", "TaskResult", "run", "start"]

if _TYPE_CHECKING:
    from softub.sim._results import Results
    from softub.sim._rows import PortResult, TaskResult
    from softub.sim._run import run
    from softub.sim._start import start
else:
    __getattr__, __dir__ = _exports(
        __name__,
        {
            "PortResult": "_rows",
            "Results": "_results",
            "TaskResult": "_rows",
            "run": "_run",
            "start": "_start",
        },
    )
