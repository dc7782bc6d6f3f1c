"""KV caches whose every block's bytes follow from its key, and users for other processes."""

import os
import signal
import zlib
from contextlib import ExitStack, contextmanager
from functools import lru_cache

from support.homes import pattern
from support.pools import used

import softub
from softub._core import opcodes
from softub.kv import KVCache
from softub.memory import Pool, Region

BLOCK = 64 << 10
_RUN = Region._run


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
    """A cache whose index and NEAR are on the lender "near", and FAR on "far"."""
    pool.lend("5MiB", "near")
    cache = make_cache("12MiB", **settings)
    assert all(put(cache, NEAR))
    pool.lend("16MiB", "far")
    assert all(put(cache, FAR))
    assert used(pool) == {"near": 5, "far": 8}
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

    def signal_at(self, step, number=signal.SIGKILL, only=None):
        """Signal this process before its write or atomic of that number, or that to one region."""
        self.counters()
        left = iter(range(step, -1000, -1))

        def wrap(real):
            def call(region, first, *others, **options):
                reads = getattr(first, "opcode", None) == opcodes.READ
                if not reads and only in (None, region.name) and next(left) == 0:
                    os.kill(os.getpid(), number)
                return real(region, first, *others, **options)

            return call

        Region._run = wrap(_RUN)
