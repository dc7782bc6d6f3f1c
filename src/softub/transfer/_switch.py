"""Making another library's package ours. It goes by the import path, so that workers inherit it."""

import os
import sys
from pathlib import Path

from softub._base import InvalidSetting, public

_LOOKALIKES = Path(__file__).absolute().parents[1] / "connectors" / "_lookalikes"
FOLDER = _LOOKALIKES / "for_mooncake"


@public("softub.transfer")
def replace_mooncake() -> None:
    """Make `mooncake.engine` and `mooncake.store` softub's, here and in the processes it starts."""
    ours = str(FOLDER / "mooncake")
    loaded = sys.modules.get("mooncake.engine")
    if loaded is not None and os.path.dirname(loaded.__file__ or "") != ours:
        raise InvalidSetting(
            "replace_mooncake: Mooncake's own engine has already been imported; call this "
            "earlier, or start the program with `softub run --mooncake`"
        )
    if (package := sys.modules.get("mooncake")) is not None:
        package.__path__ = list(dict.fromkeys([ours, *package.__path__]))
        # Mooncake's package imports its store, whether or not the program wants that.
        store = sys.modules.get("mooncake.store")
        if store is not None and os.path.dirname(store.__file__ or "") != ours:
            del sys.modules["mooncake.store"]
            vars(package).pop("store", None)
    sys.path[:] = [str(FOLDER), *(entry for entry in sys.path if entry != str(FOLDER))]
    os.environ["PYTHONPATH"] = python_path("mooncake")


def python_path(*packages: str) -> str:
    """PYTHONPATH with the folders of our look-alikes of these first."""
    # An empty entry means the working directory, so an empty variable must not leave one.
    old = os.environ["PYTHONPATH"].split(":") if os.environ.get("PYTHONPATH") else []
    ours = [str(_LOOKALIKES / f"for_{package}") for package in packages]
    return ":".join(dict.fromkeys([*ours, *old]))
