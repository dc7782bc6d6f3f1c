"""A child's connection to the process that started it with `Child`."""

import math
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from softub._base import Error
from softub._coord._connection import Connection
from softub._coord._envelope import Envelope, failure

CHILD = Envelope("parent-child", version=1, max_request=64 << 20, max_answer=64 << 20)


@contextmanager
def parent() -> Iterator[Connection]:
    """If the block fails, this tells the parent or else the log why, and exits."""
    # No timeout: the parent's end closes when it dies, and until then it decides when to give up.
    given = socket.socket(fileno=os.dup(0))
    connection = Connection(given, CHILD, "the parent", calling=False, timeout=math.inf)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    with connection:
        try:
            yield connection
        except Exception as error:
            try:
                connection.send(failure(error))
            except Error:
                import logging  # which a child that does not fail need not load

                if (log := logging.getLogger("softub")).hasHandlers():
                    log.error("it has failed: %s", error)
            sys.exit(1)
