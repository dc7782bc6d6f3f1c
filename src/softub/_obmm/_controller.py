"""A host's device: open while it has regions, with the settings of the first one's maker."""

import errno
import os
from collections.abc import Mapping

from softub._base import Error
from softub._core import Device, Key
from softub._core import open as open_device
from softub._obmm._terms import Refusal

# Those that a later program cannot ask to have otherwise.
_BINDING = ("PATH", "ADDRESS", "FAULTS", "FABRIC", "NODE", "PARTITION")


class Controller:
    def __init__(self, host: str) -> None:
        self._host = host
        self._device: Device | None = None
        self._settings: dict[str, str] = {}

    def open(self, variables: Mapping[str, str], pid: int) -> Device:
        """For the program `pid`, which has these variables."""
        settings = _for_keeper(variables)
        if key := _key_of(settings.get("SOFTUB_KEY", ""), pid):
            settings["SOFTUB_KEY"] = key.path
        if self._device is None:
            self._device = self._open(settings)
            self._settings = settings
        # Not by its path, where a new key may have replaced one that leaked.
        if key and key.id != (own_key := self._device._key).id:
            raise Refusal(
                errno.ENODEV,
                f"SOFTUB_KEY is {key.path!r}, but host {self._host!r} has regions that were made "
                f"with {'another' if own_key else 'no'} key; remove them, or name another host "
                "with SOFTUB_OBMM_HOST",
                loud=True,
            )
        for name in (f"SOFTUB_{name}" for name in _BINDING):
            if name in settings and settings[name] != (own := self._settings.get(name)):
                raise Refusal(
                    errno.ENODEV,
                    f"{name} is {settings[name]!r}, but host {self._host!r} has regions that were "
                    f"made with it {'unset' if own is None else f'as {own!r}'}; remove them, or "
                    "name another host with SOFTUB_OBMM_HOST",
                    loud=True,
                )
        return self._device

    def close(self) -> None:
        device, self._device = self._device, None
        if device is not None:
            device.close()

    def _open(self, settings: Mapping[str, str]) -> Device:
        for name in [name for name in os.environ if name.startswith("SOFTUB_")]:
            if name not in settings and name != "SOFTUB_KEEPER":
                del os.environ[name]
        os.environ.update(settings)
        try:
            return open_device()
        except Error as error:
            raise Refusal(errno.ENODEV, str(error), loud=True) from None


def _key_of(setting: str, pid: int) -> Key:
    """A relative path starts from the program's folder, which is not the keeper's."""
    beside = f"/proc/{pid}/cwd/{setting}"
    if setting and not os.path.isabs(setting) and os.path.exists(beside):
        setting = os.path.realpath(beside)
    try:
        return Key.read(setting)
    except Error as error:
        raise Refusal(errno.ENODEV, str(error), loud=True) from None


def _for_keeper(variables: Mapping[str, str]) -> dict[str, str]:
    settings = {name: value.strip() for name, value in variables.items() if value.strip()}
    # A port, a name and injection rules are meant for the program's own URMA devices.
    if "SOFTUB_ADDRESS" in settings:
        settings["SOFTUB_ADDRESS"] = settings["SOFTUB_ADDRESS"].partition(":")[0]
    for name in ("SOFTUB_NAME", "SOFTUB_INJECT", "SOFTUB_KEEPER"):
        settings.pop(name, None)
    if settings.get("SOFTUB_PATH") == "auto":
        del settings["SOFTUB_PATH"]
    return settings
