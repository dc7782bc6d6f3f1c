"""`softub top`."""

import json
import shutil
import sys
import time
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from softub.cli._operations._watching import Record, Watcher, printable, stalled, with_rates

_MOST_ROWS = 20
_LONGEST_CELL = 48

_Row = Sequence[object]


def show(watcher: Watcher, interval: float, once: bool, as_json: bool) -> None:
    views = _views(watcher, interval)
    nothing = f"No softub device or fabric is running {watcher.scope}."
    if as_json:
        print(json.dumps(next(views), indent=2))
    elif once or not sys.stdout.isatty():
        print("\n".join(_lines(next(views), None) or [nothing]))
    else:
        with Console().screen() as screen:
            screen.update(Text("Measuring..."))
            for view in views:
                lines = _lines(view, shutil.get_terminal_size().lines) or [nothing]
                screen.update(Text("\n".join(lines), no_wrap=True, overflow="crop"))


def _views(watcher: Watcher, interval: float) -> Iterator[Record]:
    before = watcher.sample()
    while True:
        time.sleep(interval)
        after = watcher.sample()
        yield with_rates(before, after)
        before = after


def _lines(view: Record, height: int | None) -> list[str]:
    """On a screen of `height` lines, the tables share the room, and the busiest rows stay."""
    devices, fabrics = view["devices"], view["fabrics"]
    if not devices and not fabrics:
        return []
    tables = [
        ("PID PROGRAM DEVICE REQ/s POSTED/s TX/s RX/s QUEUED RESENT/s REFUSED FAILED", 3),
        ("PID DEVICE JETTY STATE REQ/s QUEUED RECEIVES UNPOLLED", 4),
        ("FABRIC PORT TX/s QUEUED STALLS/s STALLED RETRIES DROPPED", 2),
        ("FABRIC NODE DROPPED", 3),
    ]
    rows = [_devices(devices), _jetties(devices), _ports(fabrics), _drops(fabrics)]
    most = [len(devices), _MOST_ROWS, _MOST_ROWS, _MOST_ROWS]
    if height is not None:
        most = [len(each) for each in rows]
        while sum(n + 3 for n in most if n) + 1 > height and max(most) > 1:
            most[most.index(max(most))] -= 1
    lines = [f"softub top: rates over {view['seconds']:.1f} s; REFUSED and FAILED are totals"]
    for (headings, names), own, limit in zip(tables, rows, most, strict=True):
        if own:
            lines += ["", *_table([headings.split(), *own[:limit]], names)]
            lines += [f"and {len(own) - limit:,} more (see --json)"] if own[limit:] else []
    return lines


def _devices(devices: list[Record]) -> list[_Row]:
    rows: list[_Row] = []
    for device in sorted(devices, key=lambda d: -sum(d.get("rates", {}).values())):
        row = [device["pid"] or "?", device["program"], _label(device)]
        if "rates" in device:
            rates, counters = device["rates"], device["counters"]
            row += [
                _amount(rates["requests"]),
                *(_bytes(rates[f"bytes_{way}"]) for way in ("requested", "sent", "received")),
                device["outstanding"],
                _amount(rates["retransmits"]),
                _amount(counters["access_denied"]),
                _amount(counters["requests_failed"]),
            ]
        rows.append(row if device["state"] == "running" else [*row, device["state"]])
    return rows


def _jetties(devices: list[Record]) -> list[_Row]:
    every = [(device, jetty) for device in devices for jetty in device.get("jetties", ())]
    every.sort(key=lambda pair: (-pair[1]["outstanding"], -pair[1]["rate"]))
    return [
        [
            device["pid"],
            _label(device),
            jetty["id"],
            jetty["state"],
            _amount(jetty["rate"]),
            f"{jetty['outstanding']}/{jetty['depth']}" if jetty["depth"] else "-",
            f"{jetty['receives']}/{jetty['receive_depth']}" if jetty["receive_depth"] else "-",
            jetty["completions"],
        ]
        for device, jetty in every
    ]


def _ports(fabrics: list[Record]) -> list[_Row]:
    every = [
        (fabric["name"], f"{name}:{port['port']} > {port['to']}", port)
        for fabric in fabrics
        for name, node in fabric["nodes"].items()
        for port in node["ports"]
    ]
    every.sort(key=lambda each: (each[2]["up"], -stalled(each[2]), -each[2]["rates"]["bytes_sent"]))
    silent: list[_Row] = [[each["name"], "silent"] for each in fabrics if not each["nodes"]]
    return silent + [
        [
            fabric,
            way,
            _bytes(port["rates"]["bytes_sent"]) if port["up"] else "down",
            _bytes(port["queued_bytes"]),
            _amount(port["rates"]["credit_stalls"]),
            f"{stalled(port):.0%}",
            _amount(port["link_retries"]),
            _amount(port["dropped"]),
        ]
        for fabric, way, port in every
    ]


def _drops(fabrics: list[Record]) -> list[_Row]:
    return [
        [fabric["name"], name, f"{cause}={count:,}"]
        for fabric in fabrics
        for name, node in fabric["nodes"].items()
        for cause, count in node["counters"].items()
        if count
    ]


def _label(device: Record) -> str:
    if not device["node"]:
        return str(device["address"])
    short_eid = device["eid"][-9:].lstrip("0:")
    return f"{device['name'] or f'::{short_eid}'}@{device['node']}"


def _amount(value: float) -> str:
    for unit in ("", "k", "M", "G"):
        if value < 999.5:
            return f"{value:.3g}{unit}"
        value /= 1000
    return f"{value:.0f}T"


def _bytes(value: float) -> str:
    return f"{_amount(value)}B" if value else "0"


def _table(rows: Sequence[_Row], names: int) -> list[str]:
    """The first `names` columns are set to the left. A row may stop short, or have one more."""
    cells = [[_cell(cell) for cell in row] for row in rows]
    columns = range(max(map(len, cells)))
    widths = [max(cell_len(row[n]) for row in cells if row[n:]) for n in columns]
    return [
        "  ".join(
            set_cell_size(cell, widths[n]) if n < names else cell.rjust(widths[n])
            for n, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]


def _cell(value: object) -> str:
    text = printable(str(value), sys.stdout.encoding)
    return text if len(text) <= _LONGEST_CELL else f"{text[:22]}...{text[-23:]}"
