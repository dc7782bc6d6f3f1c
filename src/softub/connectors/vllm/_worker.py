"""A worker's side: it moves blocks, under keys that name the weights which it has now."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

from softub import Error
from softub.connectors.vllm._identity import describe_model, describe_rank, loaded_weights
from softub.connectors.vllm._messages import Report, Step, Transfer
from softub.connectors.vllm._pages import Pages
from softub.connectors.vllm._settings import Settings
from softub.connectors.vllm._watch import WeightsWatch, call_before, calling_worker
from softub.memory import Pool

_LOAD_THREADS = 2
# With nothing to compute, vLLM would otherwise poll, and take a core from the transfer.
_IDLE_WAIT_SECONDS = 0.005

_log = init_logger("vllm.softub")


class _Load(NamedTuple):
    done: Future[bool]
    prefix: bytes | None
    blocks: list[int]


class Worker:
    def __init__(self, config: Any, cache: Any, settings: Settings) -> None:
        self._config, self._cache = config, cache
        tensor, pipeline = get_tp_group(), get_pp_group()
        self._rank = pipeline.rank_in_group * tensor.world_size + tensor.rank_in_group
        worker = calling_worker()
        self._watch = WeightsWatch.of(worker)
        call_before(worker, "sleep", self._await_saves)

        self._pool = Pool(name=settings.pool)
        if settings.lend is not None:
            if self._rank == 0:
                self._pool.lend(settings.lend, until_exit=True)
            tensor.barrier()
            pipeline.barrier()
        self._store = settings.open_store(self._pool)

        self._loaders = ThreadPoolExecutor(_LOAD_THREADS, "softub-load")
        self._saver = ThreadPoolExecutor(1, "softub-save")
        self._loads: dict[str, _Load] = {}
        self._saves: dict[int, Future[bool]] = {}
        self._resets = 0
        self._prefix: bytes | None = None
        self._prefix_is_news = True

    def register(self, tensors: dict[str, torch.Tensor]) -> None:
        self._pages = Pages(tensors, self._cache)
        rank = describe_rank(self._config, self._cache, self._pages.layout)
        self._description = describe_model(self._config) + rank
        try:
            self._adopt(loaded_weights(self._config))
        except OSError as error:
            self._keep_apart(f"its weights are unknown: {error}")

    def begin(self, step: Step) -> None:
        """Runs before anything in the step writes to a block."""
        was_reset, self._resets = step.resets != self._resets, step.resets
        if was_reset:
            # The scheduler has freed their blocks.
            self._await_saves()
        if self._watch.changed and not step.empty:
            if self._prefix is not None:
                _log.warning(
                    "The weights changed, and vLLM still holds blocks of the old ones. "
                    "softub loads and saves nothing until the prefix cache is reset."
                )
            self._prefix_is_news |= was_reset or self._prefix is not None
            self._prefix = None
        elif self._watch.changed:
            self._watch.changed = False
            if self._watch.name is None:
                self._keep_apart("its weights were updated from outside softub")
            else:
                self._adopt(self._watch.name)
        elif was_reset:
            # A reset is the only sign of weights that were overwritten in place.
            self._keep_apart("its prefix cache was reset")

    def start_loads(self, step: Step) -> None:
        for request, load in step.loads.items():
            done = self._submit(self._loaders, self._store.get_many, load)
            self._loads[request] = _Load(done, self._prefix, load.blocks)

    def start_saves(self, step: Step) -> None:
        for number, save in step.saves.items():
            self._saves[number] = self._submit(self._saver, self._store.put_many, save)
        if step.idle:
            pending = [load.done for load in self._loads.values()] or self._saves.values()
            wait(pending, _IDLE_WAIT_SECONDS, FIRST_COMPLETED)

    def ended_loads(self) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
        for request in [it for it, load in self._loads.items() if load.done.done()]:
            load = self._loads.pop(request)
            results.finished_recving.add(request)
            if not load.done.result() or load.prefix != self._prefix:
                # A miss may leave any bytes, and masking does not hide a NaN from every kernel.
                self._pages.zero(load.blocks)
                results.failed_recving.add(request)
        return results

    def report(self) -> Report | None:
        ended = [number for number, save in self._saves.items() if save.done()]
        for number in ended:
            self._saves.pop(number).result()
        prefixes = {self._rank: self._prefix} if self._prefix_is_news else {}
        self._prefix_is_news = False
        return Report(self._resets, prefixes, Counter(ended)) if ended or prefixes else None

    def close(self) -> None:
        for threads in (self._loaders, self._saver):
            threads.shutdown(cancel_futures=True)
        self._store.close()
        self._pool.close()

    def _adopt(self, weights: str) -> None:
        digest = hashlib.sha256(f"{weights} {self._description}".encode()).hexdigest()
        self._prefix, self._prefix_is_news = f"kv/{digest[:32]}/".encode(), True
        _log.info("softub keeps this rank's blocks under %s", self._prefix.decode())

    def _keep_apart(self, reason: str) -> None:
        _log.warning("This server shares no blocks with others through softub, since %s.", reason)
        self._adopt(secrets.token_hex(16))

    def _await_saves(self) -> None:
        wait(self._saves.values())

    def _submit(
        self, threads: ThreadPoolExecutor, move: Callable[..., Any], transfer: Transfer
    ) -> Future[bool]:
        prefix, await_kernels = self._prefix, self._pages.fence()

        def run() -> bool:
            if prefix is None:
                return False
            keys = [prefix + digest for digest in transfer.hashes]
            await_kernels()
            try:
                return all(move(keys, self._pages.addresses(transfer.blocks)))
            except (Error, ValueError) as error:
                _log.warning_once("softub could not move blocks: %s", str(error))
                return False

        return threads.submit(run)
