"""How long `perf` and `demo` wait: a person expects their verdict, and a failure loses nothing."""

import dataclasses
import os

from softub._core import Settings

DEVICE_TIMEOUT = 15.0


def with_short_timeout(settings: Settings) -> Settings:
    if settings.timeout is not None or os.environ.get("SOFTUB_TIMEOUT", "").strip():
        return settings
    return dataclasses.replace(settings, timeout=DEVICE_TIMEOUT)


def control_timeout(device_timeout: float) -> float:
    """For messages between a command's processes, so that a device's own error comes first."""
    return 2 * max(device_timeout, DEVICE_TIMEOUT)
