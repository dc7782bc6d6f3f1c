"""Where the C libraries are installed, and the variables with which programs find them."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from softub._base import Error
from softub._core import _native
from softub._core._settings import LOOPBACK, Settings

# An editable install keeps what was built apart from the Python sources.
PREFIX = Path(_native.__file__).absolute().parents[1]
_LIB = PREFIX / "lib"
_SHIM = "libsoftub_preload.so"


def program_environment(
    settings: Settings, devices: str | None = None, base: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """What to add to `base` so that a URMA or OBMM program runs on softub."""
    if ":" in str(_LIB) or ";" in str(_LIB):
        raise Error(
            f"LD_LIBRARY_PATH cannot name {_LIB}, because ':' and ';' separate its entries; "
            "install softub in a folder without them"
        )
    if settings.key is None:
        settings = replace(settings, key=base.get("SOFTUB_KEY"))
    if settings.faults is not None or settings.timeout is not None:
        # A typing mistake would otherwise surface as the program's own "no device". The address
        # is not tried, since the program may use it in another network namespace.
        flat = replace(settings, fabric="", node="", name="", partition="")
        replace(flat, address=LOOPBACK).open().close()
    return {
        "LD_LIBRARY_PATH": _first_in("LD_LIBRARY_PATH", _LIB, base),
        "LD_PRELOAD": _preload(base),
        # With which libobmm starts its host's keeper.
        "SOFTUB_PYTHON": sys.executable,
        **settings.variables(),
        **({} if devices is None else {"SOFTUB_DEVICES": devices}),
    }


def build_environment() -> dict[str, str]:
    return {
        "PKG_CONFIG_PATH": _first_in("PKG_CONFIG_PATH", _LIB / "pkgconfig"),
        "CMAKE_PREFIX_PATH": _first_in("CMAKE_PREFIX_PATH", PREFIX),
    }


def _first_in(variable: str, folder: Path, base: Mapping[str, str] = os.environ) -> str:
    # An empty entry means the working directory, so an empty variable must not leave one.
    old = base[variable].split(":") if base.get(variable) else []
    return ":".join([str(folder), *(entry for entry in old if entry != str(folder))])


def _preload(base: Mapping[str, str]) -> str:
    # LD_PRELOAD splits at spaces and has no quoting, but finds a bare name on LD_LIBRARY_PATH.
    # The full path is better where it works: it survives a script that resets that variable.
    shim = _SHIM if " " in str(_LIB) else str(_LIB / _SHIM)
    old = base.get("LD_PRELOAD", "")
    if shim in old.replace(" ", ":").split(":"):
        return old
    # Last, because a sanitizer's runtime must stay first.
    return f"{old}:{shim}" if old else shim
