"""A store's lender, or one client. Its argument is a `Plan` in JSON.

A lender prints a line once it serves. For a client, each line of input is `[method, *arguments]`
of a `_Worker`, and the answer is its result.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks import timing
from benchmarks.model import MIB, BenchmarkError
from benchmarks.stores import SIZE, BaseClient, Plan

_MODULES = {
    "softub": "softub_store",
    "kv": "softub_store",
    "mooncake": "mooncake",
    "lookalike": "mooncake",
    "redis": "redis",
}
_SECONDS = 0.1
_LARGEST_BATCH = 16 * MIB
_MOST_PUT = 256 * MIB
_MOST_KEYS = 1 << 17
_RESIDENT = 64
_FILL_BATCH = 1000


def _new_keys(batches: int, objects: int) -> list[list[str]]:
    """As long as the hashes that engines use."""
    keys = os.urandom(32 * batches * objects).hex(" ", 32).split()
    return [keys[start : start + objects] for start in range(0, len(keys), objects)]


@contextmanager
def _busy_thread() -> Iterator[None]:
    def spin() -> None:
        while running:
            pass

    running = True
    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        running = False
        thread.join()


class _Worker:
    def __init__(self, make: Callable[[Plan, memoryview], BaseClient], plan: Plan) -> None:
        self._memory = timing.new_buffer(2 * _LARGEST_BATCH)
        self._client = make(plan, self._memory)
        self._costs: dict[tuple[object, ...], float] = {}

    def touch(self, block: int) -> None:
        """Use half of the store once, since one that has been in service has its pages."""
        source, _ = self._arrays(_LARGEST_BATCH // block, block)
        batches = _new_keys(SIZE // 2 // _LARGEST_BATCH, len(source))
        self._store(batches, source)
        self._remove(batches)

    def fill(self, start: int, stop: int) -> None:
        """Put the fillers of these numbers, and see that the first of all is still there."""
        for first in range(start, stop, _FILL_BATCH):
            keys = [f"{n:064x}" for n in range(first, min(first + _FILL_BATCH, stop))]
            self._store([keys], self._arrays(len(keys), self._client.FILLER)[0])
        if not all(self._client.look_up([f"{0:064x}", f"{stop - 1:064x}"])):
            raise BenchmarkError(f"the store does not keep {stop:,} objects")

    def sample(self, op: str, objects: int, block: int, busy: bool) -> tuple[float, int]:
        """Return the seconds for each call, and how many calls there were."""
        most = _MOST_PUT // (objects * block) if op == "put" else _MOST_KEYS // objects
        measure, kind = getattr(self, f"_{op}"), (op, objects, block, busy)

        def run(calls: int) -> float:
            def timed(call: Callable[..., Any], batches: list[list[str]], *rest: Any) -> list[Any]:
                with _busy_thread() if busy else nullcontext():
                    start = time.perf_counter()
                    answers = [call(keys, *rest) for keys in batches]
                    self._costs[kind] = (time.perf_counter() - start) / calls
                return answers

            measure(timed, calls, *self._arrays(objects, block))
            return self._costs[kind]

        def enough(seconds: float) -> int:
            return min(most, max(2, round(seconds / self._costs[kind])))

        if kind not in self._costs:
            run(2)
        run(enough(_SECONDS / 5))
        calls = enough(_SECONDS)
        return run(calls), calls

    def _put(self, timed: Any, calls: int, source: Any, out: Any) -> None:
        client, batches = self._client, _new_keys(calls, len(source))
        self._check_puts(timed(client.put, batches, client.prepare(source)))
        for keys in batches[0], batches[-1]:
            out[:] = 0
            self._check_hit(client.get(keys, client.prepare(out)), source, out)
        self._remove(batches)

    def _hit(self, timed: Any, calls: int, source: Any, out: Any) -> None:
        client, prepared = self._client, self._client.prepare(out)
        resident = _new_keys(max(1, _RESIDENT // len(source)), len(source))
        self._store(resident, source)
        out[:] = 0
        turns = [resident[n % len(resident)] for n in range(calls)]
        answers = timed(client.get, turns, prepared)
        if not all(map(client.got, answers)):
            raise BenchmarkError("a key that was put is a miss")
        self._check_hit(answers[-1], source, out)
        self._remove(resident)

    def _miss(self, timed: Any, calls: int, source: Any, out: Any) -> None:
        if any(map(any, timed(self._client.look_up, _new_keys(calls, len(source))))):
            raise BenchmarkError("a key that was never put is not a miss")

    def _arrays(self, objects: int, block: int) -> tuple[Any, Any]:
        """New bytes to put, and room to get them."""
        timing.scramble(self._memory[: objects * block])
        halves = np.frombuffer(self._memory, np.uint8).reshape(2, -1)
        source, out = (half[: objects * block].reshape(objects, block) for half in halves)
        return source, out

    def _store(self, batches: list[list[str]], source: Any) -> None:
        prepared = self._client.prepare(source)
        self._check_puts([self._client.put(keys, prepared) for keys in batches])

    def _remove(self, batches: list[list[str]]) -> None:
        keys = [key for batch in batches for key in batch]
        for start in range(0, len(keys), _FILL_BATCH):
            self._client.remove(keys[start : start + _FILL_BATCH])

    def _check_puts(self, answers: list[Any]) -> None:
        if not all(map(self._client.stored, answers)):
            raise BenchmarkError("a put failed")

    def _check_hit(self, answer: Any, source: Any, out: Any) -> None:
        if not self._client.got(answer) or not np.array_equal(source, self._client.last(out)):
            raise BenchmarkError("a get did not give the bytes that were put")


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    plan = Plan(**json.loads(sys.argv[1]))
    module = import_module(f"benchmarks.stores.{_MODULES[plan.library]}")
    if plan.is_lender:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        with ExitStack() as stack:
            module.lend(plan, stack)
            print("ready", file=answers, flush=True)
            sys.stdin.read()
        return
    worker = _Worker(module.Client, plan)
    for method, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(worker, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
