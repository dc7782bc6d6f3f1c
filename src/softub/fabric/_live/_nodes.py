"""A part's nodes in real time: the native network, and the agents that its events drive."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack

from softub._base import SECOND, InvalidSetting, KeyMismatch, headers, listed, peer_of
from softub._coord import checked
from softub._core import ANOTHER_KEY, NEEDS_KEY, NO_KEY, Key, is_trusted
from softub.fabric._live._captures import Captures
from softub.fabric._live._plan import Plan, now
from softub.fabric._node import _hardware
from softub.fabric._node._part import Part
from softub.fabric._requests import Reply, Request

_ATTACHMENT = f"attach {headers.ATTACHMENT_VERSION}"


class Nodes:
    """`to_ubfm` takes the packets that arrive for a UBFM here. `stop` ends the part."""

    def __init__(
        self,
        plan: Plan,
        key: Key,
        to_ubfm: Callable[[Sequence[bytes]], None],
        stop: Callable[[], None],
    ) -> None:
        self._plan = plan
        self._to_ubfm = to_ubfm
        self._stop = stop
        self.network = _hardware.build(
            plan.topology, live=True, part=plan.part, key=key.native, trusted=is_trusted(None)
        )
        self._key_id = str(key.native.id) if key.native else None
        self.part = Part(self.network, plan.topology, timeout=plan.response_timeout, name=plan.part)
        self.captures = Captures(plan, self.network)
        nodes = plan.topology.nodes
        self._ubfm_node = min(self.part.agents, key=lambda n: nodes[n].kind != "switch")
        # By node and Entity: the process that last had it.
        self.pids: dict[tuple[int, int], int] = {}
        self._loop = asyncio.get_running_loop()
        self._alarm = self._loop.call_soon(self.pump)
        self._loop.add_reader(self.network.fileno(), self.pump)

    def send(self, packet: bytes) -> None:
        """On the UBFM's behalf."""
        self.network.send(self._ubfm_node, packet)

    def pump(self) -> None:
        """Call it after changing `part`."""
        if self.network.failed:
            self._stop()
            return
        arrived = self.part.handle(self.network.take_events(), now())
        self._to_ubfm([packet for node, packet in arrived if node == self._ubfm_node])
        self._alarm.cancel()
        if (deadline := self.part.deadline) is not None:
            self._alarm = self._loop.call_later((deadline - now()) / SECOND, self.pump)

    async def attach(
        self, device: socket.socket, hello: bytes, ask: Callable[[Request], Awaitable[Reply]]
    ) -> None:
        """Have the UBFM register a device, and hand its socket to the network."""
        version, *lines = hello.decode(errors="replace").split("\n")
        if version != _ATTACHMENT:
            raise InvalidSetting("it was started by another version of softub; use that one")
        given = {key: value for key, _, value in (line.partition("=") for line in lines) if value}
        if (key_id := given.get("key")) != self._key_id:
            mismatch = ANOTHER_KEY if key_id else NEEDS_KEY
            raise KeyMismatch(f"it {mismatch if self._key_id else NO_KEY}")
        node = self._host(given.get("node"))
        # A device that has just closed holds its Entity until its event is handled.
        self.pump()
        entity = self.part.reserve(node)
        with ExitStack() as on_failure:
            on_failure.callback(self.pump)
            on_failure.callback(self.part.release, node, entity)
            wanted: Reply = {key: given.get(key) for key in ("node", "name", "partition")}
            if "ip" in given:
                wanted |= {"ip": given["ip"].split(","), "npi": given.get("npi")}
            checked(await ask({"op": "attach", "entity": entity, **wanted}))
            self.network.admit(os.dup(device.fileno()), node, entity)
            self.pids[node, entity] = peer_of(device)[0]
            on_failure.pop_all()

    def close(self) -> None:
        self._alarm.cancel()
        self._loop.remove_reader(self.network.fileno())
        self.network.close()

    def _host(self, name: str | None) -> int:
        nodes = self._plan.topology.nodes
        hosts = {node.name: n for n, node in enumerate(nodes) if node.kind == "host"}
        if name in hosts and self._plan.runs(hosts[name]):
            return hosts[name]
        if name is None:
            problem = "give a node, with node=, --node or SOFTUB_NODE"
        elif name in hosts:
            problem = f"{name} runs in the part {nodes[hosts[name]].part!r}, so open it there"
        else:
            problem = f"it has no host {name!r:.60}"
        here = listed(host for host, n in hosts.items() if self._plan.runs(n))
        raise InvalidSetting(f"{problem}; the hosts here are {here}")
