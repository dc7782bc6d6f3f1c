"""What a part does for devices, for Fabric handles and for other parts.

A handle sends a command, and the part sends a task to each part that the command concerns.

| "op"      | Other keys       | Reply                        | Is        |
| hello     |                  | plan, run, started           | a command |
| ask       | request, seconds | reply, if one came in time   | both      |
| link      | a, b, up         |                              | both      |
| presence  | node, present    |                              | both      |
| unsettled |                  | ports                        | both      |
| counters  | node             | counters                     | both      |
| inspect   | node             | nodes                        | both      |
| inspect   |                  | nodes, pid, ubfm_pid         | a command |
| down      |                  |                              | both      |
| capture   | see _captures.py |                              | a command |
| detach    |                  |                              | a command |
| cabling   |                  | tasks, to pull the same ones | a task    |
"""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress

from softub._base import Error, InvalidSetting, PathUnavailable, Timeout
from softub._coord import Child, Message, StoreError, failure
from softub._core import Key
from softub.fabric._live import _relay
from softub.fabric._live._candidate import Candidate
from softub.fabric._live._inspection import inspect
from softub.fabric._live._nodes import Nodes
from softub.fabric._live._peers import Peers
from softub.fabric._live._plan import Plan, now
from softub.fabric._live._protocol import FABRIC
from softub.fabric._live._server import answer
from softub.fabric._requests import Reply, Request

# Seconds. A device itself waits 30, and a handle waits longer than its command may take.
_ATTACH_WAIT = 24.0
_COMMAND_TIMEOUT = 20.0
_LONGEST_WAIT = 1e6

_log = logging.getLogger("softub.fabric")


