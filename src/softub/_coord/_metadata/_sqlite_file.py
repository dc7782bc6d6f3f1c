"""An SQLite file that is removed, replaced or damaged while processes have it open.

SQLite finds a file's write-ahead log by name, and would apply it to whatever has taken its place.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from softub._coord._metadata._interface import keep_trying

_LOCK_TIMEOUT = 1.0


class File(NamedTuple):
    inode: int
    changed_at: int
    # The inode of its write-ahead log's index, if it has one.
    log: int | None

    def has_log_of(self, earlier: "File | None") -> bool:
        """Whether it has replaced one that is still open, and that has left its log behind."""
        if earlier is None or earlier.log is None:
            return False
        return self.log == earlier.log and self.inode != earlier.inode


def identify(path: str) -> File | None:
    """None if it is missing, or has been truncated."""
    # The log first, since a new file has its header before that.
    log, status = _status(f"{path}-shm"), _status(path)
    if status is None or (log and not status.st_size):
        return None
    return File(status.st_ino, status.st_mtime_ns, log and log.st_ino)


def create_file(path: str) -> None:
    with _locked(path):
        if identify(path) is None:
            if _status(f"{path}-shm"):
                _remove(path, "", "-wal", "-shm")
            # Only if it is missing: closing a descriptor drops this process's locks on the file.
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))


def drop_log(path: str, file: File) -> File | None:
    """The file gets a new inode, so that connections which have that log cannot change it."""
    with _locked(path):
        if identify(path) == file:
            shutil.copy(path, f"{path}.new")
            _remove(path, "-wal", "-shm")
            os.rename(f"{path}.new", path)
        return identify(path)


def set_aside(path: str, file: File | None) -> None:
    with suppress(OSError), _locked(path):
        if file and (found := identify(path)) and found.inode == file.inode:
            os.rename(path, f"{path}.damaged")
            _remove(path, "-wal", "-shm")


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _remove(path: str, *suffixes: str) -> None:
    for suffix in suffixes:
        with suppress(FileNotFoundError):
            os.unlink(path + suffix)


@contextmanager
def _locked(path: str) -> Iterator[None]:
    """Against others that do the same. It goes ahead if the folder is locked for long."""
    folder = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)

    def try_lock() -> bool:
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    try:
        keep_trying(try_lock, _LOCK_TIMEOUT, 0.005)
        yield
    finally:
        os.close(folder)
