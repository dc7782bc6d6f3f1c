"""SGLang's host pools, through its own MooncakeStore and through the native back end."""

import warnings
from contextlib import ExitStack

import pytest
import torch
from support import pools

from softub import InvalidSetting
from softub.memory import Pool

with warnings.catch_warnings(action="ignore"):
    from sglang.srt.mem_cache.hicache_storage import (
        HiCacheStorageConfig,
        PoolHitPolicy,
        PoolName,
        PoolTransfer,
    )
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
    from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
    from sglang.srt.mem_cache.storage import StorageBackendFactory

PAGE, LAYERS, TOKENS = 16, 3, 256
KEYS = [f"{number:064x}" for number in range(6)]
SETTINGS = {
    "mooncake": {"master_server_address": "127.0.0.1:50051", "global_segment_size": 64 << 20},
    "dynamic": {
        "backend_name": "softub",
        "module_path": "softub.connectors.sglang",
        "class_name": "SoftubStorage",
        "lend": "64MiB",
    },
}
both = pytest.mark.parametrize("backend", SETTINGS)


def host_pool(kind, layout="page_first", allocator="default", dtype=torch.bfloat16):
    """One that is full of random bytes."""
    common = {"layer_num": LAYERS, "device": "cpu", "enable_memory_saver": False}
    more = {"device_capacity_tokens": TOKENS, "start_layer": 0, "end_layer": LAYERS}
    if kind == "mha":
        device, make = MHATokenToKVPool(TOKENS, PAGE, dtype, 2, 64, **common), MHATokenToKVPoolHost
    else:
        device, make = MLATokenToKVPool(TOKENS, PAGE, dtype, 64, 16, **common), MLATokenToKVPoolHost
        more["target_layer_num"] = LAYERS
    buffers = device.get_device_pool_infos()[0].buffer_info
    pool = make(buffers, 2.0, 0, PAGE, layout, pin_memory=False, allocator_type=allocator, **more)
    pool.kv_buffer.view(torch.uint8).random_(0, 256)
    return pool


def slots(*pages):
    return torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE) for page in pages])


def contents(pool, *pages):
    """As SGLang itself reads those pages."""
    return [pool.get_data_page(page * PAGE).view(torch.uint8).numpy().tobytes() for page in pages]


@pytest.fixture
def attach():
    """Makes a back end as SGLang's cache controller does."""
    with ExitStack() as stack:

        def make(backend, pool, side=None, settings=(), **fields):
            given = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1, "attn_cp_rank": 0}
            given |= {"attn_cp_size": 1, "model_name": "org/model", "enable_storage_metrics": False}
            config = HiCacheStorageConfig(
                is_mla_model=isinstance(pool, MLATokenToKVPoolHost),
                is_page_first_layout=pool.layout == "page_first",
                extra_config=SETTINGS[backend] | dict(settings),
                **given | fields,
            )
            storage = StorageBackendFactory.create_backend(backend, config, pool)
            stack.callback(storage.store.close if backend == "mooncake" else storage.close)
            storage.register_mem_pool_host(pool)
            for name, each in (side or {}).items():
                storage.register_mem_host_pool_v2(each, name)
            storage.on_host_pools_registered()
            assert backend == "mooncake" or config.extra_config["interface_v1"]
            return storage

        yield make


@pytest.mark.parametrize(
    ("backend", "kind", "layout"),
    [
        *((each, "mha", "page_first") for each in SETTINGS),
        *((each, "mla", "page_first_direct") for each in SETTINGS),
        *((each, "mla", "layer_first") for each in SETTINGS),
        ("dynamic", "mha", "layer_first"),
        ("dynamic", "mha", "page_head"),
    ],
)
def test_another_server_gets_the_pages_and_nothing_else_changes(attach, backend, kind, layout):
    source, target = (host_pool(kind, layout, backend) for _ in range(2))
    writer, reader = attach(backend, source), attach(backend, target)
    others = [page for page in range(target.page_num) if page not in (9, 2, 7, 30, 4)]
    before = contents(target, *others)

    assert reader.batch_exists(KEYS) == 0
    assert writer.batch_set_v1(KEYS[:3] + KEYS[4:5], slots(5, 0, 3, 8)) == [True] * 4
    assert reader.batch_exists(KEYS) == 3
    assert reader.batch_get_v1(KEYS[:5], slots(9, 2, 7, 30, 4)) == [True, True, True, False, True]
    assert contents(target, 9, 2, 7, 4) == contents(source, 5, 0, 3, 8)
    assert contents(target, *others) == before
    assert writer.batch_set_v1(KEYS[:1], slots(5)) == [True]

    writer.clear()
    assert reader.batch_exists(KEYS) == 0


