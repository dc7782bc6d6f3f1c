"""A Fabric's client for the part on this host. Each command has a connection of its own."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from softub._base import SECOND, InvalidSetting, PeerLost
from softub._capture import choose_ports
from softub._coord import Connection, Disconnected, Message, answer_timeout, error_in, find_daemon
from softub._core import Device
from softub._core import open as open_device
from softub.fabric._live._captures import LiveRecording
from softub.fabric._live._plan import Plan, now
from softub.fabric._live._protocol import FABRIC, address_of
from softub.fabric._requests import Reply, Request

# The seconds that the part has to say that the UBFM's time ran out.
_GRACE = 5.0


class LiveBackend:
    """`on_close` ends a fabric that is this handle's own. `timeout` is for each command."""

    def __init__(
        self,
        name: str,
        on_close: Callable[[], None] = lambda: None,
        timeout: float | None = None,
    ) -> None:
        self._timeout = answer_timeout() if timeout is None else timeout
        self._name = name
        self._on_close = on_close
        self._run: dict[str, str] = {}
        try:
            hello = self._command({"op": "hello"})
        except PeerLost:
            raise InvalidSetting(
                f"no fabric named {name!r} is running for this user in this network namespace; "
                "start it here with `softub fabric up`, or run this where it was started"
            ) from None
        self.plan = Plan.read(hello["plan"])
        self._run = {"run": hello["run"]}
        self._started: int = hello["started"]

    @property
    def now(self) -> int:
        return now() - self._started

    def sleep(self, duration: int) -> None:
        time.sleep(duration / SECOND)

    def ask(self, request: Request, timeout: int) -> Reply | None:
        seconds = timeout / SECOND
        command = {"op": "ask", "request": request, "seconds": seconds}
        reply: Reply | None = self._command(command, seconds + _GRACE)["reply"]
        return reply

    def open(
        self, node: int, name: str | None, partition: str | None, settings: Mapping[str, Any]
    ) -> Device:
        # Another fabric may have taken the name.
        self._command({"op": "hello"})
        # Empty text keeps a variable that was meant for other devices from applying.
        try:
            return open_device(
                fabric=self._name,
                node=self.plan.topology.nodes[node].name,
                name=name or "",
                partition=partition or "",
                path="auto",
                address="",
                key=self.plan.key,
                faults="",
                capture="",
                **settings,
            )
        except InvalidSetting as error:
            if error._cause:
                raise error_in({"error": error._cause, "message": str(error)}) from None
            raise

    def set_link(self, a: int, b: int, up: bool) -> None:
        self._command({"op": "link", "a": a, "b": b, "up": up})

    def set_present(self, node: int, present: bool) -> None:
        self._command({"op": "presence", "node": node, "present": present})

    def await_links(self, timeout: int) -> list[tuple[int, int]]:
        deadline = now() + timeout
        while (ports := self._command({"op": "unsettled"})["ports"]) and now() < deadline:
            time.sleep(0.01)
        return [(node, port) for node, port in ports]

    def counters(self, node: int) -> dict[str, Any]:
        return dict(self._command({"op": "counters", "node": node})["counters"])

    def inspect(self, node: int | None = None) -> Message:
        """One node of any part, or else all of the part on this host. It needs no UBFM."""
        return self._command({"op": "inspect"} | ({} if node is None else {"node": node}))

    def trace(self) -> None:
        return None

    def capture(
        self, create: Callable[[], Path], limits: str, ports: list[str]
    ) -> tuple[Path, LiveRecording]:
        choose_ports(self.plan.topology, ports, self.plan.part)
        self._command({"op": "hello"})
        path = create()
        with ExitStack() as on_failure:
            command = {"op": "capture", "file": str(path), "limits": limits, "ports": ports}
            _, connection = self._exchange(command, None, on_failure)
            on_failure.pop_all()
        return path, LiveRecording(connection.socket)

    def close(self) -> None:
        self._on_close()

    def detach(self) -> None:
        """Let the fabric outlive the process that started it."""
        self._command({"op": "detach"})

    def bring_down(self) -> None:
        """Stop every part, and wait until the one on this host has gone."""
        self._command({"op": "down"})
        deadline = time.monotonic() + self._timeout
        while (part := self._connect()) is not None:
            part.close()
            if time.monotonic() > deadline:
                raise part.timeout_error(self._timeout)
            time.sleep(0.02)

    def _command(self, command: Message, timeout: float | None = None) -> Message:
        with ExitStack() as stack:
            return self._exchange(command, timeout, stack)[0]

    def _exchange(
        self, command: Message, timeout: float | None, stack: ExitStack
    ) -> tuple[Message, Connection]:
        """The reply, and its connection, which `stack` closes."""
        if (part := self._connect()) is not None:
            with suppress(Disconnected):
                return stack.enter_context(part).call(command | self._run, timeout), part
        raise PeerLost(
            f"{command.get('request', command)['op']}: the fabric {self._name!r} has stopped on "
            "this host; start it again"
        )

    def _connect(self) -> Connection | None:
        peer = f"the fabric {self._name!r}"
        found = find_daemon(address_of(self._name), peer, "choose another name", self._timeout)
        return None if found is None else Connection(found, FABRIC, peer, timeout=self._timeout)
