"""Where the C libraries and their headers are installed."""

from pathlib import Path

from softub._core import _native

# An editable install keeps what was built apart from the Python sources.
PREFIX = Path(_native.__file__).absolute().parents[1]