@both
def test_models_and_ranks_are_kept_apart(attach, backend):
    pool = host_pool("mha")
    attach(backend, pool, tp_size=2).batch_set_v1(KEYS[:1], slots(0))
    differences = [{}, {"tp_rank": 1}, {"model_name": "org/other"}, {"pp_rank": 1, "pp_size": 2}]
    differences.append({"settings": {"extra_backend_tag": "tuned"}})
    hits = [attach(backend, pool, tp_size=2, **each).batch_exists(KEYS) for each in differences]
    assert hits == [1, 0, 0, 0, 0]


def test_native_keys_also_cover_the_format_and_the_number_of_ranks(attach):
    attach("dynamic", host_pool("mha")).batch_set_v1(KEYS[:1], slots(0))
    assert attach("dynamic", host_pool("mha")).exists(KEYS[0])
    assert not attach("dynamic", host_pool("mha"), tp_size=2).exists(KEYS[0])
    assert not attach("dynamic", host_pool("mha", "layer_first")).exists(KEYS[0])
    assert not attach("dynamic", host_pool("mha", dtype=torch.float16)).exists(KEYS[0])


@both
def test_ranks_share_a_latent_cache_but_not_its_draft(attach, backend):
    mains, drafts = [host_pool("mla") for _ in range(2)], [host_pool("mha") for _ in range(2)]
    first, second = (
        attach(backend, mains[n], {PoolName.DRAFT: drafts[n]}, tp_rank=n, tp_size=2) for n in (0, 1)
    )
    draft = [PoolTransfer(PoolName.DRAFT, slots(1), keys=KEYS[:1])]
    first.batch_set_v1(KEYS[:1], slots(0))
    assert first.batch_set_v2(draft) == {"draft": [True]}
    assert second.batch_get_v1(KEYS[:1], slots(3)) == [True]
    assert contents(mains[1], 3) == contents(mains[0], 0)
    assert second.batch_get_v2(draft) == {"draft": [False]}


@both
@pytest.mark.parametrize(
    ("policy", "usable"),
    [
        ({}, [1, 2]),
        ({"hit_policy": PoolHitPolicy.TRAILING_PAGES, "keys": KEYS[:2]}, [1, 2, 5]),
        ({"hit_policy": PoolHitPolicy.BLOCK_GROUPS, "block_pages": 2}, [2, 4]),
    ],
)
def test_a_side_pool_limits_the_prefix(attach, backend, policy, usable):
    source, target = host_pool("mha"), host_pool("mha")
    writer, reader = (attach(backend, host_pool("mha"), {"swa": each}) for each in (source, target))
    stored = [KEYS[n] for n in (0, 1, 3, 4, 5)]
    writer.batch_set_v1(KEYS[:5], slots(*range(5)))
    writer.batch_set_v2([PoolTransfer("swa", slots(*range(5)), keys=stored)])

    found = reader.batch_exists_v2(KEYS, [PoolTransfer("swa", **policy)])
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (usable[-1], usable)
    assert found.extra_pool_hit_pages == {"kv": 5, "swa": usable[-1]}
    loaded = reader.batch_get_v2([PoolTransfer("swa", slots(7, 8, 9), keys=KEYS[1:4])])
    assert loaded == {"swa": [True, False, True]}
    assert contents(target, 7, 9) == contents(source, 1, 2)


def test_two_native_copies_outlast_a_lender(attach):
    source, target = host_pool("mha"), host_pool("mha")
    with Pool() as pool:
        for name in "ab":
            pool.lend("32MiB", name)
        writer = attach("dynamic", source, settings={"lend": None, "copies": 2})
        reader = attach("dynamic", target, settings={"lend": None})
        assert all(writer.batch_set_v1(KEYS, slots(*range(6))))
        pools.kill(pool, "a")
        assert all(reader.batch_get_v1(KEYS, slots(*range(6))))
    assert contents(target, *range(6)) == contents(source, *range(6))


def test_the_native_back_end_refuses_keys_that_it_would_not_honour(attach):
    with pytest.raises(InvalidSetting, match="use its mooncake back end"):
        attach("dynamic", host_pool("mha"), unified_suffixes=["l0_h0"])
