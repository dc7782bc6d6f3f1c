"""The hashes of a request's blocks. vLLM's own depend on PYTHONHASHSEED and an adapter's path."""

import functools
import hashlib
import time
from array import array
from pathlib import Path
from typing import Any

from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

from softub.connectors.vllm._files import WeightFiles

_ADAPTERS_KEPT = 1024


class Adapters:
    """LoRA adapters by content. Make it before the workers load any."""

    def __init__(self) -> None:
        self._started = time.time()
        self._read = functools.lru_cache(_ADAPTERS_KEPT)(self._read_once)

    def digest(self, adapter: Any) -> str | None:
        """None if what the workers loaded may differ from what the files now hold."""
        if adapter is None:
            return ""
        found = self._read(adapter.lora_path)
        if found is None or found[0].changed_since(self._started):
            return None
        return f"{found[1]} {adapter.is_3d_lora_weight}"

    def _read_once(self, path: str) -> tuple[WeightFiles, str] | None:
        try:
            files = WeightFiles(Path(path).expanduser())
            return None if files.changed_since(self._started) else (files, files.digest())
        except (OSError, ValueError):
            return None


class BlockHashes:
    """Each covers its block and all before it: tokens, salt, adapter, images and embeddings."""

    def __init__(self, request: Any, block_tokens: int, adapter: str) -> None:
        self._request = request
        self._block_tokens = block_tokens
        self._last = hashlib.sha256(adapter.encode()).digest()
        self._hashes: list[bytes] = []
        self._next_input = 0

    def between(self, first: int, end: int) -> list[bytes]:
        for index in range(len(self._hashes), end):
            start, stop = index * self._block_tokens, (index + 1) * self._block_tokens
            extras, self._next_input = generate_block_hash_extra_keys(
                self._request, start, stop, self._next_input
            )
            others = repr([extra for extra in extras or () if extra[0] != "lora"])
            tokens = array("q", self._request.all_token_ids[start:stop]).tobytes()
            self._last = hashlib.sha256(self._last + tokens + others.encode()).digest()
            self._hashes.append(self._last)
        return self._hashes[first:end]
