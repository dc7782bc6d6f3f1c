"""The options of the commands that watch a machine. Each imports its implementation as it runs."""

from typing import Annotated

from typer import Option

from softub.cli._failure import BadUsage
from softub.cli._options import JsonOption, device_options
from softub.cli._settings import Settings

PidsOption = Annotated[
    list[int] | None,
    Option("--pid", metavar="PID", min=1, help="Only this process's devices. It can be repeated."),
]
WatchedFabricOption = Annotated[
    str | None, Option("--fabric", metavar="NAME", help="Only this managed fabric and its devices.")
]
IntervalOption = Annotated[
    float, Option("--interval", metavar="SECONDS", help="The time over which rates are taken.")
]


def checked_interval(seconds: float) -> float:
    if not 0.05 <= seconds <= 3600:
        raise BadUsage(f"--interval must be from 0.05 to 3600 seconds, got {seconds:g}")
    return seconds


def top(
    pids: PidsOption = None,
    fabric: WatchedFabricOption = None,
    interval: IntervalOption = 1.0,
    once: Annotated[bool, Option("--once", help="Print one interval, and exit.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Watch this user's devices, Jetties and fabrics, live.

    Programs need no preparation. Without a terminal, or with --json, it prints once.
    """
    from softub.cli._operations import _top
    from softub.cli._operations._watching import Watcher

    _top.show(Watcher(pids, fabric), checked_interval(interval), once, as_json)


def metrics(
    pids: PidsOption = None,
    fabric: WatchedFabricOption = None,
    host: Annotated[
        str,
        Option("--host", metavar="HOST", help="Where to listen. Whoever reaches it can read them."),
    ] = "127.0.0.1",
    port: Annotated[
        int, Option("--port", metavar="PORT", min=0, max=65535, help="0 picks a free one.")
    ] = 9542,
    trusted: Annotated[
        bool | None, Option("--trusted", help="Allow a --host beyond loopback.")
    ] = None,
    once: Annotated[bool, Option("--once", help="Print them, and exit.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print its URL as JSON.")] = False,
) -> None:
    """Serve the counters of `softub top` to Prometheus."""
    from softub.cli._operations import _metrics
    from softub.cli._operations._watching import Watcher

    if once and as_json:
        raise BadUsage("--once prints Prometheus's format; for JSON, use `softub top --json`")
    if once:
        _metrics.print_once(Watcher(pids, fabric))
    else:
        _metrics.serve(Watcher(pids, fabric), host, port, trusted, as_json)


@device_options(
    "address", "key", "trusted", "node", "name", "partition", fabric=WatchedFabricOption
)
def doctor(
    pids: PidsOption = None,
    peers: Annotated[
        list[str] | None,
        Option("--peer", metavar="EID", help="Also ping this device. It can be repeated."),
    ] = None,
    *,
    settings: Settings,
    machine: Annotated[bool, Option(help="Whether to try what the machine allows.")] = True,
    interval: IntervalOption = 1.0,
    since: Annotated[
        int, Option(metavar="SECONDS", min=1, help="How recently a lost peer counts as a fault.")
    ] = 60,
    as_json: JsonOption = False,
) -> None:
    """Check this machine, and find what is wrong with running devices and fabrics.

    It exits with 1 if it finds a fault. The options of a device are for the one that pings --peer.
    """
    from softub.cli._doctor import _round

    _round.run(pids, peers or [], settings, machine, checked_interval(interval), since, as_json)
