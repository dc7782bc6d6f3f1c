"""`python -m softub._coord._keeper_main NAME MODULE:CLASS`, with JSON arguments on standard input.

It returns once a keeper of that name listens, whether this one or another. A failure is a message
on standard output.
"""

import errno
import json
import os
import pkgutil
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress

from softub._base import Error
from softub._coord import _keeper, _keeper_service


def main(name: str, service: str) -> int:
    # A keeper that held its starter's pipes or locks would keep them open for good.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.closerange(3, min(most, 2**31 - 1))
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    arguments = json.loads(sys.stdin.read() or "{}")

    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        listener.bind(_keeper.address_of(name))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return 0
        raise
    listener.listen(_keeper_service.MAX_CLIENTS)

    ready, tell = os.pipe()
    if os.fork():
        os.close(tell)
        return 0 if os.read(ready, 1) else 1
    os.close(ready)
    os.setsid()
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    kept: _keeper_service.Service = pkgutil.resolve_name(service)(**arguments)
    try:
        os.chdir("/")
        with open(os.devnull, "r+b") as nowhere:
            for standard in range(3):
                os.dup2(nowhere.fileno(), standard)
        with suppress(BrokenPipeError), open(tell, "wb", buffering=0) as starter:
            starter.write(b"+")
        _keeper_service.serve(listener, kept, stopping)
    finally:
        kept.close()
    # Clients' threads may be in the middle of a request.
    os._exit(0)


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except (Error, ValueError) as error:
        print(json.dumps({"softub": _keeper.VERSION, **_keeper.failure(error)}))
        sys.exit(1)
