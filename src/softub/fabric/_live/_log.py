"""The log of a part in the background, whose stderr is a file that is open for appending."""

import logging
import os
from contextlib import suppress

MAX_SIZE = 16 << 20

log = logging.getLogger("softub.fabric")


class _Bounded(logging.StreamHandler):  # type: ignore[type-arg]
    """It cannot rotate, since the UBFM's process and native code write to the same descriptor."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            if os.fstat(self.stream.fileno()).st_size >= MAX_SIZE:
                os.ftruncate(self.stream.fileno(), 0)
        super().emit(record)


def begin() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", handlers=[_Bounded()])
    log.setLevel(logging.INFO)
