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
from typing import NamedTuple, NoReturn

from softub._capture import DISSECTOR, capture_totals, create_capture, limits_text, sort_capture
from softub.cli._run import callers_environment, check_runnable

# The seconds between two looks at a fabric and its capture.
_LOOK_EVERY = 0.2


class Wish(NamedTuple):
    file: str
    ports: list[str]
    snaplen: int | None
    count_limit: int | None
    size: str | None
    as_json: bool


def of_program(wish: Wish, command: list[str]) -> NoReturn:
    limits = limits_text(wish.snaplen, wish.count_limit, wish.size)
    check_runnable(command[0])
    path = create_capture(wish.file)
    variables = callers_environment() | {
        "SOFTUB_CAPTURE": str(path),
        "SOFTUB_CAPTURE_LIMITS": limits,
        "SOFTUB_CAPTURE_PORTS": ",".join(wish.ports),
    }
    runner = [sys.executable, "-P", "-m", "softub", "run", "--", *command]
    with subprocess.Popen(runner, env=variables, close_fds=False) as program:
        # A terminal sends Ctrl-C to the program itself.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda number, _: program.send_signal(number))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    # This also removes a last packet that a dying writer cut short.
    capture_totals(path)
    try:
        sort_capture(path)
    except OSError as error:
        print(f"softub: the packets are not in order of time: {error.strerror}", file=sys.stderr)
    totals = capture_totals(path)
    # The program has stdout.
    print(_summary(wish, totals), file=sys.stderr)
    if not (totals["interfaces"] or totals["full"] or wish.as_json or program.returncode):
        print(
            "The program opened no device on the flat fabric, and simulated no packets. "
            "For a managed fabric, use --fabric NAME and no program.",
            file=sys.stderr,
        )
    sys.exit(program.returncode if program.returncode >= 0 else 128 - program.returncode)


def of_fabric(wish: Wish, name: str | None, duration: float | None) -> None:
    from softub.fabric import connect

    with connect(name or None) as fabric:
        name = fabric.name
        stop = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        with fabric.capture(
            wish.file, wish.ports, snaplen=wish.snaplen, count=wish.count_limit, size=wish.size
        ) as capture:
            deadline = time.monotonic() + (duration or math.inf)
            ports = capture.counters()["interfaces"]
            print(f"Capturing on {ports:,} of the ports of {name}. Ctrl-C stops.", file=sys.stderr)
            while capture.running and not stop.is_set():
                if (left := deadline - time.monotonic()) <= 0:
                    break
                time.sleep(min(left, _LOOK_EVERY))
        print(_summary(wish, capture.counters()))


def _summary(wish: Wish, totals: dict[str, int]) -> str:
    if wish.as_json:
        return json.dumps({"file": wish.file, **totals})
    text = f"{wish.file}: {totals['packets']:,} captured, {totals['dropped']:,} dropped."
    if totals["dropped"]:
        text += " The disk was slow or full; keep less of each packet with --snaplen."
    if totals["full"]:
        text += " It reached its limit of packets or size."
    return text


def dissector(install: bool, as_json: bool) -> None:
    path = DISSECTOR
    if install:
        folder = Path.home() / ".local/lib/wireshark/plugins"
        folder.mkdir(parents=True, exist_ok=True)
        path = shutil.copyfile(DISSECTOR, folder / DISSECTOR.name)
    print(json.dumps({"dissector": str(path)}) if as_json else path)
