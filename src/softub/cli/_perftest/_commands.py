"""The options of `softub perf`."""

from typing import Annotated

from typer import Argument, Option

from softub._core import Settings
from softub.cli._deadlines import with_short_timeout
from softub.cli._failure import BadUsage
from softub.cli._options import JsonOption, device_options
from softub.cli._perftest._plan import DEFAULT_PORT, Atomic, Test


@device_options()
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
    *,
    settings: Settings,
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

    if peer_node is not None and (listen or server is not None or not settings.managed_by):
        raise BadUsage("--peer-node goes with --node, and with neither --listen nor -S")
    if listen and server is not None:
        raise BadUsage("give --listen on one host and -S on the other, not both here")
    settings = with_short_timeout(settings)
    if listen:
        _ends.listen(test, settings, port, as_json)
    elif test is None:
        raise BadUsage(f"name a test: {', '.join(Test)} or transfer")
    else:
        plan = _plan.plan(test, size, all_sizes, iterations, duration, depth, atomic, heap)
        _ends.measure(plan, settings, server, port, peer_node, as_json)
