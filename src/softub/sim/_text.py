"""Reading the files that people write."""

from pathlib import Path

from softub._errors import InvalidScenario
from softub.sim._limits import MAX_FILE_SIZE


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_SIZE:
            raise InvalidScenario(f"{path}: the file is larger than 1 GiB, which is the limit")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidScenario(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InvalidScenario(f"{path}: the file is not UTF-8 text; save it as UTF-8")
    return text
