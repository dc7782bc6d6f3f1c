"""KV caches whose every block's bytes follow from its key, and users for other processes."""

import os
import signal
import zlib
from contextlib import ExitStack, contextmanager
from functools import lru_cache

from support.homes import pattern
from support.pools import used
from support.traps import trapped

import softub
from softub.kv import KVCache
from softub.memory import Pool

# With their index, 64 of these fill 4 MiB.
BLOCK = 63 << 10
# That of a cache that NEAR and FAR fill.
SIZE = 192 * BLOCK


def keys(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


NEAR, FAR = keys("near", 64), keys("far", 128)


@lru_cache(16)
def block(key, nbytes=BLOCK):
    return pattern(nbytes, zlib.crc32(key.encode()))


def put(cache, names):
    return cache.put(names, [block(key, cache.block_bytes) for key in names])


def get(cache, names):
    """Which are hits. Each must have its key's bytes."""
    out = [bytearray(cache.block_bytes) for _ in names]
    hits = cache.get(names, out)
    for key, hit, got in zip(names, hits, out, strict=True):
        assert not hit or got == bytes(block(key, cache.block_bytes)), f"wrong bytes for {key}"
    return hits


@contextmanager
def handles():
    """Gives what makes a handle with a device of its own. Other keywords are that device's."""
    with ExitStack() as stack:

        def make(size, block_bytes=BLOCK, name="test", **settings):
            pool = stack.enter_context(Pool(stack.enter_context(softub.open(**settings))))
            return stack.enter_context(KVCache(pool, name, size=size, block_bytes=block_bytes))

        yield make


def filled(pool, make_cache, **settings):
    """A cache that has NEAR on the lender "near", and FAR on "far"."""
    pool.lend("4MiB", "near")
    cache = make_cache(SIZE, **settings)
    assert all(put(cache, NEAR))
    pool.lend("16MiB", "far")
    cache._shards.refresh()
    assert all(put(cache, FAR))
    assert used(pool) == {"near": 4, "far": 8}
    return cache


class User:
    """Other methods are the cache's."""

    def __init__(self, size, block_bytes=BLOCK, device=None, **options):
        self.pool = Pool(softub.open(**device or {}), **options)
        self.settings = {"size": size, "block_bytes": block_bytes}

    def __getattr__(self, name):
        if name == "cache":
            self.cache = KVCache(self.pool, "test", **self.settings)
            return self.cache
        return getattr(self.cache, name)

    def on_pool(self, method, *arguments):
        return getattr(self.pool, method)(*arguments)

    def shards(self):
        return self.cache._shards.describe()

    def put(self, names):
        return put(self.cache, names)

    def get(self, names):
        return get(self.cache, names)

    def stop_when_reserved(self):
        """Stop this process when it next has a region in the directory, and no ticket to it."""
        attach = self.pool._attach

        def stopping(*arguments, **options):
            del self.pool._attach
            os.kill(os.getpid(), signal.SIGSTOP)
            return attach(*arguments, **options)

        self.pool._attach = stopping

    def put_with_a_signal(self, key, number=signal.SIGSTOP):
        """The signal comes when it has copied some of the block."""
        return self.cache.put([key], [trapped(block(key, self.block_bytes), number)])

    def get_with_a_stop(self, key):
        out = trapped(bytes(self.block_bytes))
        (hit,) = self.cache.get([key], [out])
        assert not hit or out[:] == bytes(block(key, self.block_bytes))
        return hit
