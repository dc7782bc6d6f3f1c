"""A KV cache for LLM inference, in the memory of a pool."""

from softub.kv._cache import KVCache
from softub.kv._keys import block_keys

__all__ = ["KVCache", "block_keys"]
