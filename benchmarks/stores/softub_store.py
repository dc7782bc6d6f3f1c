"""softub's Store, and its KVCache, in a pool with one lender."""

import sys
from contextlib import ExitStack

from benchmarks import processes
from benchmarks.model import MIB
from benchmarks.stores import BLOCK, SIZE, BaseClient, Plan
from softub.kv import KVCache
from softub.memory import Pool
from softub.store import Store


def lend(plan: Plan, stack: ExitStack) -> None:
    command = [sys.executable, "-m", "softub", "pool", "lend", SIZE + 256 * MIB, "--foreground"]
    lender = stack.enter_context(processes.Child(command))
    stack.callback(lender.kill)  # It would otherwise look for somewhere to move the store to.
    lender.read_line()


class Client(BaseClient):
    def __init__(self, plan: Plan, memory: memoryview) -> None:
        if plan.library == "kv":
            cache = KVCache(Pool(), "benchmark", size=SIZE, block_bytes=BLOCK)
            self.put, self.get, self.remove, self.FILLER = cache.put, cache.get, cache.remove, BLOCK
            self.look_up = lambda keys: [cache.lookup(keys) == len(keys)]
        else:
            store = Store("benchmark", Pool(), size=SIZE)
            self.put, self.get, self.remove = store.put_many, store.get_many, store.remove
            self.look_up = store.contains_many
