"""The handle on a managed fabric, live or in virtual time."""

import itertools
import math
import os
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from softub._base import (
    SECOND,
    Closed,
    InvalidSetting,
    Resource,
    Timeout,
    checked_name,
    listed,
    public,
)
from softub._capture import create_capture, limits_text
from softub._coord import checked
from softub._core import Device, Ticket, parse_ticket
from softub._topology import Topology
from softub.fabric import _requests
from softub.fabric._backend import Backend
from softub.fabric._capture import Capture

# How long the UBFM has to answer, in seconds.
DEFAULT_WAIT = 30.0
_LONGEST_WAIT = 1e6


@public("softub.fabric")
class Fabric(Resource):
    """Switches, hosts and their manager, from `softub.fabric.start` or `softub.sim.start`."""

    def __init__(self, topology: Topology, backend: Backend, name: str | None = None) -> None:
        self._name = name
        self._topology = topology
        self._running: Backend | None = backend
        self._indexes = {node.name: index for index, node in enumerate(topology.nodes)}
        self._devices: weakref.WeakValueDictionary[int, Device] = weakref.WeakValueDictionary()
        self._captures: list[Capture] = []
        self._serials = itertools.count()
        # The serials of the last time that a cable went in, and of the last that has settled.
        self._recabled = self._settled = next(self._serials)

    @property
    def name(self) -> str | None:
        """What `softub.open`, SOFTUB_FABRIC and `connect` know it by. None in virtual time."""
        return self._name

    @property
    def now(self) -> float:
        """The seconds since the fabric started, real or virtual."""
        return self._backend.now / SECOND

    def sleep(self, seconds: float) -> None:
        """Let that much of the fabric's time pass."""
        self._backend.sleep(_picoseconds("seconds", seconds))

    def open(
        self,
        node: str,
        *,
        name: str | None = None,
        partition: str | None = None,
        timeout: float | None = None,
        inject: str | None = None,
        max_registered: int | str | None = None,
        queue_depth: int | None = None,
        moderation: float | None = None,
        eid_cache: int | None = None,
    ) -> Device:
        """Make a device on a host.

        name: what access lists and tickets know it by. A name keeps its EID when it is opened
            again, on any host.
        partition: it reaches only devices of the same one. The default is the topology's rule for
            the name, or else "default".

        The rest are as for `softub.open`, and default to the topology's settings.
        """
        index = self._index(node)
        if self._topology.nodes[index].kind != "host":
            hosts = listed(n.name for n in self._topology.nodes if n.kind == "host")
            raise InvalidSetting(f"open on {node}: a switch has no devices; the hosts are {hosts}")
        for what, text in (("an endpoint's name", name), ("a partition's name", partition)):
            if text is not None:
                checked_name(what, text)
        if self._recabled != self._settled:
            self.settle()
        settings = {
            "timeout": timeout,
            "inject": inject,
            "max_registered": max_registered,
            "queue_depth": queue_depth,
            "moderation": moderation,
            "eid_cache": eid_cache,
        }
        device = self._backend.open(index, name, partition, settings)
        self._devices[next(self._serials)] = device
        if self._name is None:
            device._opened_by = weakref.ref(self)
        return device

    def link_down(self, a: str, b: str) -> None:
        """Pull every cable between two nodes, and return at once."""
        self._backend.set_link(*self._neighbours(a, b), False)

    def link_up(self, a: str, b: str) -> None:
        """Restore every cable between two nodes, and return at once. The links then train."""
        self._backend.set_link(*self._neighbours(a, b), True)
        self._recabled = next(self._serials)

    def unplug(self, node: str) -> None:
        """Take a node out of the fabric, and return at once. Its devices stay open."""
        self._backend.set_present(self._index(node), False)

    def plug(self, node: str) -> None:
        """Put a node back, and return at once. Cables that `link_down` pulled stay out."""
        self._backend.set_present(self._index(node), True)
        self._recabled = next(self._serials)

    def settle(self, timeout: float = DEFAULT_WAIT) -> None:
        """Wait until the links have trained and the UBFM has installed routes to match."""
        backend = self._backend
        deadline = backend.now + _picoseconds("timeout", timeout)
        recabled = self._recabled
        if ports := backend.await_links(max(0, deadline - backend.now)):
            names = listed(f"{self._topology.nodes[node].name}:{port}" for node, port in ports)
            raise Timeout(
                f"settle: after {timeout:g} s the links at {names} have not come up or gone down; "
                "wait longer, or check their error rates and that their parts are running"
            )
        self._ask({"op": "settle"}, max(0, deadline - backend.now))
        self._settled = recabled

    def allow(self, name: str, peers: str | Iterable[str] | None) -> None:
        """Let only `peers` send requests to the endpoint `name`, or with None, its whole partition.

        `peers` are names, with * and ? as wildcards. Neither side need be open yet.
        """
        self._ask(
            {"op": "allow", "name": name, "patterns": None if peers is None else _list(peers)}
        )

    def publish(
        self, device: Device, label: str, ticket: Ticket | str, *, to: str | Iterable[str] = "*"
    ) -> None:
        """Have the UBFM hand `ticket` to the endpoints named in `to`, while `device` is open."""
        text = str(parse_ticket(ticket))
        self._ask({"op": "publish", **self._about(device, label), "ticket": text, "to": _list(to)})

    def fetch(self, device: Device, label: str) -> Ticket:
        """Return the ticket published under `label`. Raises AccessDenied if `device` may not."""
        return Ticket.parse(self._ask({"op": "fetch", **self._about(device, label)})["ticket"])

    def withdraw(self, device: Device, label: str) -> None:
        """Stop handing out what `device` published. Copies already fetched work until revoked."""
        self._ask({"op": "withdraw", **self._about(device, label)})

    def describe(self) -> dict[str, Any]:
        """What the UBFM has discovered and assigned so far, ready for `json.dumps`."""
        return self._ask({"op": "describe"})

    def counters(self, node: str | None = None) -> dict[str, Any]:
        """A node's totals, with each port's under "ports". With no node, every node's by name."""
        if node is not None:
            return self._backend.counters(self._index(node))
        return {name: self._backend.counters(index) for name, index in self._indexes.items()}

    def trace(self) -> list[tuple[float, str, int, int, int]]:
        """The time, node, port, size and virtual lane of every frame that was put on a link."""
        frames = self._backend.trace()
        if frames is None:
            raise InvalidSetting("trace: none is recorded; use softub.sim.start(..., trace=True)")
        names = list(self._indexes)
        return [
            (time / SECOND, names[node], port, size, vl) for time, node, port, size, vl in frames
        ]

    def capture(
        self,
        file: str | os.PathLike[str],
        ports: str | Iterable[str] = (),
        *,
        snaplen: int | None = None,
        count: int | None = None,
        size: int | str | None = None,
    ) -> Capture:
        """Record packets in a new pcapng file, until the result or this handle is closed.

        ports: each NODE or NODE:PORT, with * and ? as wildcards. The default is all on this host.
        snaplen: the bytes to keep of each packet.
        count, size: the most packets and bytes that the file holds. The default is 1 GiB.
        """
        limits = limits_text(snaplen, count, size)
        capture = Capture(
            *self._backend.capture(lambda: create_capture(file), limits, _list(ports))
        )
        self._captures = [each for each in self._captures if not each._recording.ended] + [capture]
        return capture

    def close(self) -> None:
        """Close the devices that `open` made, and then the fabric, unless `connect` gave it."""
        backend, self._running = self._running, None
        if backend is not None:
            with ExitStack() as stack:
                stack.callback(backend.close)
                for capture in self._captures:
                    stack.enter_context(capture)
                for device in self._own_devices():
                    stack.callback(device.close)

    def __repr__(self) -> str:
        return f"<Fabric {self._topology.name}{'' if self._running else ', closed'}>"

    @property
    def _backend(self) -> Backend:
        if self._running is None:
            raise Closed("the fabric is closed; start another")
        return self._running

    def _ask(self, request: _requests.Request, timeout: int | None = None) -> _requests.Reply:
        reply = self._backend.ask(
            request, int(DEFAULT_WAIT * SECOND) if timeout is None else timeout
        )
        if reply is None:
            raise _requests.no_answer(request["op"])
        return checked(reply)

    def _own_devices(self) -> list[Device]:
        # A copy made in one step, since another thread may be opening one.
        return [device for ref in self._devices.valuerefs() if (device := ref()) is not None]

    def _about(self, device: Device, label: str) -> dict[str, str]:
        if not isinstance(device, Device):
            raise TypeError(f"expected a Device, got {type(device).__name__}")
        # Its EID may be another device's by now, or in this fabric.
        device._native.check_open()
        if device not in self._own_devices():
            raise InvalidSetting(f"{device!r} was not opened by this fabric; use one that was")
        return {"eid": device.eid, "label": checked_name("a label", label)}

    def _index(self, node: str) -> int:
        if not isinstance(node, str) or node not in self._indexes:
            nodes = listed(self._indexes)
            raise InvalidSetting(f"the fabric has no node {node!r}; its nodes are {nodes}")
        return self._indexes[node]

    def _neighbours(self, a: str, b: str) -> tuple[int, int]:
        first, second = self._index(a), self._index(b)
        links = self._topology.links
        others = {k.b for k in links if k.a == first} | {k.a for k in links if k.b == first}
        if second not in others:
            names = listed(self._topology.nodes[other].name for other in sorted(others))
            raise InvalidSetting(f"no cable joins {a} and {b}; {a} has cables to {names}")
        return first, second


def _picoseconds(what: str, seconds: float) -> int:
    if math.isnan(seconds) or not 0 <= seconds <= _LONGEST_WAIT:
        raise ValueError(f"{what} must be from 0 to {_LONGEST_WAIT:,.0f}, got {seconds}")
    return round(seconds * SECOND)


def _list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
