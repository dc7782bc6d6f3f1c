"""The options of `softub capture` and `softub dissector`."""

from typing import Annotated

from typer import Argument, Option

from softub.cli._failure import BadUsage
from softub.cli._options import JsonOption


def capture(
    file: Annotated[str, Option("--write", "-w", metavar="FILE", help="The pcapng file to make.")],
    command: Annotated[
        list[str] | None, Argument(metavar="PROGRAM", help="The program and its arguments.")
    ] = None,
    fabric: Annotated[
        str | None, Option(metavar="NAME", help="The running fabric.  [default: SOFTUB_FABRIC]")
    ] = None,
    ports: Annotated[
        list[str] | None,
        Option("--interface", "-i", metavar="NODE[:PORT]", help="Only these; * is a wildcard."),
    ] = None,
    snaplen: Annotated[
        int | None, Option("--snaplen", "-s", metavar="BYTES", help="How much of a packet to keep.")
    ] = None,
    count: Annotated[
        int | None, Option("--count", "-c", metavar="N", help="Record at most N packets.")
    ] = None,
    size: Annotated[
        str | None, Option(metavar="BYTES", help="The most that the file holds.  [default: 1GiB]")
    ] = None,
    duration: Annotated[
        float | None, Option(metavar="SECONDS", help="Stop capturing a fabric after this long.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Record packets for Wireshark: a program's, a simulation's or a running fabric's.

    Use it as: softub capture -w FILE -- PROGRAM [ARGS]...

    With no program, it records a managed fabric until Ctrl-C or a limit.
    """
    from softub.cli import _capture

    if file == "-":
        raise BadUsage("a capture needs a file; to watch it grow, use `tail -c +1 -f FILE`")
    if command and (fabric is not None or duration is not None):
        raise BadUsage("--fabric and --duration are for a running fabric; leave the program out")
    if duration is not None and not duration > 0:
        raise BadUsage("--duration must be above 0")
    wish = _capture.Wish(file, ports or [], snaplen, count, size, as_json)
    if command:
        _capture.of_program(wish, command)
    else:
        _capture.of_fabric(wish, fabric, duration)


def dissector(
    install: Annotated[
        bool, Option("--install", help="Copy it to your folder of Wireshark plugins.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print the path of the Wireshark dissector, or install it."""
    from softub.cli import _capture

    _capture.dissector(install, as_json)
