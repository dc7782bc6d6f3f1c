"""`python -m softub._coord._keeper_main NAME MODULE:CLASS` makes a daemon of a `Service`.

Its parent sends the class's arguments. The answer comes once a keeper of that name listens,
whether this one or another.
"""

import logging
import os
import pkgutil
import resource
import sys
from contextlib import ExitStack, closing, suppress

from softub._coord import _keeper
from softub._coord._connection import Disconnected
from softub._coord._keeper_service import MAX_CLIENTS, StopSignals, serve
from softub._coord._log import log_file, logging_to_stderr
from softub._coord._parent import parent
from softub._coord._unix import listen


def main(name: str, service: str) -> None:
    # A keeper that held its starter's pipes or locks would keep them open for good.
    os.closerange(3, min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 2**31 - 1))
    # The starter waits for this process, and is left with no child.
    if os.fork():
        os._exit(0)
    os.setsid()
    signals = StopSignals()

    with ExitStack() as stack, parent() as starter:
        arguments = starter.receive()
        if (listener := listen(_keeper.address_of(name), MAX_CLIENTS)) is None:
            starter.send({})
            return
        with log_file(f"keeper-{_keeper.namespace()}-{name}") as log:
            for standard in (1, 2):
                os.dup2(log.fileno(), standard)
        stack.enter_context(logging_to_stderr(logging.INFO))
        with closing(pkgutil.resolve_name(service)(**arguments)) as kept:
            os.chdir("/")
            with starter, suppress(Disconnected):
                starter.send({})
            serve(listener, kept, signals)
    # Clients' threads may be in the middle of a request.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
