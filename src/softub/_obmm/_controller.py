"""A host's device: open while it has regions, with the settings of the first one's creator."""

import errno
import os
from collections.abc import Mapping
from contextlib import suppress

from softub._base import Error, InvalidSetting, without_port
from softub._core import Device, Key
from softub._core import open as open_device
from softub._obmm._types import Refusal

# The settings that a later program cannot change.
_FIXED = ("PATH", "ADDRESS", "FAULTS", "FABRIC", "NODE", "PARTITION")
# Those that the devices of its processes take from it.
_SHARED = (*_FIXED, "KEY", "TRUSTED", "TIMEOUT")


class Controller:
    def __init__(self, host: str) -> None:
        self._host = host
        self._device: Device | None = None
        self._settings: dict[str, str] = {}

    def open(self, variables: Mapping[str, str], pid: int) -> Device:
        """For the program `pid`, which has these variables."""
        try:
            return self._open(_for_keeper(variables), pid)
        except Error as error:
            raise Refusal(errno.ENODEV, str(error), loud=True) from None

    def shared_settings(self) -> list[tuple[str, str]]:
        """By the names that `softub.open` gives them."""
        values = ((name.lower(), self._settings.get(f"SOFTUB_{name}")) for name in _SHARED)
        return [(name, value) for name, value in values if value is not None]

    def close(self) -> None:
        device, self._device = self._device, None
        if device is not None:
            with suppress(Error):
                device.close()

    def _open(self, settings: dict[str, str], pid: int) -> Device:
        if key := _key_of(settings.get("SOFTUB_KEY", ""), pid):
            settings["SOFTUB_KEY"] = key.path
        if self._device is None:
            for name in [name for name in os.environ if name.startswith("SOFTUB_")]:
                if name not in settings and name != "SOFTUB_KEEPER":
                    del os.environ[name]
            os.environ.update(settings)
            self._device, self._settings = open_device(), settings
        # Not by its path, where a new key may have replaced one that leaked.
        if key and key.id != (own_key := self._device._key).id:
            raise self._conflict("SOFTUB_KEY", key.path, "another key" if own_key else "no key")
        for name in (f"SOFTUB_{name}" for name in _FIXED):
            if name in settings and settings[name] != (own := self._settings.get(name)):
                used = "it unset" if own is None else f"it as {own!r}"
                raise self._conflict(name, settings[name], used)
        return self._device

    def _conflict(self, name: str, wanted: str, used: str) -> InvalidSetting:
        return InvalidSetting(
            f"{name} is {wanted!r}, but host {self._host!r} has regions that were made with "
            f"{used}; remove them, or name another host with SOFTUB_OBMM_HOST"
        )


def _key_of(setting: str, pid: int) -> Key:
    """A relative path starts from the program's folder, which is not the keeper's."""
    beside = f"/proc/{pid}/cwd/{setting}"
    if setting and not os.path.isabs(setting) and os.path.exists(beside):
        setting = os.path.realpath(beside)
    return Key.read(setting)


def _for_keeper(variables: Mapping[str, str]) -> dict[str, str]:
    settings = {name: value.strip() for name, value in variables.items() if value.strip()}
    # A port, a name and injection rules are meant for the program's own URMA devices.
    if "SOFTUB_ADDRESS" in settings:
        settings["SOFTUB_ADDRESS"] = without_port(settings["SOFTUB_ADDRESS"])
    for name in ("SOFTUB_NAME", "SOFTUB_INJECT", "SOFTUB_KEEPER"):
        settings.pop(name, None)
    if settings.get("SOFTUB_PATH") == "auto":
        del settings["SOFTUB_PATH"]
    return settings
