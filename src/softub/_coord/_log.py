"""A daemon's log. It is the daemon's stderr, so that native code and crashes reach it too.

A running daemon holds a shared lock on its file, which is how others know not to remove it.
"""

import faulthandler
import fcntl
import logging
import os
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from softub._base import InvalidSetting

MAX_SIZE = 16 << 20
_KEEP_SECONDS = 7 * 86_400
# Of one kind of entry: how many may come at once, and the seconds that each further one waits for.
_BURST, _REFILL = 20, 10.0
# Not TMPDIR, which job schedulers set differently for each job.
_DEFAULT_FOLDER = "/tmp/softub-logs-{uid}"


@contextmanager
def log_file(daemon: str) -> Iterator[IO[bytes]]:
    """The file to make a daemon's stderr. If the default folder cannot be used, there is none."""
    try:
        file = _open(_folder() / f"softub-{daemon.replace('/', '-')}.log")
    except OSError as error:
        if chosen := os.environ.get("SOFTUB_LOG_DIR"):
            raise InvalidSetting(f"SOFTUB_LOG_DIR={chosen!r}: {error}; choose another") from None
        file = open(os.devnull, "ab")  # noqa: SIM115
    try:
        with file:
            yield file
    finally:
        _remove_unused()


@contextmanager
def logging_to_stderr(level: int) -> Iterator[None]:
    """For the whole life of a daemon whose stderr is a `log_file`."""
    if chosen := os.environ.get("SOFTUB_LOG_DIR"):
        # The daemon may change its working directory.
        os.environ["SOFTUB_LOG_DIR"] = os.path.abspath(chosen)
    start_logging(_Bounded(), level)
    try:
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(2, fcntl.LOCK_UN)
        _remove_unused()


def start_logging(handler: logging.Handler, level: int) -> None:
    """An exception that ends a thread is logged too, and so is a crash."""
    log = logging.getLogger("softub")
    handler.addFilter(RateLimit())
    logging.basicConfig(format="%(asctime)s [%(process)d] %(message)s", handlers=[handler])
    log.setLevel(level)
    threading.excepthook = lambda end: log.error("a thread has failed", exc_info=end.exc_value)
    faulthandler.enable()


@contextmanager
def logged(action: str, *errors: type[Exception]) -> Iterator[None]:
    """`suppress` that leaves an entry in a daemon's log. `action` is fixed text, to limit it by."""
    try:
        yield
    except errors as error:
        logging.getLogger("softub").info(f"could not {action}: %s", str(error) or repr(error))


class RateLimit(logging.Filter):
    """A token bucket for each format string, so that a flood of one kind hides no other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The tokens, when they were counted, and the entries that have been dropped since the last.
        self._buckets: dict[tuple[str, int, str], tuple[float, float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        # Without arguments, a library's text may be different each time.
        kind = record.pathname, record.lineno, str(record.msg) if record.args else ""
        with self._lock:
            now = time.monotonic()
            tokens, then, dropped = self._buckets.get(kind, (_BURST, now, 0))
            if (tokens := min(_BURST, tokens + (now - then) / _REFILL)) < 1:
                self._buckets[kind] = tokens, now, dropped + 1
                return False
            self._buckets[kind] = tokens - 1, now, 0
        if dropped:
            record.msg = f"{record.msg} (after {dropped:,} like it that were not logged)"
        return True


class _Bounded(logging.StreamHandler):  # type: ignore[type-arg]
    """It cannot rotate, since child processes and native code write to the same descriptor."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            if os.fstat(self.stream.fileno()).st_size >= MAX_SIZE:
                os.ftruncate(self.stream.fileno(), 0)
        super().emit(record)


def make_private_folder(folder: Path) -> bool:
    """Create it if need be, and return whether it is a folder that only this user can write to."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    is_mine = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
    return is_mine and not found.st_mode & 0o022


def _folder() -> Path:
    folder = Path(os.environ.get("SOFTUB_LOG_DIR") or _DEFAULT_FOLDER.format(uid=os.geteuid()))
    if not make_private_folder(folder):
        raise PermissionError("it is not a folder that only this user can write to")
    return folder


def _open(path: Path) -> IO[bytes]:
    while True:
        file = open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_SH)
        # Another process may have removed it before it was locked.
        if os.fstat(file.fileno()).st_nlink:
            return file
        file.close()


def _remove_unused() -> None:
    """Remove the logs of daemons that have ended, if they are empty or a week old."""
    with suppress(OSError):
        for path in _folder().glob("softub-*.log"):
            with suppress(OSError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                found = os.fstat(file.fileno())
                is_stale = time.time() - found.st_mtime > _KEEP_SECONDS
                if found.st_nlink and (is_stale or not found.st_size):
                    path.unlink()
