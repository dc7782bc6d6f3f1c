"""The scheduler's side: it looks prefixes up, and chooses what to load and to save.

A lookup is only a hint. Workers make their own keys, so a stale one costs a failed load at most.
"""

import itertools
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.logger import init_logger

from softub import Error
from softub.connectors.vllm._hashes import Adapters, BlockHashes
from softub.connectors.vllm._messages import Report, Step, Transfer
from softub.connectors.vllm._settings import Settings
from softub.memory import Pool

# A step waits this long for all its lookups, and then goes on with other requests.
_STEP_WAIT_SECONDS = 0.005
_LOOKUP_SECONDS = 2.0
# The second finds what is left of a prefix, or its other copy.
_MAX_LOADS = 2

_log = init_logger("vllm.softub")


class _Lookup(NamedTuple):
    first: int
    # The index of the first block that is missing.
    end: Future[int]
    deadline: float


@dataclass
class _Progress:
    request: Any
    hashes: BlockHashes
    lookup: _Lookup | None = None
    # The first block that is not in vLLM's own cache.
    first: int = 0
    saved: int = 0
    failed_loads: int = 0


@dataclass
class _Save:
    # Each has a reference, so that it keeps its bytes even if its request ends or is preempted.
    blocks: list[Any]
    ranks_left: int


class Scheduler:
    def __init__(self, config: Any, cache: Any, settings: Settings) -> None:
        self._block_tokens: int = cache.kv_cache_groups[0].kv_cache_spec.block_size
        self._max_held: int = cache.num_blocks // 2
        self._ranks: int = config.parallel_config.world_size
        self._may_load = config.kv_transfer_config.is_kv_consumer
        self._may_save = config.kv_transfer_config.is_kv_producer
        self._adapters = Adapters()

        self._pool = Pool(name=settings.pool)
        self._store = settings.open_store(self._pool)
        if not self._store.describe()["shards"]:
            _log.warning(
                "softub's store has no memory, and keeps nothing until a lender has room. Run "
                '`softub pool lend SIZE`, or set "lend" in kv_connector_extra_config.'
            )
        self._thread = ThreadPoolExecutor(1, "softub-lookup")

        self._requests: dict[str, _Progress] = {}
        self._prefixes: dict[int, bytes | None] = {}
        self._loads: dict[str, Transfer] = {}
        self._saves: dict[int, _Save] = {}
        self._numbers = itertools.count()
        self._held = 0
        self._resets = 0
        self._empty = True
        self._wait_left = _STEP_WAIT_SECONDS

    def bind(self, manager: Any) -> None:
        """vLLM tells a connector of a reset only if asked to, and after its saves made it fail."""
        self._manager = manager
        reset = manager.reset_prefix_cache

        def reset_both() -> bool:
            for number in list(self._saves):
                self._release(number)
            self._resets += 1
            self._prefixes.clear()
            for progress in self._requests.values():
                progress.lookup, progress.saved = None, 0
            succeeded: bool = reset()
            self._empty |= succeeded
            return succeeded

        manager.reset_prefix_cache = reset_both

    @property
    def saving(self) -> bool:
        return bool(self._saves)

    def add(self, request: Any) -> None:
        adapter = self._adapters.digest(request.lora_request)
        # The tokens of a resumable request can be taken back.
        if adapter is not None and not request.resumable:
            hashes = BlockHashes(request, self._block_tokens, adapter)
            self._requests[request.request_id] = _Progress(request, hashes)

    def remove(self, request: Any) -> None:
        self._requests.pop(request.request_id, None)

    def match(self, request: Any, computed: int) -> int | None:
        """How many more tokens the store has, or None if that is not known yet."""
        progress = self._requests.get(request.request_id)
        # The last token is always computed, for its logits.
        first, end = computed // self._block_tokens, (request.num_tokens - 1) // self._block_tokens
        if progress is None or progress.failed_loads >= _MAX_LOADS or first >= end:
            return 0
        if not self._may_load or request.skip_reading_prefix_cache:
            return 0
        if len(self._prefixes) < self._ranks:
            return None
        progress.first = first
        if progress.lookup is None or first < progress.lookup.first:
            hashes = progress.hashes.between(first, end)
            found = self._thread.submit(self._find, set(self._prefixes.values()), first, hashes)
            progress.lookup = _Lookup(first, found, time.monotonic() + _LOOKUP_SECONDS)
        lookup, started = progress.lookup, time.monotonic()
        wait([lookup.end], max(self._wait_left, 0))
        self._wait_left -= time.monotonic() - started
        if lookup.end.done():
            return max(lookup.end.result() - first, 0) * self._block_tokens
        return None if started < lookup.deadline else 0

    def allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        if (progress := self._requests.get(request.request_id)) is None:
            return
        if progress.lookup is not None:
            progress.lookup.end.cancel()
            progress.lookup = None
        if tokens:
            first, end = progress.first, progress.first + tokens // self._block_tokens
            (ids,) = blocks.get_block_ids()
            hashes = progress.hashes.between(first, end)
            self._loads[request.request_id] = Transfer(hashes, ids[first:end])
            progress.saved = end if first == 0 else progress.saved

    def plan(self, output: Any) -> Step:
        scheduled = output.num_scheduled_tokens
        step = Step(self._resets, self._empty, not scheduled, self._loads, {})
        self._empty &= not scheduled and not self._loads
        self._loads, self._wait_left = {}, _STEP_WAIT_SECONDS
        for request, tokens in scheduled.items() if self._may_save else ():
            if request in self._requests and self._held < self._max_held:
                self._save(self._requests[request], tokens, step)
        return step

    def update(self, output: Any) -> None:
        for request in output.failed_recving or ():
            if progress := self._requests.get(request):
                progress.failed_loads += 1
                progress.saved = 0
        report: Report | None = output.kv_connector_worker_meta
        if report is None or report.resets != self._resets:
            return
        self._prefixes |= report.prefixes
        for number in report.saved.keys() & self._saves.keys():
            self._saves[number].ranks_left -= report.saved[number]
            if not self._saves[number].ranks_left:
                self._release(number)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._store.close()
        self._pool.close()

    def _find(self, prefixes: set[bytes | None], first: int, hashes: list[bytes]) -> int:
        """A block counts only if the part of every rank is there."""
        if None in prefixes:
            return first
        keys = [prefix + digest for digest in hashes for prefix in prefixes if prefix]
        try:
            present = self._store.contains_many(keys, lease=True)
        except Error as error:
            _log.warning_once("softub could not look blocks up: %s", str(error))
            return first
        return first + [*present, False].index(False) // len(prefixes)

    def _save(self, progress: _Progress, tokens: int, step: Step) -> None:
        request = progress.request
        # Draft tokens are scheduled too, and may be rejected.
        end = min(request.num_computed_tokens + tokens, request.num_tokens) // self._block_tokens
        if end <= progress.saved or self._adapters.digest(request.lora_request) is None:
            return
        blocks = self._manager.get_blocks(request.request_id).blocks[0][progress.saved : end]
        self._manager.block_pool.touch(blocks)
        self._held += len(blocks)
        number = next(self._numbers)
        self._saves[number] = _Save(blocks, self._ranks)
        hashes = progress.hashes.between(progress.saved, end)
        step.saves[number] = Transfer(hashes, [block.block_id for block in blocks])
        progress.saved = end

    def _release(self, number: int) -> None:
        blocks = self._saves.pop(number).blocks
        self._held -= len(blocks)
        # As vLLM does, so that the end of a prefix is evicted first.
        self._manager.block_pool.free_blocks(reversed(blocks))
