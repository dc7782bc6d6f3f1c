"""`softub top`."""

import json
import shutil
import sys
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Option

from softub import _observe
from softub._base import phrases
from softub.cli._options import (
    IntervalOption,
    JsonOption,
    PidsOption,
    WatchedFabricOption,
)
from softub.cli._output import printable, table

_MAX_ROWS = 20
_LONGEST_CELL = 48

_Record = dict[str, Any]
_Row = Sequence[object]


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
    watcher = _observe.Watcher(pids, fabric)
    views = watcher.views(interval)
    nothing = f"No softub device or fabric is running {watcher.scope}."
    if as_json:
        print(json.dumps(next(views), indent=2))
    elif once or not sys.stdout.isatty():
        print(_text(next(views), None) or nothing)
    else:
        from rich.console import Console
        from rich.text import Text

        with Console().screen() as screen:
            screen.update(Text("Measuring..."))
            for view in views:
                text = _text(view, shutil.get_terminal_size().lines) or nothing
                screen.update(Text(text, no_wrap=True, overflow="crop"))


def _text(view: _Record, height: int | None) -> str:
    """On a screen of `height` lines, the tables share the room, and the busiest rows stay."""
    devices, fabrics = view["devices"], view["fabrics"]
    if not devices and not fabrics:
        return ""
    tables = [
        ("PID PROGRAM DEVICE REQ/s POSTED/s TX/s RX/s QUEUED RESENT/s REFUSED FAILED", 3),
        ("PID DEVICE JETTY STATE REQ/s QUEUED RECEIVES UNPOLLED", 4),
        ("FABRIC PORT TX/s QUEUED STALLS/s STALLED RETRIES DROPPED", 2),
        ("FABRIC NODE DROPPED", 3),
    ]
    rows = [_devices(devices), _jetties(devices), _ports(fabrics), _drops(fabrics)]
    limits = [len(devices), _MAX_ROWS, _MAX_ROWS, _MAX_ROWS]
    if height is not None:
        limits = [len(each) for each in rows]
        while sum(n + 3 for n in limits if n) + 1 > height and max(limits) > 1:
            limits[limits.index(max(limits))] -= 1
    lines = [f"softub top: rates over {view['seconds']:.1f} s; REFUSED and FAILED are totals"]
    for (headings, names), own, limit in zip(tables, rows, limits, strict=True):
        if own:
            cells = ([_cell(cell) for cell in row] for row in own[:limit])
            lines += ["", table([headings.split(), *cells], left=names)]
            lines += [f"and {len(own) - limit:,} more (see --json)"] if own[limit:] else []
    return "\n".join(lines)


def _devices(devices: list[_Record]) -> list[_Row]:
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


def _jetties(devices: list[_Record]) -> list[_Row]:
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


def _ports(fabrics: list[_Record]) -> list[_Row]:
    every = [
        (fabric["name"], _observe.port_name(name, port), port)
        for fabric in fabrics
        for name, node in fabric["nodes"].items()
        for port in node["ports"]
    ]
    every.sort(
        key=lambda each: (
            each[2]["up"],
            -_observe.stalled(each[2]),
            -each[2]["rates"]["bytes_sent"],
        )
    )
    silent: list[_Row] = [[each["name"], "silent"] for each in fabrics if not each["nodes"]]
    return silent + [
        [
            fabric,
            way,
            _bytes(port["rates"]["bytes_sent"]) if port["up"] else "down",
            _bytes(port["queued_bytes"]),
            _amount(port["rates"]["credit_stalls"]),
            f"{_observe.stalled(port):.0%}",
            _amount(port["link_retries"]),
            _amount(port["dropped"]),
        ]
        for fabric, way, port in every
    ]


def _drops(fabrics: list[_Record]) -> list[_Row]:
    return [
        [fabric["name"], name, f"{cause}={count:,}"]
        for fabric in fabrics
        for name, node in fabric["nodes"].items()
        for cause, count in node["counters"].items()
        if count
    ]


def _label(device: _Record) -> str:
    if not device["node"]:
        return str(device["address"])
    short_eid = device["eid"][-9:].lstrip("0:")
    return f"{device['name'] or f'::{short_eid}'}@{device['node']}"


def _amount(value: float) -> str:
    return phrases.scaled(value, 1000, ("", "k", "M", "G", "T")).replace(" ", "")


def _bytes(value: float) -> str:
    return f"{_amount(value)}B" if value else "0"


def _cell(value: object) -> str:
    text = printable(str(value))
    return text if len(text) <= _LONGEST_CELL else f"{text[:22]}...{text[-23:]}"
