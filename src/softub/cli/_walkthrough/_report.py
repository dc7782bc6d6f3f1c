"""`softub demo`: the walkthrough on both paths and across a fabric, side by side."""

import json
import os
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from softub.cli._walkthrough._fabric import TOPOLOGY, FabricFigures, walk_across
from softub.cli._walkthrough._home import LENT, MAPPED, WRITTEN
from softub.cli._walkthrough._walk import ADDS, ALICE, HOME, Walk, walk

_PATHS = ("direct", "wire")
# What each step does, and what was checked after it.
_STEPS = {
    "lend": (f"The Home lends {LENT >> 20} MiB", "Alice and Bob each hold a ticket"),
    "import": ("Alice imports her ticket", "it takes the path asked for"),
    "write": (
        f"She writes {WRITTEN >> 20} MiB in one request",
        "the Home finds it in its memory",
    ),
    "read": ("She reads it back", "every byte is the same"),
    "fetch_add": (
        "She adds atomically (median time)",
        f"all {ADDS:,} old values are right",
    ),
    "pointer": (
        "She loads, stores, adds by pointer",
        f"the Home finds her {MAPPED >> 20} MiB and sum",
    ),
    "rotate": ("The Home replaces Bob's TokenValue", "Bob is refused; Alice writes on"),
    "unregister": ("The Home unregisters the memory", "Alice is refused too"),
}
_ENDING = """
 [bold cyan]direct[/]  maps the Home's memory and copies straight into it
 [bold cyan]wire[/]    sends UB packets over loopback UDP, and the Home checks each one
 [bold cyan]fabric[/]  sends them from {alice} to {home} of {topology},
         whose spines carried {carried:,} of them

 [bold green]Every check passed.[/] Alice and Bob were two devices in process {user};
 the Home was process {homes[0]}, then {homes[1]}, then {homes[2]}.
 The write is timed once, page faults and all. For steady figures, run
 [bold]softub perf write_bw[/] or [bold]softub perf read_lat[/].
"""


def show(as_json: bool) -> None:
    if as_json:
        walks, found = _walk_all()
        sizes = {"bytes_lent": LENT, "bytes_written": WRITTEN}
        results = {"paths": [asdict(done) for done in walks], "fabric": asdict(found)}
        print(json.dumps({"pid": os.getpid(), **sizes, "verified": True, **results}, indent=2))
        return

    console = Console(highlight=False)
    console.print("\n [bold]softub demo[/]: one process borrows another's memory, on each path\n")
    walks, found = _walk_all()
    console.print(_table(walks, found, unicode=not console.options.ascii_only))
    places = {"alice": ALICE, "home": HOME, "topology": TOPOLOGY, "carried": found.spine_packets}
    homes = [done.home_pid for done in walks]
    console.print(_ENDING.format(user=os.getpid(), homes=homes, **places))


def _walk_all() -> tuple[list[Walk], FabricFigures]:
    flat = [walk(path) for path in _PATHS]
    across, found = walk_across()
    return [*flat, across], found


def _table(walks: list[Walk], found: FabricFigures, unicode: bool) -> Table:
    table = Table(
        box=box.SIMPLE_HEAD, show_edge=False, header_style="bold cyan", collapse_padding=True
    )
    table.add_column("step")
    for done in walks:
        table.add_column(done.path, justify="right", min_width=10, no_wrap=True)
    tick = "✓" if unicode else "ok:"

    def step_cell(action: str, check: str) -> Text:
        number = table.row_count + 1
        return Text.assemble((f"{number:2} {action}\n", "bold"), (f"   {tick} ", "green"), check)

    links = step_cell(
        "The links train and exchange credits", f"Link_Active, {found.credits:,} cells a lane"
    )
    table.add_row(links, "-", "-", f"{found.links} links")
    survey = step_cell(
        "The UBFM walks the fabric", f"{found.cnas} CNAs, {found.routes} routes, {found.eids} EIDs"
    )
    table.add_row(survey, "-", "-", f"{found.requests} requests")
    for step, (action, check) in _STEPS.items():
        cells = [step_cell(action, check)]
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
