"""Samples of this user's devices and fabrics, for `top`, `metrics` and `doctor`."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import softub
from softub._base import eid_text, fabric_name, listed
from softub._core import control, eid_address
from softub.fabric import LiveBackend, address_of

# The seconds that a device has to answer, and a part.
_DEVICE_TIMEOUT = 2.0
PART_TIMEOUT = 3.0
# Among the counters, these are amounts at one moment.
GAUGES = frozenset({"registered_bytes", "queued_bytes", "peak_queued_bytes", "credits"})

Record = dict[str, Any]


class Sample(NamedTuple):
    time: float
    # By the names of their sockets. docs/guides/operations.md lists the keys of both.
    devices: dict[str, Record]
    fabrics: dict[str, Record]


class Watcher:
    """With `pids`, only those processes and their fabrics. With `fabric`, only that one.

    Of a fabric across hosts it reads the part on this one, unless `every_part`.
    """

    def __init__(
        self,
        pids: Sequence[int] | None,
        fabric: str | None,
        *,
        every_part: bool = False,
        devices: bool = True,
    ) -> None:
        self._every_part = every_part
        self._asks_devices = devices
        self._pids = pids or None
        self._fabric = None if fabric is None else fabric_name(fabric)
        # A device that does not answer is still shown by what it last said it was.
        self._known: dict[str, Record] = {}
        self.parts: dict[str, LiveBackend] = {}
        for pid in pids or ():
            control.sockets_of(pid)
        if fabric is not None:
            with suppress(softub.Timeout):
                self._part(fabric)

    @property
    def scope(self) -> str:
        """Where it looks, in words."""
        place = "for this user in this network namespace"
        if self._pids:
            place = f"in process {listed(map(str, self._pids))}, whose children are not included"
        return place if self._fabric is None else f"under the name {self._fabric!r} {place}"

    def sample(self) -> Sample:
        devices = self._devices() if self._asks_devices else {}
        moment = time.monotonic()
        if self._fabric is not None:
            names = {self._fabric}
        elif self._pids:
            names = {device["fabric"] for device in devices.values() if device["fabric"]}
        else:
            prefix = address_of("")[1:]
            names = {name.removeprefix(prefix) for name in control.listeners(prefix)}
        fabrics = {name: found for name in sorted(names) if (found := self._inspect(name))}
        self.parts = {name: part for name, part in self.parts.items() if name in fabrics}
        for device in devices.values():
            if "counters" not in device and not device["fabric"]:
                device |= _place(device, fabrics)
        devices = {n: each for n, each in devices.items() if self._fabric in (None, each["fabric"])}
        return Sample(moment, devices, fabrics)

    def views(self, interval: float) -> Iterator[Record]:
        """`with_rates` of one interval after another."""
        before = self.sample()
        while True:
            time.sleep(interval)
            after = self.sample()
            yield with_rates(before, after)
            before = after

    def _devices(self) -> dict[str, Record]:
        owners = _owners(self._pids or ())
        names = list(owners if self._pids else control.device_sockets())
        answers = control.ask(names, b"status 1", _DEVICE_TIMEOUT)
        if not self._pids and any(answer.pid is None for answer in answers):
            owners = _owners(int(each.name) for each in Path("/proc").glob("[0-9]*"))
        answers = [a._replace(pid=a.pid or owners.get(a.socket)) for a in answers]
        self._known = {a.socket: _device(a, self._known.get(a.socket, {})) for a in answers}
        return dict(sorted(self._known.items(), key=lambda item: (item[1]["pid"] or 0, item[0])))

    def _part(self, name: str) -> LiveBackend:
        if name not in self.parts:
            self.parts[name] = LiveBackend(name, timeout=PART_TIMEOUT)
        return self.parts[name]

    def _inspect(self, name: str) -> Record | None:
        try:
            found = self._part(name).inspect()
        except softub.Timeout:
            return {"name": name, "state": "silent", "nodes": {}}
        except softub.Error:
            return None
        moment = time.monotonic()
        if self._every_part:
            found["nodes"] |= _far_nodes(self.parts[name])
        return {"name": name, "state": "running", "time": moment, **found}


def _far_nodes(part: LiveBackend) -> Record:
    """Those of a part that does not answer are left out."""
    nodes: Record = {}
    silent = set()
    for index, node in enumerate(part.plan.topology.nodes):
        if not part.plan.runs(index) and node.part not in silent:
            try:
                nodes |= part.inspect(index)["nodes"]
            except softub.Error:
                silent.add(node.part)
    return nodes


def _place(device: Record, fabrics: dict[str, Record]) -> Record:
    """The fabric and node of a device that has never answered, from the nodes' Entities."""
    for name, fabric in fabrics.items():
        for node, held in fabric["nodes"].items():
            if any(
                (e["eid"], e["pid"]) == (device["eid"], device["pid"]) for e in held["entities"]
            ):
                return {"fabric": name, "node": node}
    return {}


