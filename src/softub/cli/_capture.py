"""`softub capture` and `softub dissector`."""

import json
import math
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Argument, Option

from softub import _capture
from softub import fabric as fabrics
from softub.cli._failure import BadUsage
from softub.cli._options import JsonOption
from softub.cli._run import callers_environment, check_runnable

# The seconds between two looks at a fabric and its capture.
_POLL_INTERVAL = 0.2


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
    if file == "-":
        raise BadUsage("a capture needs a file; to watch it grow, use `tail -c +1 -f FILE`")
    if command and (fabric is not None or duration is not None):
        raise BadUsage("--fabric and --duration are for a running fabric; leave the program out")
    if duration is not None and not duration > 0:
        raise BadUsage("--duration must be above 0")
    if command:
        _of_program(command, file, ports or [], _capture.limits_text(snaplen, count, size), as_json)
    with fabrics.connect(fabric or None) as running:
        stop = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        with running.capture(file, ports or [], snaplen=snaplen, count=count, size=size) as taken:
            deadline = time.monotonic() + (duration or math.inf)
            where = f"{taken.counters()['interfaces']:,} of the ports of {running.name}"
            print(f"Capturing on {where}. Ctrl-C stops.", file=sys.stderr)
            while taken.running and not stop.is_set() and (left := deadline - time.monotonic()) > 0:
                time.sleep(min(left, _POLL_INTERVAL))
        print(_summary(file, taken.counters(), as_json))


def _of_program(
    command: list[str], file: str, ports: list[str], limits: str, as_json: bool
) -> NoReturn:
    check_runnable(command[0])
    path = _capture.create_capture(file)
    variables = callers_environment() | {
        "SOFTUB_CAPTURE": str(path),
        "SOFTUB_CAPTURE_LIMITS": limits,
        "SOFTUB_CAPTURE_PORTS": ",".join(ports),
    }
    runner = [sys.executable, "-P", "-m", "softub", "run", "--", *command]
    with subprocess.Popen(runner, env=variables, close_fds=False) as program:
        # A terminal sends Ctrl-C to the program itself.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda number, _: program.send_signal(number))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    # This also removes a last packet that a dying writer cut short.
    _capture.capture_totals(path)
    try:
        _capture.sort_capture(path)
    except OSError as error:
        print(f"softub: the packets are not in order of time: {error.strerror}", file=sys.stderr)
    totals = _capture.capture_totals(path)
    # The program has stdout.
    print(_summary(file, totals, as_json), file=sys.stderr)
    if not (totals["interfaces"] or totals["full"] or as_json or program.returncode):
        print(
            "The program opened no device on the flat fabric, and simulated no packets. "
            "For a managed fabric, use --fabric NAME and no program.",
            file=sys.stderr,
        )
    sys.exit(program.returncode if program.returncode >= 0 else 128 - program.returncode)


def _summary(file: str, totals: dict[str, int], as_json: bool) -> str:
    if as_json:
        return json.dumps({"file": file, **totals})
    text = f"{file}: {totals['packets']:,} captured, {totals['dropped']:,} dropped."
    if totals["dropped"]:
        text += " The disk was slow or full; keep less of each packet with --snaplen."
    if totals["full"]:
        text += " It reached its limit of packets or size."
    return text


def dissector(
    install: Annotated[
        bool, Option("--install", help="Copy it to your folder of Wireshark plugins.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print the path of the Wireshark dissector, or install it."""
    path = _capture.DISSECTOR
    if install:
        folder = Path.home() / ".local/lib/wireshark/plugins"
        folder.mkdir(parents=True, exist_ok=True)
        path = shutil.copyfile(path, folder / path.name)
    print(json.dumps({"dissector": str(path)}) if as_json else path)
