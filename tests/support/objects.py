"""Objects whose bytes follow from their keys."""

import zlib

from support.homes import pattern


def data_of(key, nbytes=1000):
    return bytes(pattern(nbytes, zlib.crc32(key.encode())))


def put(store, keys, nbytes=1000, **options):
    return store.put_many(keys, [data_of(key, nbytes) for key in keys], **options)


def held(store, keys, nbytes=1000, **options):
    """The keys that are hits. Each must have its key's bytes."""
    found = dict(zip(keys, store.get_many(keys, **options), strict=True))
    assert all(got in (None, data_of(key, nbytes)) for key, got in found.items())
    return [key for key, got in found.items() if got is not None]


def by_lender(store, figure="objects"):
    return {shard["lender"]: shard[figure] for shard in store.describe()["shards"]}
