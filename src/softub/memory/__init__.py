"""Load/store on remote memory, and pools of it."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from softub._lazy import exports as _exports

__all__ = ["Window"]

if _TYPE_CHECKING:
    from softub.memory._window import Window
else:
    __getattr__, __dir__ = _exports(
        __name__,
        {
            "Window": "_window",
        },
    )
