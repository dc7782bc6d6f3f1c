"""`softub env`."""

import json
import shlex
from typing import Annotated

from typer import Option

from softub._core import PREFIX, Settings, build_environment
from softub.cli._failure import BadUsage
from softub.cli._options import DevicesOption, JsonOption, device_options
from softub.cli._run import variables_for


@device_options()
def env(
    lib_dir: Annotated[bool, Option("--lib-dir", help="Print only the library folder.")] = False,
    include_dir: Annotated[
        bool, Option("--include-dir", help="Print only the header folder.")
    ] = False,
    devices: DevicesOption = None,
    *,
    settings: Settings,
    as_json: JsonOption = False,
) -> None:
    """Print the settings for building and running URMA and OBMM programs.

    Use it as: eval "$(softub env)"
    """
    if lib_dir and include_dir:
        raise BadUsage("give --lib-dir or --include-dir, not both")
    if lib_dir or include_dir:
        folder = PREFIX / ("lib" if lib_dir else "include")
        print(json.dumps({f"{folder.name}_dir": str(folder)}) if as_json else folder)
        return
    variables = variables_for(settings, devices) | build_environment()
    exports = (f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    print(json.dumps(variables, indent=2) if as_json else "\n".join(exports))