def _owners(pids: Iterable[int]) -> dict[str, int]:
    owners: dict[str, int] = {}
    for pid in pids:
        # It may have exited.
        with suppress(softub.Error):
            owners |= dict.fromkeys(control.sockets_of(pid), pid)
    return owners


def _device(answer: control.Answer, known: Record) -> Record:
    pid = answer.pid
    device: Record = {key: known.get(key) for key in ("fabric", "node", "name", "partition")}
    device |= {
        "pid": pid,
        "program": _program(pid),
        "eid": eid_text(answer.eid),
        "address": eid_address(answer.eid),
    }
    if answer.text is None:
        return device | {"state": "stopped" if pid and control.is_stopped(pid) else "silent"}
    if answer.text == control.REFUSED:
        return device | {"state": "incompatible"}
    status: Record = json.loads(answer.text.decode(errors="replace"))
    for peer in (*status["peers"], *status["linked"], *status["lost"]):
        peer["eid"] = eid_text(int(peer["eid"], 16))
    state = "running" if status.pop("port_up") else "port down"
    return device | status | {"fabric": status["fabric"] or None, "state": state}


def _program(pid: int | None) -> str:
    """Its name, and Python's script or module. No other argument, since one may be a ticket."""
    try:
        name = Path(f"/proc/{pid}/comm").read_bytes().removesuffix(b"\n")
        words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[1:]
    except OSError:
        return "?"
    if name.startswith(b"python"):
        # A process that is exiting has an empty command line.
        for word, following in pairwise([*words, b""]):
            if word in (b"-c", b"-"):
                break
            if word == b"-m" or word.endswith(b".py"):
                name = following if word == b"-m" else os.path.basename(word)
                break
    return name.decode(errors="replace")


def port_name(node: str, port: Record) -> str:
    return f"{node}:{port['port']} > {port['to']}"


def counters_of(port: Record) -> dict[str, float]:
    return {key: value for key, value in port.items() if key not in ("port", "to", "up")}


def with_rates(before: Sample, after: Sample) -> Record:
    """`after` as JSON, with "rates" for each second since `before` beside all counters."""

    def rates(now: dict[str, float], then: dict[str, float], seconds: float) -> Record:
        """A counter that is new has counted from zero."""
        return {k: max(0, n - then.get(k, 0)) / seconds for k, n in now.items() if k not in GAUGES}

    seconds = after.time - before.time
    devices = []
    for key, device in after.devices.items():
        if "counters" in device:
            was = before.devices.get(key, {"counters": {}, "jetties": []})
            # A device that did not answer before has no baseline, so its rates are zero.
            was = was if "counters" in was else device
            posted = {jetty["id"]: jetty["requests"] for jetty in was["jetties"]}
            # If the earlier list was truncated, a Jetty that it lacks may not be new.
            new = was.get("jetty_count", 0) == len(posted)
            jetties = []
            for jetty in device["jetties"]:
                then = posted.get(jetty["id"], 0 if new else jetty["requests"])
                jetties.append(jetty | {"rate": max(0, jetty["requests"] - then) / seconds})
            own = rates(device["counters"], was["counters"], seconds)
            device = device | {"rates": own, "jetties": jetties}
        devices.append(device)

    fabrics = []
    for key, fabric in after.fabrics.items():
        was = before.fabrics.get(key, fabric)
        was = was if was.get("pid") == fabric.get("pid") else fabric
        nodes = {}
        for name, node in fabric["nodes"].items():
            old = was["nodes"].get(name, node)
            span = fabric["time"] - was["time"] or seconds
            ports = [
                port | {"rates": rates(counters_of(port), counters_of(then), span)}
                for port, then in zip(node["ports"], old["ports"], strict=True)
            ]
            own = rates(node["counters"], old["counters"], span)
            nodes[name] = node | {"rates": own, "ports": ports}
        fabrics.append({k: v for k, v in fabric.items() if k != "time"} | {"nodes": nodes})
    return {"seconds": seconds, "devices": devices, "fabrics": fabrics}


def stalled(port: Record) -> float:
    """The share of the interval for which a port of `with_rates` had work and no credit."""
    return float(min(1, port["rates"]["stalled_seconds"]))
