"""The list of commands.

Every start imports all of their modules, so those reach the library through its lazy packages, as
in `sim.find`, and import anything else that is slow only when they run.
"""

from typing import Annotated

import typer
from typer import Option

from softub.cli import (
    _capture,
    _demo,
    _doctor,
    _env,
    _inject,
    _keygen,
    _metrics,
    _nic,
    _plan,
    _pool,
    _run,
    _top,
)
from softub.cli._fabric import _commands as _fabric
from softub.cli._perftest import _commands as _perf
from softub.cli._sim import _commands as _sim

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"softub {version('softub')}")
        raise typer.Exit


@app.callback()
def _softub(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """UnifiedBus in software. Start with `softub demo`."""


# Options after the name of a program are that program's.
_STARTS_A_PROGRAM = {"allow_interspersed_args": False}

app.command()(_demo.demo)
app.command()(_perf.perf)
app.command(context_settings=_STARTS_A_PROGRAM)(_run.run)
app.command()(_env.env)
app.command()(_keygen.keygen)
app.command()(_nic.nic)
app.command()(_inject.inject)
app.command()(_top.top)
app.command()(_metrics.metrics)
app.command()(_doctor.doctor)
app.command(context_settings=_STARTS_A_PROGRAM)(_capture.capture)
app.command()(_capture.dissector)
app.add_typer(_fabric.app, name="fabric")
app.add_typer(_plan.app, name="plan")
app.add_typer(_pool.app, name="pool")
app.add_typer(_sim.app, name="sim")
