"""The variables with which URMA and OBMM programs find softub's libraries, and `softub env`."""

import dataclasses
import json
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from softub._core import PREFIX
from softub.cli._failure import BadUsage, Failure
from softub.cli._settings import LOOPBACK, Settings

_LIB = PREFIX / "lib"
_SHIM = "libsoftub_preload.so"


def for_running(
    settings: Settings, devices: str | None, base: Mapping[str, str] = os.environ
) -> dict[str, str]:
    if ":" in str(_LIB) or ";" in str(_LIB):
        raise Failure(
            f"LD_LIBRARY_PATH cannot name {_LIB}, because ':' and ';' separate its entries; "
            "install softub in a folder without them"
        )
    if not settings.managed_by and (settings.name or settings.partition):
        raise BadUsage("--name and --partition are for a managed fabric; add --node")
    if settings.key is None:
        settings = dataclasses.replace(settings, key=base.get("SOFTUB_KEY"))
    if settings.faults is not None or settings.timeout is not None:
        # A typing mistake would otherwise surface as the program's own "no device". The address
        # is not tried, since the program may use it in another network namespace.
        flat = dataclasses.replace(settings, fabric="", node="", name="", partition="")
        dataclasses.replace(flat, address=LOOPBACK).open().close()
    return {
        "LD_LIBRARY_PATH": _first_in("LD_LIBRARY_PATH", _LIB, base),
        "LD_PRELOAD": _preload(base),
        # With which libobmm starts its host's keeper.
        "SOFTUB_PYTHON": sys.executable,
        **settings.variables(),
        **({} if devices is None else {"SOFTUB_DEVICES": devices}),
    }


def show(settings: Settings, devices: str | None, as_json: bool) -> None:
    variables = for_running(settings, devices) | {
        "PKG_CONFIG_PATH": _first_in("PKG_CONFIG_PATH", _LIB / "pkgconfig"),
        "CMAKE_PREFIX_PATH": _first_in("CMAKE_PREFIX_PATH", PREFIX),
    }
    if as_json:
        print(json.dumps(variables, indent=2))
    else:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}")


def show_folder(name: str, as_json: bool) -> None:
    folder = str(PREFIX / name)
    print(json.dumps({f"{name}_dir": folder}) if as_json else folder)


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
