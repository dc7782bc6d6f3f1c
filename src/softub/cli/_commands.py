"""The list of commands.

Help and completion import all of their modules. So those reach the library through its lazy
packages, as in `sim.find`, and import anything else that is slow only when they run.
"""

from importlib import import_module
from typing import Annotated

import typer
from typer import Option

from softub import __version__
from softub.cli._options import command_group

# By name, the module that has a function of that name, or an `app` of subcommands.
_COMMANDS = {
    "demo": "_demo",
    "perf": "_perftest._commands",
    "run": "_run",
    "env": "_env",
    "keygen": "_keygen",
    "nic": "_nic",
    "inject": "_inject",
    "top": "_top",
    "metrics": "_metrics",
    "doctor": "_doctor",
    "capture": "_capture",
    "dissector": "_capture",
    "fabric": "_fabric._commands",
    "plan": "_plan",
    "pool": "_pool",
    "store": "_store",
    "sim": "_sim._commands",
}


def build_app(wanted: str | None = None) -> typer.Typer:
    """With only the command `wanted`, if there is such a one, and otherwise with all."""
    app = command_group("UnifiedBus in software. Start with `softub demo`.")
    app.callback()(_softub)
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        module = import_module(f"softub.cli.{_COMMANDS[name]}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            # Options after the name of a program are that program's.
            settings = {"allow_interspersed_args": name not in ("run", "capture")}
            app.command(context_settings=settings)(getattr(module, name))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"softub {__version__}")
        raise typer.Exit


def _softub(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Holds the options that come before a command."""
