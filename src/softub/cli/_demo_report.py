"""`softub demo`: the walkthrough on both paths, side by side."""

import json
import os
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from softub.cli._demo import ADDS, Walk, walk
from softub.cli._demo_home import LENT, WRITTEN

_PATHS = ("direct", "wire")
# What each step does, and what was checked after it.
_STEPS = {
    "lend": (f"The Home lends {LENT >> 20} MiB", "Alice and Bob each hold a ticket to it"),
    "import": ("Alice imports her ticket", "the connection takes the path asked for"),
    "write": (
        f"She writes {WRITTEN >> 20} MiB in one request",
        "the Home finds it in its own memory",
    ),
    "read": ("She reads it back", "every byte is the same"),
    "fetch_add": (
        f"She adds atomically (median of {ADDS:,})",
        f"each old value is right; the Home sees {ADDS:,}",
    ),
    "rotate": ("The Home replaces Bob's TokenValue", "Bob is refused, and Alice writes on"),
    "unregister": ("The Home unregisters the memory", "Alice is refused too, and changes nothing"),
}
_ENDING = """
 [bold cyan]direct[/]  maps the Home's memory and copies straight into it
 [bold cyan]wire[/]    sends UB packets over loopback UDP, and the Home checks each one

 [bold green]Every check passed.[/] Alice and Bob were two devices in process {user};
 the Home was process {homes[0]}, then {homes[1]}.
 The write is timed once, page faults and all. For steady figures, run
 [bold]softub perf write_bw[/] or [bold]softub perf read_lat[/].
"""


def show(as_json: bool) -> None:
    if as_json:
        walks = [asdict(walk(path)) for path in _PATHS]
        sizes = {"bytes_lent": LENT, "bytes_written": WRITTEN}
        print(json.dumps({"pid": os.getpid(), **sizes, "verified": True, "paths": walks}, indent=2))
        return

    console = Console(highlight=False)
    console.print("\n [bold]softub demo[/]: one process borrows another's memory, on each path\n")
    direct, wire = (walk(path) for path in _PATHS)
    console.print(_table([direct, wire], unicode=not console.options.ascii_only))
    console.print(_ENDING.format(user=os.getpid(), homes=(direct.home_pid, wire.home_pid)))


def _table(walks: list[Walk], unicode: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="bold cyan")
    table.add_column("step")
    for done in walks:
        table.add_column(done.path, justify="right", min_width=10, no_wrap=True)
    tick = "✓" if unicode else "ok:"
    for number, (step, (action, check)) in enumerate(_STEPS.items(), start=1):
        cells = [Text.assemble((f"{number} {action}\n", "bold"), (f"  {tick} ", "green"), check)]
        for done in walks:
            seconds = done.seconds[step]
            cells.append(Text(_duration(seconds, unicode)))
            if step in ("write", "read"):
                cells[-1].append(f"\n{WRITTEN / seconds / 2**30:.2f} GiB/s", "dim")
        table.add_row(*cells)
    return table


def _duration(seconds: float, unicode: bool) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.1f} ms"
    return f"{seconds * 1e6:.1f} {'µs' if unicode else 'us'}"
