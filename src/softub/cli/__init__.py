"""The `softub` command."""

from softub.cli._main import main

__all__ = ["main"]
