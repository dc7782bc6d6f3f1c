"""The KV cache, with blocks in GPU memory."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import caches, gpu, standin
from support.caches import BLOCK, FAR, NEAR, User, block, keys
from support.pools import kill, paused
from support.processes import wait_until

import softub
from softub.memory import Pool
from softub.store import Addresses, Store

MIB = 1 << 20


@pytest.fixture
def pool(pool_apart):
    with Pool() as pool:
        yield pool


@pytest.fixture
def make_cache(pool):
    with caches.handles() as make:
        yield make


@pytest.fixture
def cache(pool, make_cache):
    """It holds two blocks."""
    pool.lend("4MiB")
    return make_cache(2 * BLOCK)


def on_gpu(data):
    return gpu.array(data)


def scattered(data):
    """Uneven parts of one allocation, in reverse order and with gaps."""
    cuts = [0, 1, 1, 4097, len(data) // 2, len(data)]
    memory = gpu.empty(len(data) + 64 * len(cuts))
    parts, end = [], memory.nbytes
    for first, last in itertools.pairwise(cuts):
        parts.append(memory[end - (last - first) : end])
        parts[-1].fill(data[first:last])
        end -= last - first + 7
    return parts


def mixed(data):
    return [
        np.frombuffer(bytearray(data[:100]), np.uint8),
        on_gpu(data[100:-5]),
        bytearray(data[-5:]),
    ]


KINDS = on_gpu, scattered, mixed, bytearray


def contents(made):
    parts = made if isinstance(made, list) else [made]
    return b"".join(
        each.tobytes() if isinstance(each, gpu.Array) else bytes(each) for each in parts
    )


def put(cache, names, *kinds):
    each = zip(names, itertools.cycle(kinds or [on_gpu]))
    return cache.put(names, [kind(bytes(block(key, cache.block_bytes))) for key, kind in each])


def get(cache, names, *kinds):
    """Which are hits. Each must have its key's bytes."""
    each = zip(names, itertools.cycle(kinds or [on_gpu]))
    out = [kind(bytes(cache.block_bytes)) for _, kind in each]
    hits = cache.get(names, out)
    for key, hit, got in zip(names, hits, out, strict=True):
        assert not hit or contents(got) == bytes(block(key, cache.block_bytes)), key
    return hits


class GpuUser(User):
    def put(self, names):
        return put(self.cache, names)

    def get(self, names):
        return get(self.cache, names)


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_block_is_a_hit_in_any_kind_of_memory(pool, make_cache, path):
    pool.lend("16MiB")
    cache = make_cache("12MiB", path=path)
    names = []
    for number, kinds in enumerate([*zip(KINDS), KINDS]):
        names += (new := keys(f"{number}-", 15))
        assert put(cache, new, *kinds) == [True] * 15
    names += keys("absent", 5)
    random.Random(1).shuffle(names)
    for kinds in [*zip(KINDS), KINDS]:
        assert get(cache, names, *kinds) == [not key.startswith("absent") for key in names]
    assert (cache.counters()["overwritten"], cache.counters()["failures"]) == (0, 0)


def test_large_blocks_of_an_odd_size(pool, make_cache):
    pool.lend("32MiB")
    cache = make_cache(3 * (5 * MIB + 3), 5 * MIB + 3)
    assert put(cache, keys("a", 3), scattered) == [True] * 3
    assert get(cache, keys("a", 3)) == caches.get(cache, keys("a", 3)) == [True] * 3


