"""A series of checkpoints as folders, each in torch's own format with a summary beside it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from softub.torch._checkpoint._records import Key, Summary

# It appears last and goes first, so a folder that has it is whole.
_SUMMARY = "softub.json"


class Disk:
    def __init__(self, folder: Path, series: str) -> None:
        self.folder = folder
        self._series = series

    def path(self, key: Key) -> Path:
        return self.folder / str(key)

    def scan(self) -> dict[Key, Summary | None]:
        """An unfinished save has no summary."""
        saves: dict[Key, Summary | None] = {}
        for path in self.folder.glob(f"{self._series}@*/"):
            if key := Key.parse(self._series, path.name):
                saves[key] = None
                with suppress(FileNotFoundError):
                    saves[key] = Summary.decode(path, (path / _SUMMARY).read_bytes())
        return saves

    def begin(self, key: Key) -> None:
        self.path(key).mkdir(parents=True)

    def commit(self, key: Key, summary: Summary) -> None:
        draft = self.path(key) / f"{_SUMMARY}.tmp"
        draft.write_bytes(summary.encode())
        _sync(draft, draft.parent)
        draft.rename(draft.with_name(_SUMMARY))
        _sync(draft.parent, self.folder)

    def remove(self, key: Key) -> None:
        with suppress(FileNotFoundError):
            (self.path(key) / _SUMMARY).unlink(missing_ok=True)
            _sync(self.path(key))
            shutil.rmtree(self.path(key))


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
