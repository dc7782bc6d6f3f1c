"""The options that stand for the arguments of `softub.open`."""

from dataclasses import asdict, dataclass

import softub

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Settings:
    """None leaves a setting to its SOFTUB_* variable."""

    path: str | None = None
    address: str | None = None
    trusted: bool | None = None
    faults: str | None = None
    timeout: float | None = None

    def open(self) -> softub.Device:
        return softub.open(**asdict(self))

    def variables(self) -> dict[str, str]:
        return {
            f"SOFTUB_{name.upper()}": str(int(value) if isinstance(value, bool) else value)
            for name, value in asdict(self).items()
            if value is not None
        }


def host_of(device: softub.Device) -> str:
    return device.address.rpartition(":")[0] or LOOPBACK
