"""One host's processes: the target, or the initiators. Its argument is a `Plan` in JSON.

Each line of input is `[method, *arguments]` for every `_Worker`, and the answer lists the results.
"""

import contextlib
import json
import multiprocessing
import os
import socket
import struct
import sys
import time
import zlib
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection
from typing import NamedTuple

from benchmarks import processes, timing
from benchmarks.ends import BaseEnd, Piece, Plan, Sent

_MODULES = {
    "softub": "devices",
    "fabric": "devices",
    "engine": "engines",
    "mooncake": "engines",
    "nixl": "nixl",
    "like nixl": "nixl",
    "tcp": "streams",
    "tls": "streams",
}
_TCP_INFO = struct.Struct("100xI16xQQ20xI")


class _TcpInfo(NamedTuple):
    """Those fields of struct tcp_info."""

    total_retrans: int
    bytes_acked: int
    bytes_received: int
    data_segs_out: int


def _tcp_sockets() -> dict[int, _TcpInfo]:
    """Those of this process, by inode."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with (
            contextlib.suppress(OSError),  # Not a TCP socket.
            socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as copy,
        ):
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            found[os.fstat(fd).st_ino] = _TcpInfo(*_TCP_INFO.unpack(info))
    return found


def _tcp_sent() -> dict[int, Sent]:
    return {
        inode: Sent(info.data_segs_out, info.total_retrans, info.bytes_acked)
        for inode, info in _tcp_sockets().items()
    }


class _Worker:
    def __init__(self, make: Callable[[Plan, memoryview], BaseEnd], plan: Plan, rank: int) -> None:
        self._plan, self._pieces = plan, plan.pieces(rank)
        self._buffer = timing.new_buffer(plan.size * (plan.initiators if plan.is_target else 1))
        self._end = make(plan, self._buffer)

    def lend(self) -> str:
        return self._end.lend()

    def connect(self, contact: str) -> None:
        self._operation = self._end.connect(contact, self._pieces)

    def first(self, contact: str) -> float:
        """Return the seconds from first hearing of the target until one operation has ended."""
        start = time.monotonic()
        self.connect(contact)
        self._operation()
        return time.monotonic() - start

    def repeat(self, until: float) -> tuple[int, float]:
        """Return how many operations ran, and when the last one ended."""
        operation, clock, count = self._operation, time.monotonic, 0
        while True:
            operation()
            count += 1
            if (now := clock()) >= until:
                return count, now

    def renew(self) -> None:
        """Forget the warm-up."""
        timing.scramble(self._buffer)
        self._own_before, self._tcp_before = self._end.sent(), _tcp_sent()

    def packets(self) -> tuple[int, int]:
        """The packets sent since `renew`, and how many of those were repeats."""
        own = self._end.sent().since(self._own_before)
        each = [now.since(self._tcp_before.get(key, Sent())) for key, now in _tcp_sent().items()]
        tcp = Sent(*map(sum, zip(*each, strict=True)))
        # What softub sent over TCP counts once, as segments.
        by_udp = max(0, 1 - tcp.payload / max(own.payload, 1))
        return round(own.packets * by_udp) + tcp.packets, own.repeats + tcp.repeats

    def tcp_bytes_received(self) -> int:
        return sum(info.bytes_received for info in _tcp_sockets().values())

    def checksums(self) -> list[int]:
        """One for each initiator whose bytes this end holds."""
        if not self._plan.is_target:
            return [self._checksum(self._pieces)]
        return [self._checksum(self._plan.pieces(rank)) for rank in range(self._plan.initiators)]

    def _checksum(self, pieces: list[Piece]) -> int:
        value = 0
        for local, remote, length in pieces:
            start = remote if self._plan.is_target else local
            value = zlib.crc32(self._buffer[start : start + length], value)
        return value


def _work(
    make: Callable[[Plan, memoryview], BaseEnd], plan: Plan, rank: int, pipe: Connection
) -> None:
    processes.die_with_parent()
    worker = _Worker(make, plan, rank)
    while True:
        method, *arguments = pipe.recv()
        pipe.send(getattr(worker, method)(*arguments))


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # NIXL logs to the standard output.
    plan = Plan(**json.loads(sys.argv[1]))
    make = import_module(f"benchmarks.ends.{_MODULES[plan.library]}").End
    forking, pipes = multiprocessing.get_context("fork"), []
    for rank in range(1 if plan.is_target else plan.initiators):
        near, far = forking.Pipe()
        forking.Process(target=_work, args=(make, plan, rank, far)).start()
        far.close()
        pipes.append(near)
    # A worker that fails has printed why.
    with contextlib.suppress(EOFError, ConnectionError):
        for question in map(json.loads, sys.stdin):
            for pipe in pipes:
                pipe.send(question)
            print(json.dumps([pipe.recv() for pipe in pipes]), file=answers, flush=True)
    os._exit(1)  # Waits for no worker.


if __name__ == "__main__":
    main()
