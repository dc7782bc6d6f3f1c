"""Reading the files that people write."""

from pathlib import Path

from softub._base import InvalidScenario
from softub.sim._limits import MAX_FILE_SIZE

_PART = 1 << 20


def read_text(path: Path) -> str:
    try:
        _check_size(path, path.stat().st_size)
        parts, size = [], 0
        with path.open(encoding="utf-8-sig") as file:
            # In parts, since a pipe or a device tells no size, and may have no end.
            while part := file.read(_PART):
                if "\0" in part:
                    raise UnicodeError
                _check_size(path, size := size + len(part))
                parts.append(part)
    except OSError as error:
        raise InvalidScenario(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidScenario(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    return "".join(parts)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_SIZE:
        raise InvalidScenario(f"{path}: the file is larger than 1 GiB, which is the limit")
