"""Stands in front of Mooncake's package. If that is installed, its other modules stay its own."""

from importlib import import_module
from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)


def __getattr__(name: str) -> object:
    if name in ("BufferPool", "RegisteredBufferPool"):  # which Mooncake's own package exports
        return getattr(import_module("mooncake.buffer_pool"), name)
    raise AttributeError(f"module 'mooncake' has no attribute {name!r}")
