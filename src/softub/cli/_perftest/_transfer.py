"""`softub perf transfer`: threads that each repeat one batch, with the bytes checked afterwards."""

import json
import logging
import math
import mmap
import os
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from softub._base import available_memory
from softub._coord import Child, parent
from softub._core import Buffer, Settings
from softub.cli._failure import Failure
from softub.cli._pattern import holds, pattern
from softub.transfer import TransferEngine, TransferOpcode

_STRIDE = 16 << 20


@dataclass(frozen=True)
class End:
    name: str
    metadata_server: str = field(repr=False)
    devices: str
    managed: bool
    settings: Settings


@dataclass(frozen=True)
class Load:
    operation: str
    block_size: int
    batch_size: int
    threads: int
    duration: float

    @property
    def nbytes(self) -> int:
        return self.block_size * self.batch_size * self.threads


class _Engine(logging.Handler):
    """An engine with one buffer. It keeps what the engine logs, to raise it instead."""

    def __init__(self, end: End, size: int, stack: ExitStack) -> None:
        super().__init__()
        self._cause = ""
        log = logging.getLogger("softub.transfer")
        log.addHandler(self)
        stack.callback(log.removeHandler, self)
        if size > (room := available_memory() or size):
            raise Failure(f"the buffer needs {size:,} bytes, and only {room:,} are available")
        if not end.managed:
            self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.engine = engine = stack.enter_context(TransferEngine(**end.settings.arguments()))
        self.expect(engine.initialize(end.name, end.metadata_server, "ub", end.devices) == 0)
        if end.managed:
            self.base = engine.allocate_managed_buffer(size)
            self.expect(self.base != 0)
        else:
            self.base = Buffer.borrow(self._memory, True).address
            self.expect(engine.register_memory(self.base, size) == 0)
        direct = end.metadata_server == "P2PHANDSHAKE"
        self.known_as = f"{_host(end.name)}:{engine.get_rpc_port()}" if direct else end.name
        self.buffer = Buffer.at(self.base, size).view()
        seed = secrets.randbits(32)
        for start in range(0, size, _STRIDE):
            part = self.buffer[start : start + _STRIDE]
            part[:] = pattern(seed + start, len(part))

    def emit(self, record: logging.LogRecord) -> None:
        self._cause = record.getMessage().removeprefix("softub: ")

    def expect(self, success: bool) -> None:
        if not success:
            raise Failure(self._cause or "the target has registered no memory")


def serve(end: End, size: int, as_json: bool) -> None:
    with ExitStack() as stack:
        name = _Engine(end, size, stack).known_as
        if as_json:
            print(json.dumps({"segment_id": name, "buffer_size": size}), flush=True)
        else:
            print(f"Serving {size:,} bytes until interrupted: --segment_id={name}", flush=True)
        while True:
            signal.pause()


def measure(end: End, load: Load, target: str | None) -> tuple[float, int]:
    """Return the seconds that it ran, and the batches that completed."""
    with ExitStack() as stack:
        ours = _Engine(end, load.nbytes, stack)
        target = target or stack.enter_context(_own_target(end, load.nbytes))
        remote = ours.engine.get_first_buffer_address(target)
        ours.expect(remote != 0)
        result = _run(ours, load, target, remote)

        for start in range(0, load.nbytes, _STRIDE):
            part = ours.buffer[start : start + _STRIDE]
            moved, part[:] = bytes(part), bytes(len(part))
            where = ours.base + start, remote + start, len(part)
            ours.expect(ours.engine.transfer_sync_read(target, *where) == 0)
            if not holds(part, moved):
                raise Failure(
                    f"after the {load.operation}s, the two buffers differ; unless another "
                    "initiator was writing to that target, this is a bug in softub"
                )
    return result


def _run(ours: _Engine, load: Load, target: str, remote: int) -> tuple[float, int]:
    opcode = TransferOpcode.Write if load.operation == "write" else TransferOpcode.Read
    over = threading.Event()

    def repeat(thread: int) -> int:
        # The threads' blocks are interleaved, so no two of a batch are neighbours.
        offsets = range(thread * load.block_size, load.nbytes, load.threads * load.block_size)
        local, there = [ours.base + n for n in offsets], [remote + n for n in offsets]
        lengths, batches = [load.block_size] * load.batch_size, 0
        while batches == 0 or not over.is_set():
            ours.expect(ours.engine.batch_transfer_sync(target, local, there, lengths, opcode) == 0)
            batches += 1
        return batches

    # Connects, and shows that the target's buffer is long enough.
    last = load.nbytes - 1
    ours.expect(ours.engine.transfer_sync(target, ours.base + last, remote + last, 1, opcode) == 0)
    start = time.perf_counter()
    with ThreadPoolExecutor(load.threads) as pool:
        try:
            counts = [pool.submit(repeat, thread) for thread in range(load.threads)]
            wait(counts, min(load.duration, threading.TIMEOUT_MAX), FIRST_EXCEPTION)
        finally:
            over.set()
    return time.perf_counter() - start, sum(count.result() for count in counts)


def _host(name: str) -> str:
    return name.partition(":")[0]


@contextmanager
def _own_target(end: End, size: int) -> Iterator[str]:
    environment = os.environ | end.settings.variables()
    with Child("the target process", __name__, env=environment, process_group=0) as child:
        name = f"{_host(end.name)}:{child.process.pid}"
        config = {"end": [name, end.metadata_server, end.devices, end.managed], "size": size}
        yield child.start(config)["name"]
        # It is about to be killed, which would leave its name at a metadata server.
        child.call({"op": "stop"})


def _serve_parent() -> None:
    with parent() as connection:
        config = connection.receive()
        name, server, devices, managed = config["end"]
        end = End(name, server, devices, managed, Settings())
        with ExitStack() as stack:
            connection.send({"name": _Engine(end, config["size"], stack).known_as})
            connection.receive(math.inf)
        connection.send({})


if __name__ == "__main__":
    _serve_parent()
