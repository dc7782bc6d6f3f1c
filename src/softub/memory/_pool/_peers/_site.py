"""A process's place in a pool: its fabric, node and store, and its distance from others."""

import hashlib
import os
import socket
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from softub._base import InvalidSetting, is_flat, is_loopback, join_address
from softub._coord import Url, keepers
from softub._core import Device, Key, eid_host, locate, locator_of
from softub._core import open as open_device
from softub.memory._pool._directory._default_store import default_store
from softub.memory._pool._directory._directory import Directory
from softub.memory._pool._records._state import Peer, new_id

if TYPE_CHECKING:
    from softub.fabric import Plan


@dataclass(frozen=True)
class Site:
    """Its fields travel to other processes as JSON, so none may grow with the fabric."""

    pool: str
    # The text of a `Url`, which may hold a password.
    store: str = field(repr=False)
    timeout: float
    # The absolute path of the fabric's key, if it has one.
    key: str = ""
    # On the flat fabric. It may have a range of ports, and a lender's one port.
    address: str = ""
    # On a managed one.
    fabric: str = ""
    node: str = ""
    partition: str = ""
    trusted: bool = False

    @classmethod
    def of(cls, device: Device, pool: str, store: str) -> Self:
        store = store or os.environ.get("SOFTUB_POOL_STORE", "")
        store = store and Url.parse(store, "file").text
        if is_flat(device._native.eid):
            address, (low, high) = eid_host(device._native.eid), device._native.ports
            if low:
                address = join_address(address, f"{low}-{high}")
            key, trusted = device._trust
            store = store or _own_store()
            return cls(pool, store, device.timeout, key.path, address, trusted=trusted)
        if not device._fabric:
            raise InvalidSetting("a pool's lenders are processes, so it cannot run in virtual time")

        from softub.fabric import connect  # which the flat fabric need not load

        with connect(device._fabric) as fabric:
            found = fabric.describe()
        plan = _plan_of(device._fabric)
        (endpoint,) = (each for each in found["endpoints"] if each["eid"] == device.eid)
        if not store and plan.part is not None:
            store = Url.parse(plan.store).text
        return cls(
            pool,
            store or _own_store(),
            device.timeout,
            device._key.path,
            fabric=device._fabric,
            node=endpoint["node"],
            partition=endpoint["partition"],
        )

    @cached_property
    def url(self) -> Url:
        return Url.parse(self.store)

    def directory(self, key: Key, resident: bool = False) -> Directory:
        """`resident` is for a lender, which reads it all the time and never forks."""
        # Partitions cannot reach each other, so each has pools of its own.
        fabric, pool = self.fabric.partition("@")[0] or "@flat", self.pool
        if self.partition:
            pool = f"{pool}:{self.partition}"
        # Lenders end with their host, so nothing in a file need outlast it.
        root = f"/softub/{fabric}/pools/{pool}/"
        keys = self.url.open(root, durable=False, resident=resident, waits=False)
        name = f"the pool's store {self.url.shown}"
        return Directory(keys, name, key, f"{fabric}/{pool}", self.timeout, resident)

    def keeper_of(self, lender: str, running: Iterable[Peer]) -> str:
        """The name of a lender's keeper. `running` has the lender, if it runs on this host.

        One store has many URLs, so a keeper that runs is found by its process.
        """
        for peer in running:
            if name := keepers.name_of(peer.pid):
                return name
        whole = (self.url.shown, self.fabric.partition("@")[0], self.partition, self.pool, lender)
        return f"lender-{hashlib.sha256(repr(whole).encode()).hexdigest()[:24]}"

    def open_device(self) -> Device:
        """A lender's. Empty text keeps its starter's variables from applying."""
        return open_device(
            path="auto",
            address=self.address,
            key=self.key,
            trusted=self.trusted,
            faults="",
            timeout=self.timeout,
            inject="",
            capture="",
            fabric=self.fabric,
            node=self.node,
            name="",
            partition=self.partition,
            max_registered="",
        )

    def peer(self, device: Device) -> Peer:
        eid = locator_of(device.eid)
        me = Peer(new_id(), eid, this_host(), socket.gethostname(), os.getpid(), self.node)
        self.distance(me, me)  # reads the topology now, while the fabric is sure to answer
        return me

    def is_of_another_boot(self, peer: Peer) -> bool:
        """It ran on a host of this one's name, and that has been started again since."""
        return peer.hostname == socket.gethostname() and not peer.host.startswith(_boot())

    def distance(self, a: Peer, b: Peer) -> int | None:
        """The hops between two peers, or None if they cannot meet."""
        if self.fabric:
            if a.node not in self._hops:
                self._hops[a.node] = self._hops_from(a.node)
            return self._hops[a.node].get(b.node)
        if a.host == b.host:
            return 0
        # Its loopback address would be somebody else's here.
        return None if any(is_loopback(eid_host(locate(p.eid))) for p in (a, b)) else 1

    @cached_property
    def _hops(self) -> dict[str, dict[str, int]]:
        return {}

    def _hops_from(self, start: str) -> dict[str, int]:
        hops, queue = {start: 0}, [start]
        for node in queue:
            for other in self._neighbours[node] - hops.keys():
                hops[other] = hops[node] + 1
                queue.append(other)
        return hops

    @cached_property
    def _neighbours(self) -> defaultdict[str, set[str]]:
        topology = _plan_of(self.fabric).topology
        neighbours = defaultdict(set)
        for link in topology.links:
            a, b = topology.nodes[link.a].name, topology.nodes[link.b].name
            neighbours[a].add(b)
            neighbours[b].add(a)
        return neighbours


def _plan_of(fabric: str) -> "Plan":
    from softub.fabric import LiveBackend  # which the flat fabric need not load

    return LiveBackend(fabric).plan


def this_host() -> str:
    return "-".join([_boot(), _namespace("net"), _namespace("pid")])


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()[:13]


def _namespace(kind: str) -> str:
    return f"{os.stat(f'/proc/thread-self/ns/{kind}').st_ino:x}"


def _own_store() -> str:
    return default_store(_boot(), _namespace("net"))
