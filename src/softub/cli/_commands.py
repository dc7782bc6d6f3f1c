"""Every command's options. Each imports its implementation only when it runs."""

from typing import Annotated

import typer
from typer import Argument, Option

from softub.cli import _capture_commands, _nic_command, _pool_commands
from softub.cli._failure import BadUsage
from softub.cli._managed import _commands as _fabric_commands
from softub.cli._operations import _commands as _operations_commands
from softub.cli._options import (
    AddressOption,
    Cipher,
    DevicesOption,
    FabricOption,
    FaultsOption,
    JsonOption,
    KeyOption,
    NameOption,
    NodeOption,
    PartitionOption,
    PathOption,
    TimeoutOption,
    TrustedOption,
)
from softub.cli._perftest._plan import DEFAULT_PORT, Atomic, Test
from softub.cli._plan import _commands as _plan_commands
from softub.cli._settings import Settings
from softub.cli._sim import _commands as _sim_commands

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"allow_interspersed_args": False})(_capture_commands.capture)
app.command()(_capture_commands.dissector)
app.add_typer(_fabric_commands.app, name="fabric")
app.add_typer(_plan_commands.app, name="plan")
app.add_typer(_pool_commands.app, name="pool")
app.add_typer(_sim_commands.app, name="sim")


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


@app.command()
def perf(
    test: Annotated[Test | None, Argument(metavar="TEST")] = None,
    size: Annotated[
        str | None,
        Option(
            "--size",
            "-s",
            metavar="BYTES",
            help="As in 512, 64K or 4MiB.  [default: latency 2, bandwidth 64K, atomics 8]",
        ),
    ] = None,
    all_sizes: Annotated[
        bool, Option("--all", "-a", help="Every power of two from 2 up to --size, or to 64K.")
    ] = False,
    iterations: Annotated[
        int | None,
        Option(
            "--iterations",
            "-n",
            metavar="N",
            help="Requests of each size.  [default: latency 10000, bandwidth 50000]",
        ),
    ] = None,
    duration: Annotated[
        float | None,
        Option("--duration", "-D", metavar="SECONDS", help="Run each size this long instead."),
    ] = None,
    depth: Annotated[
        int | None,
        Option("--depth", "-T", metavar="N", help="Requests in flight.  [default: bandwidth 128]"),
    ] = None,
    atomic: Annotated[
        Atomic | None,
        Option("--atomic", "-A", help="Fetch-add or compare-and-swap.  [default: faa]"),
    ] = None,
    heap: Annotated[
        bool, Option("--heap", help="Target registered heap memory instead of shared memory.")
    ] = False,
    listen: Annotated[
        bool, Option("--listen", help="Wait for one client, and serve the test that it asks for.")
    ] = False,
    server: Annotated[
        str | None, Option("--server", "-S", metavar="HOST", help="The host that runs --listen.")
    ] = None,
    port: Annotated[
        int, Option("--port", "-P", metavar="PORT", min=0, max=65535, help="TCP port for set-up.")
    ] = DEFAULT_PORT,
    path: PathOption = None,
    address: AddressOption = None,
    key: KeyOption = None,
    trusted: TrustedOption = None,
    faults: FaultsOption = None,
    timeout: TimeoutOption = None,
    fabric: FabricOption = None,
    node: NodeOption = None,
    name: NameOption = None,
    partition: PartitionOption = None,
    peer_node: Annotated[
        str | None,
        Option(metavar="HOST", help="The host of its own peer.  [default: the last other one]"),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure latency or bandwidth, on one host or two.

    TEST is write_lat, read_lat, send_lat, atomic_lat, write_bw, read_bw, send_bw or atomic_bw.
    On one host it starts its own peer. On two, run --listen on one and -S HOST on the other, each
    with its own --address, and with --key or --trusted.

    The transfer engine's test has options of its own: see softub perf transfer --help.
    """
    from softub.cli._perftest import _ends, _plan

    settings = Settings(path, address, trusted, faults, timeout, fabric, node, name, partition, key)
    if peer_node is not None and (listen or server is not None or not settings.managed_by):
        raise BadUsage("--peer-node goes with --node, and with neither --listen nor -S")
    if listen and server is not None:
        raise BadUsage("give --listen on one host and -S on the other, not both here")
    if listen:
        _ends.listen(test, settings, port, as_json)
    elif test is None:
        raise BadUsage(f"name a test: {', '.join(Test)} or transfer")
    else:
        plan = _plan.plan(test, size, all_sizes, iterations, duration, depth, atomic, heap)
        _ends.measure(plan, settings, server, port, peer_node, as_json)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str], Argument(metavar="PROGRAM", help="The program and its arguments.")
    ],
    mooncake: Annotated[
        bool, Option("--mooncake", help="Make Python's mooncake.engine softub's transfer engine.")
    ] = False,
    devices: DevicesOption = None,
    path: PathOption = None,
    address: AddressOption = None,
    key: KeyOption = None,
    trusted: TrustedOption = None,
    faults: FaultsOption = None,
    timeout: TimeoutOption = None,
    fabric: FabricOption = None,
    node: NodeOption = None,
    name: NameOption = None,
    partition: PartitionOption = None,
) -> None:
    """Run an unmodified URMA or OBMM program on softub.

    Use it as: softub run [OPTIONS] -- PROGRAM [ARGS]...

    The program replaces this process, so signals, stdin and the exit status are its own.
    """
    from softub.cli import _run

    settings = Settings(path, address, trusted, faults, timeout, fabric, node, name, partition, key)
    _run.execute(command, settings, devices, mooncake)


@app.command()
def env(
    lib_dir: Annotated[bool, Option("--lib-dir", help="Print only the library folder.")] = False,
    include_dir: Annotated[
        bool, Option("--include-dir", help="Print only the header folder.")
    ] = False,
    devices: DevicesOption = None,
    path: PathOption = None,
    address: AddressOption = None,
    key: KeyOption = None,
    trusted: TrustedOption = None,
    faults: FaultsOption = None,
    timeout: TimeoutOption = None,
    fabric: FabricOption = None,
    node: NodeOption = None,
    name: NameOption = None,
    partition: PartitionOption = None,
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
        settings = Settings(
            path, address, trusted, faults, timeout, fabric, node, name, partition, key
        )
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
