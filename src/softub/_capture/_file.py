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
def blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name the file in what goes wrong with it."""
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
    """As SOFTUB_CAPTURE_LIMITS has them, and checked."""
    given = {"snaplen": snaplen, "count": count, "size": size}
    text = ",".join(f"{name}={value}" for name, value in given.items() if value is not None)
    _native.check_capture_limits(text)
    return text


def create_capture(file: str | os.PathLike[str]) -> Path:
    """Make it afresh, in the place of an earlier capture but of nothing else."""
    with blaming(file):
        path = Path(os.path.realpath(file))
        if path.exists():
            if not path.is_file():
                raise ValueError("it is not a regular file")
            with path.open("rb") as old:
                if old.read(len(_SECTION)) not in (b"", _SECTION):
                    raise ValueError("it holds something other than a capture")
            # Whoever still has the old one open is left with that.
            path.unlink()
        path.touch(0o600, exist_ok=False)
    capture_totals(path)
    return path


def capture_totals(path: Path) -> dict[str, int]:
    with blaming(path):
        return _native.capture_totals(os.fsencode(path))
