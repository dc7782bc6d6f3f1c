"""A storage back end for SGLang's HiCache, which SGLang loads by this module's name.

A page is one object, which moves straight between the store and SGLang's host pool.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

import numpy as np
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from softub import InvalidSetting
from softub.memory import Pool
from softub.store import Addresses, Store, StoreNotFound

__all__: list[str] = []

# What decides the bytes of a host pool's page, besides the model and the rank.
_FORMAT = ("layout", "dtype", "page_size", "size_per_token", "start_layer", "end_layer")


class SoftubStorage(HiCacheStorage):
    rank_keyed_mha_drafts = True

    def __init__(self, config: HiCacheStorageConfig, _: object = None) -> None:
        if config.unified_suffixes or config.unified_pool_plans or config.kv_sharded_store:
            raise InvalidSetting(
                "SoftubStorage has keys of its own; for SGLang's unified keys or sharded cache, "
                "use its mooncake back end under `softub run --mooncake`"
            )
        settings = config.extra_config
        # SGLang reads this next, and without it would copy each page.
        settings["interface_v1"] = 1
        self._config = config
        # The host pools, with the start of their keys, by name.
        self._pools: dict[str, tuple[Any, str]] = {}
        with ExitStack() as stack:
            pool = stack.enter_context(Pool(name=settings.get("pool")))
            ranks = config.dp_rank, config.pp_rank, config.tp_rank, config.attn_cp_rank
            if settings.get("lend") is not None and not any(ranks):
                pool.lend(settings["lend"], until_exit=True)
            name, copies = settings.get("store", "sglang"), settings.get("copies", 1)
            try:
                self._store = Store(name, pool, size=settings.get("size"), copies=copies)
            except StoreNotFound:
                self._store = Store(name, pool, size="all", copies=copies)
            stack.enter_context(self._store)
            self._resources = stack.pop_all()

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._pools[PoolName.KV] = mem_pool_host, self._prefix(PoolName.KV, mem_pool_host)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if host_pool_name != PoolName.KV:
            self._pools[host_pool_name] = host_pool, self._prefix(host_pool_name, host_pool)

    def exists(self, key: str) -> bool:
        return bool(self.batch_exists([key]))

    def batch_exists(self, keys: Sequence[str], extra_info: object = None) -> int:
        return _leading(self._store.contains_many(self._keys(PoolName.KV, keys), lease=True))

    def batch_exists_v2(
        self,
        keys: Sequence[str],
        pool_transfers: Sequence[PoolTransfer] | None = None,
        extra_info: object = None,
    ) -> PoolTransferResult:
        """The prefixes, in pages, that every pool can restore."""
        pages = len(keys) if self._is_empty(PoolName.KV) else self.batch_exists(keys)
        hits, usable = {PoolName.KV: pages} if pages else {}, set(range(1, pages + 1))
        for transfer in pool_transfers or ():
            found = self._store.contains_many(self._keys(transfer.name, keys[:pages]), lease=True)
            if ends := _restorable(transfer, found):
                hits[transfer.name] = ends[-1]
            usable.intersection_update(ends)
        return PoolTransferResult(max(usable, default=0), hits, sorted(usable))

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: object = None
    ) -> list[bool]:
        return self._get(PoolName.KV, keys, host_indices)

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: object = None
    ) -> list[bool]:
        return self._set(PoolName.KV, keys, host_indices)

    def batch_get_v2(
        self, transfers: Sequence[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return _by_pool((t.name, self._get(t.name, t.keys, t.host_indices)) for t in transfers)

    def batch_set_v2(
        self, transfers: Sequence[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return _by_pool((t.name, self._set(t.name, t.keys, t.host_indices)) for t in transfers)

    def get(self, *arguments: object, **options: object) -> Any:
        raise NotImplementedError("SoftubStorage has only the calls that do not copy: v1 and v2")

    set = batch_get = batch_set = get

    def clear(self) -> None:
        self._store.clear()

    def close(self) -> None:
        self._resources.close()

    def _prefix(self, name: str, host_pool: Any) -> str:
        config = self._config
        # As SGLang decides whether every rank writes the pool's pages, or only one.
        is_draft = name in (PoolName.DRAFT, PoolName.DRAFT_SWA)
        is_sharded = (
            not config.is_rank_replicated
            or name == PoolName.MAMBA
            or (is_draft and isinstance(host_pool, MHATokenToKVPoolHost))
        )
        identity = (
            *(config.model_name, config.extra_config.get("extra_backend_tag"), str(name)),
            *(type(host_pool).__name__, *(getattr(host_pool, each, None) for each in _FORMAT)),
            (config.tp_rank, config.tp_size) if is_sharded else None,
            *(config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size),
            *(config.dcp_rank, config.dcp_size),
        )
        return f"sglang/{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}/"

    def _is_empty(self, name: str) -> bool:
        """Some models' main pool only numbers the pages that their other pools hold."""
        return name == PoolName.KV and self.mem_pool_host.kv_buffer is None

    def _keys(self, name: str, keys: Sequence[str]) -> list[str]:
        prefix = self._pools[name][1]
        return [prefix + key for key in keys]

    def _pages(self, name: str, count: int, indices: Any) -> Addresses:
        found = self._pools[name][0].get_page_buffer_meta(indices)
        return Addresses(*(np.array(each, np.uint64).reshape(count, -1) for each in found))

    def _get(self, name: str, keys: Sequence[str], indices: Any) -> list[bool]:
        if not keys or self._is_empty(name):
            return [True] * len(keys or ())
        return self._store.get_many(self._keys(name, keys), self._pages(name, len(keys), indices))

    def _set(self, name: str, keys: Sequence[str], indices: Any) -> list[bool]:
        if not keys or self._is_empty(name):
            return [True] * len(keys or ())
        pages = self._pages(name, len(keys), indices)
        return list(map(bool, self._store.put_many(self._keys(name, keys), pages)))


def _leading(found: Iterable[bool]) -> int:
    return sum(takewhile(bool, found))


def _restorable(transfer: PoolTransfer, found: list[bool]) -> list[int]:
    """The lengths of the prefixes that a pool can restore, given which of its pages are stored."""
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        window = max(1, len(transfer.keys or ()))
        return [n for n in range(1, len(found) + 1) if all(found[max(0, n - window) : n])]
    # A block has its last page's key.
    block = max(1, transfer.block_pages) if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS else 1
    return list(range(block, block * _leading(found[block - 1 :: block]) + 1, block))


def _by_pool(results: Iterable[tuple[str, list[bool]]]) -> dict[str, list[bool]]:
    """A pool may have several transfers."""
    merged: dict[str, list[bool]] = {}
    for name, each in results:
        merged.setdefault(name, []).extend(each)
    return merged
