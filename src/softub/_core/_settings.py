"""The arguments of `softub.open` as one value, for this process or one that it starts."""

import os
from dataclasses import asdict, dataclass
from typing import Any

from softub._base import DEFAULT_FABRIC, split_address
from softub._core._device import Device, open
from softub._core._key import Key

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Settings:
    """None leaves a setting to its SOFTUB_* variable."""

    path: str | None = None
    address: str | None = None
    trusted: bool | None = None
    faults: str | None = None
    timeout: float | None = None
    fabric: str | None = None
    node: str | None = None
    name: str | None = None
    partition: str | None = None
    key: str | None = None

    @property
    def managed_by(self) -> str:
        """The name of the device's fabric, which is empty for the flat one."""
        if self.fabric is not None:
            return self.fabric
        return os.environ.get("SOFTUB_FABRIC", "").strip() or (DEFAULT_FABRIC if self.node else "")

    def open(self) -> Device:
        return open(**self.arguments())

    def variables(self) -> dict[str, str]:
        # A program may change its directory, and a keeper does.
        key = self.key and Key.read(self.key).path
        return {
            f"SOFTUB_{name.upper()}": str(int(value) if isinstance(value, bool) else value)
            for name, value in (self.arguments() | {"key": key}).items()
            if value is not None
        }

    def arguments(self) -> dict[str, Any]:
        return asdict(self) | ({"fabric": self.managed_by} if self.node else {})


def host_of(device: Device) -> str:
    host, port = split_address(device.address)
    return host if port else LOOPBACK
