"""A whole fabric in one thread: the native network calls the agents and the UBFM as time passes."""

import operator
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from softub._base import SECOND, public
from softub._capture import choose_ports, record_if_asked, record_ports
from softub._coord import checked
from softub._core import Device, _native
from softub._topology import Topology, load_topology
from softub.fabric import (
    DEFAULT_WAIT,
    MAX_NODES,
    Fabric,
    Manager,
    Part,
    Policy,
    Reply,
    Request,
    Store,
    build,
    open_virtual,
    requests,
    round_trip_bound,
    too_many_nodes,
)

_MIN_TIMEOUT = SECOND // 10_000


class VirtualBackend:
    def __init__(self, topology: Topology, *, seed: int = 0, trace: bool = False) -> None:
        self._topology = topology
        self._seed = seed
        self._tracing = trace
        self._exchange_timeout = _MIN_TIMEOUT + round_trip_bound(topology)
        # For starting and opening, which take no timeout and many round trips.
        self.wait = max(int(DEFAULT_WAIT * SECOND), 100 * self._exchange_timeout)
        self.network = build(topology, seed=seed)
        self.part = Part(self.network, topology, timeout=self._exchange_timeout)
        self._manager: Manager | None = None
        self._manager_node = 0
        self._alarm: int | None = None
        if trace:
            self.network.record_trace()
        self._asked_capture = ExitStack()
        self._asked_capture.enter_context(record_if_asked(self.network, topology))
        self._listener = self._pump
        self.network.set_listener(self._listener)
        # Devices may outlive the fabric, and go on without a manager.
        self._stop_listening = weakref.finalize(self, self.network.set_listener, None)

    @property
    def now(self) -> int:
        return self.network.now

    def start_manager(
        self,
        store: Store | None = None,
        *,
        node: int | None = None,
        policy: Policy | None = None,
        sweep: int | None = None,
    ) -> None:
        """Put a UBFM in the place of any other. By default it is on the first switch."""
        if store is None:
            store = Store()
            store.lead("the simulation", 0)
        if node is None:
            nodes = self._topology.nodes
            node = next((n for n, each in enumerate(nodes) if each.kind == "switch"), 0)
        # Otherwise it would compute routes again for each link that comes up.
        self.await_links(self.wait)
        self._manager = Manager(
            policy or Policy.of(self._topology), store, timeout=self._exchange_timeout, sweep=sweep
        )
        self._manager_node = node
        self._pump()

    def stop_manager(self) -> None:
        self._manager = None

    def sleep(self, duration: int) -> None:
        self._pump()
        self.network.run_for(duration)

    def ask(self, request: Request, timeout: int) -> Reply | None:
        replies: list[Reply] = []
        if self._manager:
            self._manager.submit(request, replies.append)
        return replies[0] if self._run_until(lambda: bool(replies), timeout) else None

    def open(
        self, node: int, name: str | None, partition: str | None, settings: Mapping[str, Any]
    ) -> Device:
        # A device that has just closed still holds its Entity until its event is handled.
        self._pump()
        entity = self.part.reserve(node)
        with ExitStack() as on_failure:
            on_failure.callback(self._pump)
            on_failure.callback(self.part.release, node, entity)
            place = {"node": self._topology.nodes[node].name, "entity": entity}
            reply = self.ask(
                {"op": "attach", **place, "name": name, "partition": partition}, self.wait
            )
            if reply is None:
                raise requests.no_answer("open")
            checked(reply)
            device = open_virtual(self.network, node, entity, seed=self._seed, **settings)
            on_failure.pop_all()
        return device

    def set_link(self, a: int, b: int, up: bool) -> None:
        self.part.set_link(a, b, up)
        self._pump()

    def set_present(self, node: int, present: bool) -> None:
        self.part.set_present(node, present)
        self._pump()

    def await_links(self, timeout: int) -> list[tuple[int, int]]:
        self._run_until(lambda: not self.part.unsettled_ports(), timeout)
        return self.part.unsettled_ports()

    def counters(self, node: int) -> dict[str, Any]:
        return self.part.counters(node)

    def trace(self) -> list[tuple[int, int, int, int, int]] | None:
        return self.network.trace() if self._tracing else None

    def capture(
        self, create: Callable[[], Path], limits: str, ports: list[str]
    ) -> tuple[Path, _native.PortCapture]:
        chosen = choose_ports(self._topology, ports)
        path = create()
        return path, record_ports(self.network, path, limits, chosen)

    def close(self) -> None:
        self._asked_capture.close()
        self._stop_listening()
        self._manager = None

    def _run_until(self, done: Callable[[], bool], timeout: int) -> bool:
        self._pump()
        return done() or self.network.run_until(done, timeout)

    def _pump(self) -> None:
        # Messages between the UBFM and its own node take no virtual time.
        self._handle(self.network.take_events())
        while events := self.network.take_events():
            self._handle(events)

    def _handle(self, events: list[tuple[Any, ...]]) -> None:
        network, manager, now = self.network, self._manager, self.network.now
        arrived = self.part.handle(events, now)
        deadlines = [self.part.deadline]
        if manager:
            for node, packet in arrived:
                if node == self._manager_node:
                    manager.receive(packet)
            for packet in manager.advance(now):
                network.send(self._manager_node, packet)
            deadlines.append(manager.deadline)
        deadline = min((time for time in deadlines if time is not None), default=None)
        # An alarm that turns out early costs less than setting one for each packet.
        if deadline is not None and not (self._alarm is not None and now < self._alarm <= deadline):
            self._alarm = deadline
            network.wake_at(deadline)


@public("softub.sim")
def start(
    topology: str | os.PathLike[str] | Topology, *, seed: int = 0, trace: bool = False
) -> Fabric:
    """Start a fabric in virtual time, and return once its routes are installed.

    Time passes only while the fabric or one of its devices waits. Use them from one thread.

    topology: a short form, such as "clos:hosts=4,leaves=2,spines=2", or a TOML file.
    seed: the same program with the same seed does the same, to the picosecond.
    trace: record every frame for `Fabric.trace`.
    """
    if not 0 <= operator.index(seed) < 1 << 64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, got {seed}")
    loaded = load_topology(topology)
    if len(loaded.nodes) > MAX_NODES:
        raise too_many_nodes(f"{len(loaded.nodes):,}")
    backend = VirtualBackend(loaded, seed=seed, trace=trace)
    with ExitStack() as on_failure:
        fabric = on_failure.enter_context(Fabric(loaded, backend))
        backend.start_manager()
        fabric.settle(backend.wait / SECOND)
        on_failure.pop_all()
    return fabric