def test_dlpack_objects_have_numpys_types_and_pointers_have_none(cache):
    data = bytes(block("a"))
    halves = np.frombuffer(data, np.float16).reshape(4, -1)
    assert (
        cache.put(["gpu", "host"], [on_gpu(data).view(np.float16, (4, -1)), halves]) == [True] * 2
    )
    for key in "gpu", "host":
        for view, expected in (
            (lambda memory: memory.view(np.float16, (4, -1)), True),
            (lambda memory: [memory.view(np.float16, (4, -1))[n] for n in range(4)], True),
            (lambda memory: softub.Pointer(memory.address, BLOCK), True),
            (lambda memory: memory.view(np.int16, (4, -1)), False),
            (lambda memory: memory.view(np.float16, (8, -1)), False),
            (lambda memory: memory, False),
        ):
            memory = on_gpu(bytes(BLOCK))
            assert cache.get([key], [view(memory)]) == [expected]
            assert not expected or memory.tobytes() == data
        assert cache.get([key], [out := np.empty_like(halves)]) == [True]
        assert out.tobytes() == data
        assert cache.get([key], [out.view(np.int16)]) == [False]
    assert cache.counters()["overwritten"] == 0


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "f4", "f8", "c8", "c16"])
def test_each_of_numpys_types_is_known(cache, dtype):
    ones = np.ones(BLOCK // np.dtype(dtype).itemsize, dtype)
    cache.put(["a"], [ones])
    assert cache.get(["a"], [(out := gpu.empty(BLOCK)).view(dtype)]) == [True]
    assert out.tobytes() == ones.tobytes()


def test_a_segments_buffer_is_plain_bytes(pool, cache):
    cache.put(["a"], [np.frombuffer(block("a"), np.float32)])
    with pool.device.alloc(BLOCK, device="cuda:0") as segment:
        assert cache.get(["a"], [segment.buffer]) == [True]
        assert gpu.read(segment.buffer) == bytes(block("a"))


def test_bad_buffers_are_refused_before_anything_moves(cache):
    put(cache, ["a", "b"])
    memory = on_gpu(bytes(2 * BLOCK))
    for words, out in (
        ("overlap", [memory[:BLOCK], memory[BLOCK - 1 : -1]]),
        ("block 1 has 64,511 bytes", [memory[:BLOCK], memory[BLOCK + 1 :]]),
        ("not contiguous", [bytearray(BLOCK), memory[::2]]),
    ):
        with pytest.raises(ValueError, match=words):
            cache.get(["a", "b"], out)
    assert memory.tobytes() == bytes(2 * BLOCK)


@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.parametrize("pointers", [False, True])
def test_calls_come_after_the_callers_stream(pool, make_cache, count, pointers):
    pool.lend("4MiB")
    cache, names = make_cache("1MiB"), keys("a", count)
    # Pinning memory may wait for every stream, which would hide a missing wait.
    put(cache, keys("first", count))
    data = b"".join(bytes(block(key)) for key in names)
    memory = on_gpu(bytes(len(data)))
    with gpu.Stream() as stream:
        blocks = [memory[n * BLOCK :][:BLOCK] for n in range(count)]
        if pointers:
            blocks = [softub.Pointer(each.address, BLOCK, stream.handle) for each in blocks]
        memory.fill_late(data)
        assert all(cache.put(names, blocks))
        assert all(caches.get(cache, names))

        memory.fill_late(bytes(len(data)))
        assert all(cache.get(names, blocks))
        assert memory.tobytes() == data
        stream.synchronize()
        assert memory.tobytes() == data


def test_threads_share_a_handle(pool, make_cache):
    pool.lend("16MiB")
    cache = make_cache("8MiB")

    def work(thread):
        with gpu.Stream():
            for turn in range(3):
                names = keys(f"{thread}.{turn}-", 9)
                assert put(cache, names) == get(cache, names) == [True] * 9

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))


def test_gets_that_race_evictions_have_the_right_bytes_or_miss(pool, make_cache):
    pool.lend("4MiB")
    reader, writer, done = make_cache(8 * BLOCK), make_cache(8 * BLOCK), threading.Event()
    names = [keys(f"{number}-", 8) for number in range(2)]
    sources = [[on_gpu(bytes(block(key))) for key in each] for each in names]
    out = [gpu.empty(BLOCK) for _ in range(8)]

    def churn():
        for turn in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle([0, 1])):
            writer.put(names[turn], sources[turn])

    def has_seen_enough():
        for key, hit, got in zip(names[0], reader.get(names[0], out), out, strict=True):
            assert not hit or got.tobytes() == bytes(block(key))
        return min(reader.counters()["hits"], reader.counters()["overwritten"]) >= 10

    with ThreadPoolExecutor(1) as thread:
        churning = thread.submit(churn)
        try:
            wait_until(has_seen_enough)
        finally:
            done.set()
        churning.result()
    assert reader.counters()["failures"] == writer.counters()["failures"] == 0


def test_a_dead_lender_costs_its_blocks_only(pool, make_cache):
    cache = caches.filled(pool, make_cache, timeout=2)
    kill(pool, "far")
    assert get(cache, FAR + NEAR) == [False] * 128 + [True] * 64
    assert cache.counters()["failures"] == 1
    pool.lend("8MiB", "new")
    assert all(put(cache, FAR))
    assert all(get(cache, NEAR + FAR))


@pytest.mark.slow
def test_a_silent_lender_costs_misses_while_it_lasts(pool, make_cache):
    cache = caches.filled(pool, make_cache, path="wire")
    with paused(pool, "far"):
        assert get(cache, FAR + NEAR) == [False] * 128 + [True] * 64
    wait_until(lambda: cache.lookup(FAR) == len(FAR))
    assert all(get(cache, NEAR + FAR))
    assert cache.counters()["failures"] == 0


@pytest.mark.standin_only
def test_without_pinned_memory_a_call_raises_and_loses_nothing(cache):
    caches.put(cache, ["a", "b"])
    before, memory = cache.counters(), on_gpu(bytes(block("c")))
    with standin.configured(pinned_bytes=0):
        for call, key in (cache.put, "c"), (cache.get, "a"):
            with pytest.raises(softub.OutOfMemory, match="pin"):
                call([key], [memory])
    assert cache.counters() == before
    assert get(cache, ["a", "b", "c"]) == [True, True, False]


