"""TCP ports for the servers that accept only one connection."""

import socket
import time
from pathlib import Path

from benchmarks.processes import TIMEOUT, Child

_TCP_LISTEN = "0A"


def free() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def await_listener(server: Child, port: int) -> None:
    # The server accepts only once, so a trial connection would use it up.
    deadline = time.monotonic() + TIMEOUT
    while server.running and time.monotonic() < deadline:
        for line in Path("/proc/self/net/tcp").read_text().splitlines():
            _, local, _, state, *_ = line.split()
            if state == _TCP_LISTEN and local.endswith(f":{port:04X}"):
                return
        time.sleep(0.005)
    raise server.failure(f"did not listen on port {port}")
