"""A Fabric's way to a part on this host. Each order has a connection of its own."""

import socket
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from softub._base import InvalidSetting, LimitReached, PeerLost, Timeout
from softub._capture import choose_ports
from softub._core import Device
from softub._core import open as open_device
from softub.fabric import _requests
from softub.fabric._fabric import SECOND
from softub.fabric._live import _wire
from softub.fabric._live._captures import LiveRecording
from softub.fabric._live._plan import Plan, now
from softub.fabric._requests import Reply, Request

# The seconds that the part has to say that the UBFM's time ran out.
_GRACE = 5.0
_KINDS = {kind.__name__: kind for kind in (*_requests.REFUSALS, Timeout)}


class LiveBackend:
    """`on_close` ends a fabric that is this handle's own. A part has `patience` seconds."""

    def __init__(
        self,
        name: str,
        on_close: Callable[[], None] = lambda: None,
        patience: float = _wire.PATIENCE,
    ) -> None:
        self._patience = patience
        self._name = name
        self._on_close = on_close
        self._run: dict[str, str] = {}
        try:
            hello = self._order({"op": "hello"})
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
        order = {"op": "ask", "request": request, "seconds": seconds}
        reply: Reply | None = self._order(order, seconds + _GRACE)["reply"]
        return reply

    def open(
        self, node: int, name: str | None, partition: str | None, settings: Mapping[str, Any]
    ) -> Device:
        # Another fabric may have taken the name.
        self._order({"op": "hello"})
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
            if error._cause in _KINDS:
                raise _KINDS[error._cause](str(error)) from None
            raise

    def set_link(self, a: int, b: int, up: bool) -> None:
        self._order({"op": "link", "a": a, "b": b, "up": up})

    def set_present(self, node: int, present: bool) -> None:
        self._order({"op": "presence", "node": node, "present": present})

    def await_links(self, timeout: int) -> list[tuple[int, int]]:
        deadline = now() + timeout
        while (ports := self._order({"op": "unsettled"})["ports"]) and now() < deadline:
            time.sleep(0.01)
        return [(node, port) for node, port in ports]

    def counters(self, node: int) -> dict[str, Any]:
        return dict(self._order({"op": "counters", "node": node})["counters"])

    def inspect(self, node: int | None = None) -> _wire.Message:
        """One node of any part, or else all of the part on this host. It needs no UBFM."""
        return self._order({"op": "inspect"} | ({} if node is None else {"node": node}))

    def trace(self) -> None:
        return None

    def capture(
        self, create: Callable[[], Path], limits: str, ports: list[str]
    ) -> tuple[Path, LiveRecording]:
        choose_ports(self.plan.topology, ports, self.plan.part)
        self._order({"op": "hello"})
        path = create()
        with ExitStack() as on_failure:
            order = {"op": "capture", "file": str(path), "limits": limits, "ports": ports}
            _, connection = self._exchange(order, None, on_failure)
            on_failure.pop_all()
        return path, LiveRecording(connection)

    def close(self) -> None:
        self._on_close()

    def detach(self) -> None:
        """Let the fabric outlive the process that started it."""
        self._order({"op": "detach"})

    def bring_down(self) -> None:
        """Stop every part, and wait until the one on this host has gone."""
        self._order({"op": "down"})
        deadline = time.monotonic() + _wire.PATIENCE
        while True:
            try:
                self._connect(deadline).close()
            except ConnectionError:
                return
            if time.monotonic() > deadline:
                raise self._silent("down")
            time.sleep(0.02)

    def _order(self, order: _wire.Message, seconds: float | None = None) -> _wire.Message:
        with ExitStack() as stack:
            return self._exchange(order, seconds, stack)[0]

    def _exchange(
        self, order: _wire.Message, seconds: float | None, stack: ExitStack
    ) -> tuple[_wire.Message, socket.socket]:
        """The reply, and its connection, which `stack` closes."""
        message = _wire.encode(order | self._run)
        if len(message) > _wire.MAX_REQUEST:
            raise LimitReached(
                f"a request to a fabric has at most {_wire.MAX_REQUEST:,} bytes; give fewer names"
            )
        what = order.get("request", order)["op"]
        deadline = time.monotonic() + (self._patience if seconds is None else seconds)
        answer = bytearray()
        try:
            connection = stack.enter_context(self._connect(deadline))
            connection.send(message)
            while not answer.endswith(b"\n"):
                connection.settimeout(max(deadline - time.monotonic(), 1e-3))
                piece = connection.recv(_wire.MAX_REQUEST)
                if not piece or len(answer) > _wire.MAX_MESSAGE:
                    raise ConnectionResetError
                answer += piece
        except ConnectionError:
            raise PeerLost(
                f"{what}: the fabric {self._name!r} has stopped on this host; start it again"
            ) from None
        except TimeoutError:
            raise self._silent(what) from None
        return _requests.checked(_wire.decode(answer)), connection

    def _connect(self, deadline: float) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            connection.settimeout(self._patience)
            while True:
                try:
                    connection.connect(_wire.address_of(self._name))
                    break
                except BlockingIOError:
                    # Its queue of clients is full.
                    if time.monotonic() > deadline:
                        raise self._silent("connect") from None
                    time.sleep(0.01)
            if not _wire.is_same_user(connection):
                raise InvalidSetting(
                    f"the fabric {self._name!r} is another user's; choose another name"
                )
        except BaseException:
            connection.close()
            raise
        return connection

    def _silent(self, what: str) -> Timeout:
        return Timeout(
            f"{what}: the fabric {self._name!r} did not answer in time; check that its process is "
            "not stopped"
        )
