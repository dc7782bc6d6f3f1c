"""Stands in front of Mooncake's package. If that is installed, its other modules stay its own."""

from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)
