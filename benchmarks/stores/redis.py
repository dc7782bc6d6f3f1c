"""Redis with no persistence, through hiredis: one command for a batch."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import redis

from benchmarks import ports, processes
from benchmarks.model import BenchmarkError
from benchmarks.stores import BaseClient, Plan

_PORT = 6379


def lend(plan: Plan, stack: ExitStack) -> None:
    options = {
        "bind": plan.lender,
        "port": _PORT,
        "protected-mode": "no",
        "unixsocket": f"{plan.folder}/redis",
        "dir": plan.folder,
        "save": "",
        "appendonly": "no",
    }
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    ports.await_listener(stack.enter_context(processes.Child(["redis-server", *words])), _PORT)


class Client(BaseClient):
    """What it gets stays in the library's own `bytes`, which spares it a copy."""

    def __init__(self, plan: Plan, memory: memoryview) -> None:
        if not redis.utils.HIREDIS_AVAILABLE:
            raise BenchmarkError("redis does not use hiredis")
        where: dict[str, Any] = {"host": plan.lender, "port": _PORT}
        if plan.address == plan.lender:
            where = {"unix_socket_path": f"{plan.folder}/redis"}
        self._redis = redis.Redis(**where, protocol=2, single_connection_client=True)
        self.look_up = self._redis.mget

    def prepare(self, blocks: Any) -> list[memoryview]:
        return list(map(memoryview, blocks))

    def put(self, keys: list[str], blocks: Any) -> list[bool]:
        return [self._redis.mset(dict(zip(keys, blocks, strict=True)))]

    def get(self, keys: list[str], blocks: Any) -> list[bool]:
        self._last = self._redis.mget(keys)
        return [None not in self._last]

    def last(self, blocks: Any) -> Any:
        return np.frombuffer(b"".join(self._last), np.uint8).reshape(len(blocks), -1)

    def remove(self, keys: list[str]) -> None:
        self._redis.delete(*keys)
