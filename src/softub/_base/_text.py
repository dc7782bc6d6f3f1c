"""Reading the files that people write."""

from collections.abc import Callable
from pathlib import Path

from softub._base._phrases import size


def read_text(path: Path, limit: int, error: Callable[[str], Exception], advice: str = "") -> str:
    """Raises `error` of the cause. `advice` follows the system's reason for not opening it."""
    pieces: list[str] = []
    try:
        length, stated = 0, path.stat().st_size
        with path.open(encoding="utf-8-sig") as file:
            # In pieces, since a pipe or a device tells no size, and may have no end.
            while max(length, stated) <= limit:
                if not (piece := file.read(1 << 20)):
                    return "".join(pieces)
                if "\0" in piece:
                    raise UnicodeError
                pieces.append(piece)
                length += len(piece.encode())
    except OSError as failure:
        raise error(f"{failure.strerror}{advice}") from None
    except UnicodeError:
        raise error("the file is not UTF-8 text; save it as UTF-8") from None
    raise error(f"the file is larger than {size(limit)}, which is the limit")
