"""LMCache's own connector and lookup client for Mooncake's store."""

import asyncio
from contextlib import ExitStack

import pytest
import torch
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.lookup_client.mooncake_lookup_client import MooncakeLookupClient
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend.connector.mooncakestore_connector import (
    MooncakestoreConnector,
)
from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase
from lmcache.v1.memory_management import MemoryFormat

CHUNK, MASTER = 256, "127.0.0.1:50077"
METADATA = LMCacheMetadata("org/model", 1, 1, 0, 0, torch.bfloat16, (3, 2, CHUNK, 2, 64))
# Two whole chunks, and a part of one.
TOKENS = list(range(2 * CHUNK + 100))


def configuration(**settings):
    settings |= {"local_hostname": "localhost", "metadata_server": "P2PHANDSHAKE"}
    settings |= {"master_server_address": MASTER, "global_segment_size": 64 << 20}
    extra = settings | {"transfer_timeout": 60, "mooncake_prefer_local_alloc": True}
    return LMCacheEngineConfig.from_defaults(
        max_local_cpu_size=0.03, save_unfull_chunk=True, extra_config=extra
    )


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def connect(run):
    with ExitStack() as stack:

        def make(**settings):
            config = configuration(**settings)
            memory = LocalCPUBackend(config, METADATA)
            stack.callback(memory.close)
            connector = MooncakestoreConnector(run.get_loop(), memory, config)
            stack.callback(lambda: run.run(connector.close()))
            return connector

        yield make


def chunks(connector):
    """Keys, and objects full of random bytes."""
    keys, objects = [], []
    for start, end, key in ChunkedTokenDatabase(configuration(), METADATA).process_tokens(TOKENS):
        shapes, dtypes = METADATA.get_shapes(end - start), METADATA.get_dtypes()
        made = connector.local_cpu_backend.allocate(shapes, dtypes, MemoryFormat.KV_2LTD)
        made.tensor.view(torch.uint8).random_(0, 256)
        keys.append(key)
        objects.append(made)
    return keys, objects


def contents(objects):
    return [each and (each.tensor.shape, bytes(each.byte_array)) for each in objects]


@pytest.mark.parametrize("save_chunk_meta", [True, False])
def test_another_server_gets_the_chunks(run, connect, save_chunk_meta):
    writer, reader = (connect(save_chunk_meta=save_chunk_meta) for _ in range(2))
    keys, objects = chunks(writer)
    assert not reader.exists_sync(keys[0])

    run.run(writer.batched_put(keys[::2], objects[::2]))
    assert run.run(reader.batched_async_contains("lookup", keys)) == 1
    found = run.run(reader.batched_get(keys))
    assert contents(found) == contents([objects[0], None, objects[2]])

    run.run(writer.put(keys[1], objects[1]))
    assert run.run(reader.exists(keys[1]))
    again = run.run(reader.batched_get(keys))
    assert contents(again) == contents(objects)
    for each in filter(None, [*objects, *found, *again]):
        each.ref_count_down()


def test_the_schedulers_lookup_client_finds_what_a_worker_put(run, connect):
    worker = connect()
    keys, objects = chunks(worker)
    run.run(worker.batched_put(keys[:2], objects[:2]))
    client = MooncakeLookupClient(configuration(), METADATA, MASTER)
    assert client.lookup(TOKENS) == 2 * CHUNK
    assert client.lookup([7, *TOKENS]) == 0
    client.store.close()
    for each in objects:
        each.ref_count_down()