@pytest.mark.standin_only
def test_a_put_during_a_capture_raises_and_evicts_nothing(cache):
    put(cache, ["a", "b"])
    memory, stream = gpu.empty(BLOCK), gpu.Stream()
    with stream.capturing(), pytest.raises(softub.AcceleratorError, match="captur"):
        cache.put(["c"], [softub.Pointer(memory.address, BLOCK, stream.handle)])
    assert get(cache, ["a", "b", "c"]) == [True, True, False]


class Failing(GpuUser):
    def fail_in(self, method, names):
        blocks = [gpu.empty(self.block_bytes) for _ in names]
        standin.configure(copies_until_failure=0)
        with pytest.raises(softub.AcceleratorError):
            getattr(self.cache, method)(names, blocks)
        return self.counters()


@pytest.mark.standin_only
@pytest.mark.parametrize(("method", "prefix"), [("get", "old"), ("put", "new")])
def test_a_failed_gpu_is_not_blamed_on_a_lender(pool, make_cache, spawn, method, prefix):
    pool.lend("16MiB")
    shape, old = ("12MiB", 2 * MIB), keys("old", 3)
    cache, user = make_cache(*shape), spawn().make(Failing, *shape)
    caches.put(cache, old)
    counts = user.fail_in(method, keys(prefix, 3))
    assert not any(counts.values())
    # The room that the put took is free again.
    assert all(caches.put(cache, later := keys("later", 3)))
    assert all(caches.get(cache, old + later))


@pytest.mark.standin_only
def test_a_hit_on_the_lenders_host_is_one_copy_with_no_staging(pool, make_cache):
    pool.lend("8MiB")
    cache, names = make_cache("4MiB"), keys("a", 40)
    assert all(put(cache, names))
    assert all(get(cache, names))
    blocks = [gpu.empty(BLOCK) for _ in names]
    with standin.counting() as done:
        assert all(cache.get(names, blocks))
    assert done["registered_to_device_bytes"] == 40 * BLOCK
    assert done["copy_calls"] + done["batch_calls"] + done["kernel_calls"] == 1
    assert [each.tobytes() for each in blocks] == [bytes(block(key)) for key in names]


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_store_takes_raw_addresses_of_gpu_memory_on_any_thread(pool, path):
    pool.lend("8MiB")
    data = [bytes(block(key)) for key in "ab"]
    source, target = on_gpu(bytes(2 * BLOCK)), on_gpu(bytes(2 * BLOCK))
    with (
        softub.open(path=path) as device,
        Pool(device) as own,
        Store("test", own, size="4MiB") as store,
    ):
        source.fill_late(b"".join(data))
        halves = np.array([[0, BLOCK // 2], [BLOCK, 3 * BLOCK // 2]])
        sizes = np.full((2, 2), BLOCK // 2)
        assert all(
            store.put_many_async(["a", "b"], Addresses(source.address + halves, sizes)).result()
        )
        assert store.get_many(["a", "b"]) == data
        assert all(store.get_many(["b", "a"], Addresses(target.address + halves, sizes)))
    assert target.tobytes() == data[1] + data[0]


@pytest.mark.real_gpu
def test_pages_of_torchs_tensors_on_a_busy_stream(pool, make_cache):
    import torch

    def pages(layers, numbers):
        return [[layer[number] for layer in layers] for number in numbers]

    pool.lend("80MiB")
    cache, names = make_cache("64MiB", 64 * 32768), keys("a", 32)
    shape = (64, 64, 16, 8, 128)
    values = torch.randn(shape, device="cuda").bfloat16()
    source, target = (torch.zeros_like(values) for _ in range(2))
    here, there = (random.Random(seed).sample(range(64), 32) for seed in (1, 2))
    blocks, out = pages(source, here), pages(target, there)
    assert all(cache.put(keys("first", 32), blocks))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        source.copy_(values)
        assert all(cache.put(names, blocks))
        torch.cuda._sleep(200_000_000)
        target.zero_()
        assert all(cache.get(names, out))
    assert torch.equal(target[:, there], values[:, here])
    assert not target[:, sorted({*range(64)} - {*there})].any()

    on_host = torch.empty(32, 64, *shape[2:], dtype=torch.bfloat16)
    assert all(cache.get(names, on_host))
    assert torch.equal(on_host, values[:, here].transpose(0, 1).cpu())
    assert not any(cache.get(names, on_host.cuda().view(torch.float16)))


@pytest.mark.real_gpu
def test_cupy_and_torch_agree_on_types(cache):
    import torch

    cupy = pytest.importorskip("cupy")
    values = torch.rand(2, 16, BLOCK // 64, device="cuda")
    assert cache.put(["a", "b"], values) == [True, True]
    out = cupy.zeros(tuple(values.shape), cupy.float32)
    assert cache.get(["a", "b"], out) == [True, True]
    assert (out.get() == values.cpu().numpy()).all()
    assert cache.get(["a", "b"], out.view(cupy.int32)) == [False, False]
