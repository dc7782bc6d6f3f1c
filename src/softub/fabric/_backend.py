"""What a Fabric needs from whatever runs it, live or in virtual time."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from softub._core import Device
from softub.fabric._capture import Recording
from softub.fabric._requests import Reply, Request


class Backend(Protocol):
    """Nodes go by their index in the topology, and times are picoseconds. Arguments are checked."""

    @property
    def now(self) -> int:
        """Since the fabric started."""

    def sleep(self, duration: int) -> None: ...

    def ask(self, request: Request, timeout: int) -> Reply | None:
        """Submit it to the UBFM. Return the reply, a refusal included, or None if time ran out."""

    def open(
        self, node: int, name: str | None, partition: str | None, settings: Mapping[str, Any]
    ) -> Device:
        """Part.reserve an Entity, ask to attach it, and Part.release it if anything fails.

        `settings` are arguments of `softub.open`, some of them None.
        """

    def set_link(self, a: int, b: int, up: bool) -> None:
        """Call Part.set_link in every part."""

    def set_present(self, node: int, present: bool) -> None:
        """Call Part.set_present in every part."""

    def await_links(self, timeout: int) -> list[tuple[int, int]]:
        """Wait until no part has Part.unsettled_ports, and return those that are left."""

    def counters(self, node: int) -> dict[str, Any]:
        """Part.counters."""

    def trace(self) -> list[tuple[int, int, int, int, int]] | None:
        """None unless one is being recorded."""

    def capture(
        self, create: Callable[[], Path], limits: str, ports: list[str]
    ) -> tuple[Path, Recording]:
        """Check `ports`, and only then `create` the file and start to record."""

    def close(self) -> None:
        """Called once, after the devices have been closed."""
