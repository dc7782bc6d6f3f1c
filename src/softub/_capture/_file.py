"""A capture file before and after native/carriers/capture writes it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from softub._base import InvalidSetting
from softub._core import _native

DISSECTOR = Path(__file__).with_name("softub.lua")
_SECTION = b"\n\r\r\n"


@contextmanager
def file_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn an OSError or a ValueError into an InvalidSetting that names the file."""
    try:
        yield
    except InvalidSetting:
        raise
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InvalidSetting(
            f"cannot capture to {os.fspath(path)!r}: {cause}; choose another file"
        ) from None


def limits_text(snaplen: int | None, count: int | None, size: int | str | None) -> str:
    """Check the limits, and format them as in SOFTUB_CAPTURE_LIMITS."""
    given = {"snaplen": snaplen, "count": count, "size": size}
    text = ",".join(f"{name}={value}" for name, value in given.items() if value is not None)
    _native.check_capture_limits(text)
    return text


def create_capture(file: str | os.PathLike[str]) -> Path:
    """Create an empty capture file. It may replace an earlier capture, but no other file."""
    with file_errors(file):
        path = Path(os.path.realpath(file))
        if path.exists():
            if not path.is_file():
                raise ValueError("it is not a regular file")
            with path.open("rb") as old:
                if old.read(len(_SECTION)) not in (b"", _SECTION):
                    raise ValueError("it holds something other than a capture")
            # A process that has the old file open keeps writing there, not to the new one.
            path.unlink()
        path.touch(0o600, exist_ok=False)
    capture_totals(path)
    return path


def capture_totals(path: Path) -> dict[str, int]:
    with file_errors(path):
        return _native.capture_totals(os.fsencode(path))
