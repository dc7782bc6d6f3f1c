"""The list of commands, and the options of the small ones.

Each imports its implementation only when it runs.
"""

from typing import Annotated

import typer
from typer import Argument, Option

from softub.cli import _capture_commands, _nic_command, _pool_commands
from softub.cli._failure import BadUsage
from softub.cli._managed import _commands as _fabric_commands
from softub.cli._operations import _commands as _operations_commands
from softub.cli._options import Cipher, DevicesOption, JsonOption, device_options
from softub.cli._perftest import _commands as _perf_commands
from softub.cli._plan import _commands as _plan_commands
from softub.cli._settings import Settings
from softub.cli._sim import _commands as _sim_commands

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


@app.command()
def demo(as_json: JsonOption = False) -> None:
    """Lend memory between two processes, and check every byte."""
    from softub.cli._walkthrough import _report

    _report.show(as_json)


app.command()(_perf_commands.perf)


@app.command(context_settings={"allow_interspersed_args": False})
@device_options()
def run(
    command: Annotated[
        list[str], Argument(metavar="PROGRAM", help="The program and its arguments.")
    ],
    mooncake: Annotated[
        bool, Option("--mooncake", help="Make Python's mooncake.engine softub's transfer engine.")
    ] = False,
    devices: DevicesOption = None,
    *,
    settings: Settings,
) -> None:
    """Run an unmodified URMA or OBMM program on softub.

    Use it as: softub run [OPTIONS] -- PROGRAM [ARGS]...

    The program replaces this process, so signals, stdin and the exit status are its own.
    """
    from softub.cli import _run

    _run.execute(command, settings, devices, mooncake)


@app.command()
@device_options()
def env(
    lib_dir: Annotated[bool, Option("--lib-dir", help="Print only the library folder.")] = False,
    include_dir: Annotated[
        bool, Option("--include-dir", help="Print only the header folder.")
    ] = False,
    devices: DevicesOption = None,
    *,
    settings: Settings,
    as_json: JsonOption = False,
) -> None:
    """Print the settings for building and running URMA and OBMM programs.

    Use it as: eval "$(softub env)"
    """
    from softub.cli import _environment

    if lib_dir and include_dir:
        raise BadUsage("give --lib-dir or --include-dir, not both")
    if lib_dir:
        _environment.show_folder("lib", as_json)
    elif include_dir:
        _environment.show_folder("include", as_json)
    else:
        _environment.show(settings, devices, as_json)


@app.command()
def keygen(
    file: Annotated[str, Argument(metavar="FILE", help="A new file, which only you can read.")],
    cipher: Annotated[Cipher, Option(help="The cipher of every packet.")] = Cipher.aes,
    rekey: Annotated[
        str, Option(metavar="SIZE", help="A sender changes its keys after this much.")
    ] = "4GiB",
    as_json: JsonOption = False,
) -> None:
    """Make a fabric key, which encrypts and authenticates all that goes between hosts."""
    from softub.cli import _keygen

    _keygen.write(file, cipher, rekey, as_json)


app.command()(_nic_command.nic)


@app.command()
def inject(
    pid: Annotated[int, Argument(metavar="PID", min=1, help="A C or Python program on softub.")],
    rules: Annotated[
        str, Argument(metavar="RULES", help="As in status=ack_timeout,after=100, or none.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Make the devices of a running program fail on demand.

    Rules are separated by semicolons, and add to those that are waiting; none removes those.
    """
    from softub.cli import _inject

    _inject.inject(pid, rules, as_json)


app.command()(_operations_commands.top)
app.command()(_operations_commands.metrics)
app.command()(_operations_commands.doctor)
app.command(context_settings={"allow_interspersed_args": False})(_capture_commands.capture)
app.command()(_capture_commands.dissector)
app.add_typer(_fabric_commands.app, name="fabric")
app.add_typer(_plan_commands.app, name="plan")
app.add_typer(_pool_commands.app, name="pool")
app.add_typer(_sim_commands.app, name="sim")