class Service:
    def __init__(self, plan: Plan, ubfm: Child) -> None:
        self._plan = plan
        self._run = secrets.token_hex(8)
        self._started = now()
        key = Key.read(plan.key)
        self.stopping = asyncio.Event()
        self.nodes = Nodes(
            plan, key, lambda packets: self.candidate.deliver(packets), self.stopping.set
        )
        self.candidate: Candidate = Candidate(plan, ubfm, self.nodes.send)
        self.peers = Peers(plan, key, self._do_for_peer)
        # The tasks that pulled a cable or took a node out, by what they were about.
        self._pulled: dict[frozenset[int], Message] = {}
        # Whether it is to outlive the process that started it.
        self.detached = False

    async def join(self) -> None:
        """Make this part known to the others, and pull the cables that they have pulled."""
        await self.peers.join()
        for reply in await self.peers.call_all({"op": "cabling"}):
            for task in reply.get("tasks", ()):
                await self._do(task)

    async def serve(self, client: socket.socket, message: bytes) -> None:
        if message.startswith(b"attach "):
            await self._attach(client, message)
            return
        try:
            command = FABRIC.decode(message, "the client")
            if command.pop("run", self._run) != self._run:
                raise PathUnavailable(
                    f"the fabric {self._plan.name!r} has been started anew; connect to it again"
                )
            if command.get("op") == "capture":
                await self.nodes.captures.serve(client, command)
            else:
                await answer(client, await self._run_command(command))
        except Error as error:
            await answer(client, failure(error))

    async def _attach(self, device: socket.socket, hello: bytes) -> None:
        async def ask(request: Request) -> Reply:
            if (reply := await self._ask(request, _ATTACH_WAIT)) is None:
                raise Timeout(
                    f"no UBFM answered in {_ATTACH_WAIT:g} s; check that this host's, process "
                    f"{self.candidate.pid}, is not stopped, and that any etcd is running"
                )
            return reply

        try:
            await self.nodes.attach(device, hello, ask)
        except Error as error:
            device.send(f"refused {error!s:.3000}\nkind={type(error).__name__}".encode())

    async def _run_command(self, command: Message) -> Message:
        match command:
            case {"op": "hello"}:
                return {"plan": self._plan.write(), "run": self._run, "started": self._started}
            case {"op": "inspect"} if "node" not in command:
                nodes = self._inspect(self.nodes.part.agents)
                return {"nodes": nodes, "pid": os.getpid(), "ubfm_pid": self.candidate.pid}
            case {"op": "detach"}:
                self.detached = True
                return {}
            case {"op": "ask", "request": dict(request), "seconds": float(seconds)} if (
                0 <= seconds <= _LONGEST_WAIT and _is_flat(request)
            ):
                reply = await self._ask(request, seconds)
                if reply is not None and "ubfm" in reply:
                    self._add_processes(reply)
                return {"reply": reply}
        try:
            async with asyncio.timeout(_COMMAND_TIMEOUT):
                return await self._share(command)
        except TimeoutError:
            raise PathUnavailable(
                f"{command.get('op')}: another part of the fabric did not answer in "
                f"{_COMMAND_TIMEOUT:g} s; check that it and etcd are running"
            ) from None

    async def _share(self, command: Message) -> Message:
        nodes = self._plan.topology.nodes
        match command:
            case {"op": "link" | "presence"}:
                # Asked first, so that nothing changes here while the others cannot be told.
                await self.peers.running()
                await self._do(command)
                await self.peers.call_all(command)
                return {}
            case {"op": "unsettled"}:
                replies = [await self._do(command), *await self.peers.call_all(command)]
                return {"ports": [port for reply in replies for port in reply["ports"]]}
            case {"op": "counters" | "inspect", "node": int(node)} if self._has(node):
                if self._plan.runs(node):
                    return await self._do(command)
                if (reply := await self.peers.call(nodes[node].part, command)) is None:
                    raise PathUnavailable(
                        f"counters of {nodes[node].name}: its part, {nodes[node].part!r}, is not "
                        "running; start it with `softub fabric up`"
                    )
                return reply
            case {"op": "down"}:
                try:
                    await self.peers.call_all(command)
                except StoreError as error:
                    raise StoreError(f"only the part on this host has stopped: {error}") from None
                finally:
                    self.stopping.set()
                return {}
        raise _not_understood()

    async def _do_for_peer(self, task: Message) -> Message:
        try:
            return await self._do(task)
        except Error as error:
            return failure(error)

    async def _do(self, task: Message) -> Message:
        part, nodes = self.nodes.part, self._plan.topology.nodes
        match task:
            case {"op": "ask", "request": dict(request)}:
                return {"reply": await self.candidate.ask(request)}
            case {"op": "link", "a": int(a), "b": int(b), "up": bool(up)} if (
                a != b and self._has(a) and self._has(b)
            ):
                part.set_link(a, b, up)
                state = "up" if up else "down"
                _log.info("the link between %s and %s is %s", nodes[a].name, nodes[b].name, state)
                self._recabled({a, b}, None if up else {"op": "link", "a": a, "b": b, "up": up})
            case {"op": "presence", "node": int(node), "present": bool(up)} if self._has(node):
                part.set_present(node, up)
                _log.info("%s is %s", nodes[node].name, "plugged in" if up else "unplugged")
                pulled_by = {"op": "presence", "node": node, "present": up}
                self._recabled({node}, None if up else pulled_by)
            case {"op": "cabling"}:
                return {"tasks": list(self._pulled.values())}
            case {"op": "unsettled"}:
                return {"ports": await self._unsettled()}
            case {"op": "counters", "node": int(node)} if node in part.agents:
                return {"counters": part.counters(node)}
            case {"op": "inspect", "node": int(node)} if node in part.agents:
                return {"nodes": self._inspect([node])}
            case {"op": "down"}:
                self.stopping.set()
            case _:
                raise _not_understood()
        return {}

    async def _ask(self, request: Request, seconds: float) -> Reply | None:
        """Have it answered by whoever leads. A request may be repeated, if a leader dies."""
        problem = None
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    try:
                        reply = await self.candidate.ask(request)
                        if reply is None and self._plan.part is not None:
                            part, ask = self.nodes.part, self.peers.ask_leader
                            reply = await _relay.ask_remote(part, request, ask)
                        if reply is not None:
                            return reply
                        problem = self.candidate.problem
                    except StoreError as error:
                        problem = str(error)
                    await asyncio.sleep(0.02 if self._plan.part is None else 0.1)
        if problem:
            raise PathUnavailable(f"the fabric has no UBFM: {problem}")
        return None

    async def _unsettled(self) -> list[tuple[int, int]]:
        """A trunk to a part that is not running has nothing to wait for."""
        ports = set(self.nodes.part.unsettled_ports())
        if ports and self._plan.part is not None:
            running = {self._plan.part, *await self.peers.running()}
            nodes = self._plan.topology.nodes
            for link in self._plan.topology.links:
                if not {nodes[link.a].part, nodes[link.b].part} <= running:
                    ports -= {(link.a, link.a_port), (link.b, link.b_port)}
        return sorted(ports)

    def _inspect(self, nodes: Iterable[int]) -> dict[str, Message]:
        return {self._plan.topology.nodes[n].name: inspect(self.nodes, n) for n in nodes}

    def _add_processes(self, description: Reply) -> None:
        """The UBFM knows nodes only by what it finds in-band."""
        description |= {"pid": os.getpid(), "part": self._plan.part}
        parts = {node.name: node.part for node in self._plan.topology.nodes}
        for node in description["nodes"]:
            node["part"] = self._plan.part and parts.get(node["name"])

    def _recabled(self, nodes: set[int], pulled_by: Message | None) -> None:
        self._pulled.pop(frozenset(nodes), None)
        if pulled_by:
            self._pulled[frozenset(nodes)] = pulled_by
        self.nodes.pump()

    def _has(self, node: int) -> bool:
        return 0 <= node < len(self._plan.topology.nodes)


def _is_flat(request: Request) -> bool:
    """No request nests, and one that nested deeply enough would end the UBFM."""
    items = (item for v in request.values() for item in (v if isinstance(v, list) else [v]))
    return not any(isinstance(item, list | dict) for item in items)


def _not_understood() -> InvalidSetting:
    return InvalidSetting("the fabric does not understand that order; use the softub that runs it")
