"""One program for Mooncake's store, and for softub's `mooncake.store`, which needs no master."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mooncake.store import MooncakeDistributedStore

from benchmarks import ports, processes, timing
from benchmarks.model import MIB, BenchmarkError
from benchmarks.stores import SIZE, BaseClient, Plan

_MASTER_PORT = 50051


def _open(plan: Plan, lent: int) -> Any:
    store, master = MooncakeDistributedStore(), f"{plan.lender}:{_MASTER_PORT}"
    if store.setup(plan.address, "P2PHANDSHAKE", lent, 16 * MIB, "tcp", "", master) != 0:
        raise BenchmarkError("the store could not start")
    return store


def lend(plan: Plan, stack: ExitStack) -> None:
    if plan.library == "mooncake":
        program = Path(sys.prefix, "bin", "mooncake_master")
        options = [f"--rpc_port={_MASTER_PORT}", "--enable_metric_reporting=false"]
        master = stack.enter_context(processes.Child([program, *options]))
        ports.await_listener(master, _MASTER_PORT)
    stack.callback(_open(plan, SIZE).close)


class Client(BaseClient):
    def __init__(self, plan: Plan, memory: memoryview) -> None:
        self._store = _open(plan, 0)
        if self._store.register_buffer(timing.address_of(memory), len(memory)) != 0:
            raise BenchmarkError("the store could not register memory")
        self.look_up = self._store.batch_is_exist

    def prepare(self, blocks: Any) -> tuple[list[int], list[int]]:
        return [block.ctypes.data for block in blocks], [block.nbytes for block in blocks]

    def put(self, keys: list[str], blocks: Any) -> list[int]:
        return self._store.batch_put_from(keys, *blocks)

    def stored(self, answer: list[int]) -> bool:
        return not any(answer)

    def get(self, keys: list[str], blocks: Any) -> list[int]:
        return self._store.batch_get_into(keys, *blocks)

    def got(self, answer: list[int]) -> bool:
        return min(answer) > 0

    def remove(self, keys: list[str]) -> None:
        if any(self._store.batch_remove(keys, True)):
            raise BenchmarkError("a remove failed")
