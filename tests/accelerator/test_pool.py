"""Pools with lenders of GPU memory, and GPU buffers in regions of either kind."""

import json
import logging
import os
import resource
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import cuda, gpu, keepers, manual, standin
from support.cli import cli  # noqa: F401
from support.homes import pattern
from support.lenders import Foreground
from support.live import has_ended
from support.pools import MIB, Borrower, kill, lenders, listing, used
from support.processes import wait_until

import softub
from softub._core import execute
from softub.memory import (
    Barrier,
    Counter,
    LeaseExpired,
    Lock,
    Pool,
    PoolExhausted,
    QuotaExceeded,
    RegionExists,
)
from softub.memory._pool._lender._lender import Lender

DATA = bytes(pattern(6 * MIB, 1))
OTHER = bytes(pattern(6 * MIB, 2))
PAGE = 32 << 10


@pytest.fixture
def pool(pool_apart):
    with Pool() as opened:
        yield opened


def lend(pool, device="cuda:0", **mebibytes):
    for name, size in mebibytes.items():
        pool.lend(size * MIB, name, device=device)


def where(pool, region):
    return {name: size // MIB for name, size in listing(pool, region)["lenders"].items()}


def held(pid):
    """The MiB that a process has on the stand-in's GPUs."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        if link.exists() and "stand-in device memory" in str(link.resolve()):
            return link.stat().st_blocks * 512 // MIB
    return 0


def assert_held_up(pool, lender, reason):
    with pytest.raises(softub.Timeout):
        pool.drain(lender, timeout=0)
    wait_until(lambda: reason in (lenders(pool)[lender]["problem"] or ""))


def wait_for_drain(pool, lender):
    wait_until(lambda: lender not in lenders(pool))


class Viewer(Borrower):
    def take_view(self):
        self.viewed = self.region.view()

    def store(self, data):
        gpu.write(self.viewed, data)

    def drop_view(self):
        del self.viewed

    def close_all(self):
        self.pool.close()
        self.pool.device.close()


def assert_every_copy_works(region):
    size = len(DATA)
    assert region.read(size) == bytes(size)
    out = gpu.empty(size)
    region.write(DATA)
    region.read_into(out)
    assert out.tobytes() == DATA

    source = gpu.empty(size)
    with gpu.Stream():
        source.fill_late(OTHER)
        region.write(source)
    assert region.read(size) == OTHER

    # Scattered, and some of them across the boundaries of stripes.
    offsets = [n * MIB - PAGE // 2 for n in (4, 1, 5, 2, 3)]
    pages = gpu.array(DATA[: 5 * PAGE])
    region.write_many([(at, pages[n * PAGE : (n + 1) * PAGE]) for n, at in enumerate(offsets)])
    expected = bytearray(OTHER)
    for n, at in enumerate(offsets):
        expected[at : at + PAGE] = DATA[n * PAGE : (n + 1) * PAGE]
    assert region.read(size) == expected
    on_host = bytearray(PAGE)
    outs = [(at + 7, out[n * PAGE : (n + 1) * PAGE]) for n, at in enumerate(offsets)]
    region.read_many([*outs, (offsets[0], on_host)])
    assert on_host == DATA[:PAGE]
    for at, piece in outs:
        assert piece.tobytes() == expected[at : at + PAGE]
    return expected


@pytest.mark.parametrize("path", ["auto", "wire"])
@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_striped_region_takes_host_and_gpu_buffers(pool_apart, device, copies, path):
    with softub.open(path=path) as ub, Pool(ub) as pool:
        lend(pool, device, a=4, b=4, **({"c": 4} if copies == 2 else {}))
        region = pool.alloc(len(DATA), copies=copies, device=device)
        assert region.device == device.partition(":")[0]
        assert len(where(pool, region.id)) == copies + 1
        expected = assert_every_copy_works(region)
        if copies == 2:
            kill(pool, "a")
            out = gpu.empty(len(DATA))
            region.read_into(out)
            assert out.tobytes() == expected


@pytest.mark.slow
def test_a_gpu_region_is_reached_from_another_host(pool_apart, hosts, spawn):
    def join(host):
        return host.adopt(spawn()).make(Far, {"address": host.address, "trusted": True})

    near, far = map(join, hosts)
    try:
        near.on_pool("lend", "8MiB", "a", device="cuda:0")
        with pytest.raises(PoolExhausted, match="no lenders of this host's cuda"):
            far.alloc(len(DATA), device="cuda:0")
        far.alloc(len(DATA), "weights", device="cuda")
        expected = far.copy_every_way()
        with pytest.raises(softub.PathUnavailable):
            far.take_view()

        near.open("weights")
        near.take_view()
        near.store(b"stored")
        near.drop_view()
        far.on_pool("lend", "8MiB", "b", device="cuda:0")
        far.on_pool("drain", "a")
        assert near.read(len(DATA)) == b"stored" + expected[6:]
        far.take_view()
    finally:
        for borrower in near, far:
            borrower.process.call(keepers.end_all)


class Far(Viewer):
    def copy_every_way(self):
        return assert_every_copy_works(self.region)


def test_each_kind_of_region_has_only_its_kind_of_lender(pool):
    lend(pool, gpu=8)
    with pytest.raises(PoolExhausted, match="no lenders of host memory"):
        pool.alloc(1)
    lend(pool, "cpu", host=4)
    with pytest.raises(PoolExhausted):
        pool.alloc("5MiB")
    with pytest.raises(PoolExhausted, match=r"of GPU memory .* --device cuda"):
        pool.alloc("9MiB", device="cuda")
    with pytest.raises(PoolExhausted, match="needs two"):
        pool.alloc(1, copies=2, device="cuda")

    pool.alloc("2MiB", "plain")
    pool.alloc("2MiB", "fast", device="cuda")
    assert (where(pool, "plain"), where(pool, "fast")) == ({"host": 2}, {"gpu": 2})
    assert (listing(pool, "plain")["device"], listing(pool, "fast")["device"]) == ("cpu", "cuda")
    assert pool.open("fast").device == "cuda"
    assert pool.alloc("2MiB", "fast", exist_ok=True, device="cuda").device == "cuda"
    for name, device in ("fast", "cpu"), ("plain", "cuda"):
        with pytest.raises(RegionExists, match="ask for the same"):
            pool.alloc("2MiB", name, exist_ok=True, device=device)
    for name in "host", "gpu":
        with pytest.raises(PoolExhausted, match="has room for"):
            pool.drain(name)
    for name, device in ("host", "cuda:0"), ("gpu", "cpu"):
        with pytest.raises(softub.InvalidSetting, match="has that name"):
            pool.lend("16MiB", name, device=device)
    assert {n: each["size"] // MIB for n, each in lenders(pool).items()} == {"gpu": 8, "host": 4}


def test_gpu_memory_is_counted_in_whole_2_mib(pool):
    with pytest.raises(ValueError, match="at least 2MiB"):
        lend(pool, a=1)
    lend(pool, a=7)
    assert lenders(pool)["a"]["size"] == 6 * MIB
    pool.set_quota("default", "7MiB")
    small, odd = pool.alloc(1, device="cuda"), pool.alloc("3MiB", device="cuda")
    assert used(pool) == {"a": 6}
    assert pool.describe()["tenants"][0]["used"] == 6 * MIB
    with pytest.raises(QuotaExceeded):
        pool.alloc(1, device="cuda")
    with pytest.raises(softub.InvalidSetting, match="in use"):
        lend(pool, a=5)
    pool.set_quota("default", None)
    lend(pool, a=8)
    pool.alloc(1, device="cuda")
    small.write(b"x")
    odd.write(DATA[: 3 * MIB])
    assert (small.read(1), odd.read(3 * MIB)) == (b"x", DATA[: 3 * MIB])


def test_the_commands_lend_and_list_a_gpu(pool, cli):  # noqa: F811
    pytest.importorskip("typer")
    cli.env |= {name: os.environ[name] for name in ("SOFTUB_KEEPER", "SOFTUB_POOL_STORE")}
    lent = json.loads(cli.output("pool", "lend", "4MiB", "--device", "cuda:0", "--json"))
    assert lent["device"].startswith("cuda:")
    assert "lends 8MiB of cuda:" in cli.output("pool", "lend", "8MiB", "--device", "cuda:0")
    host = pool.lend("1MiB")
    assert lenders(pool).keys() == {host, lent["name"]}
    pool.alloc("2MiB", "fast", device="cuda")
    lines = map(str.split, cli.output("pool", "list").splitlines())
    rows = {words[0]: words for words in lines if words}
    assert (rows[host][-1], rows[lent["name"]][-1]) == ("cpu", lent["device"])
    assert rows["fast"][-2:] == ["cuda", lent["name"]]


@pytest.mark.standin_only
def test_gpus_keep_their_names_whichever_are_visible(pool, monkeypatch):
    first = pool.lend("4MiB", device="cuda:0")
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "1")
        second = pool.lend("4MiB", device="cuda:0")
        pool.alloc("2MiB", "second", device="cuda:0")
        with pytest.raises(softub.InvalidSetting, match="a lender of cuda:0 has that name"):
            pool.lend("4MiB", first, device="cuda:0")
    assert pool.lend("8MiB", device="cuda:1") == second
    assert (first[-6:], second[-6:]) == ("-cuda0", "-cuda1")
    found = {name: (each["device"], each["size"] // MIB) for name, each in lenders(pool).items()}
    assert found == {first: ("cuda:0", 4), second: ("cuda:1", 8)}
    assert pool.open("second").view().device == "cuda:1"
    # Although the other is emptier.
    assert pool.alloc("2MiB", device="cuda:0").view().device == "cuda:0"


@pytest.mark.standin_only
def test_a_name_passes_at_once_from_one_memory_to_another(pool):
    for device in "cpu", "cuda:0", "cuda:1":
        pool.lend("2MiB", "a", device=device)
        with pool.alloc(1, device=device) as region:
            assert device == "cpu" or region.view().device == device
        pool.drain("a")


def test_what_cannot_be_lent_is_refused_at_once(pool):
    for device in "gpu", "cuda:-1", "npu:0", 0:
        with pytest.raises(ValueError, match="device must be"):
            pool.lend("2MiB", device=device)
        with pytest.raises(ValueError, match="device must be"):
            pool.alloc("2MiB", device=device)
    with pytest.raises(softub.AcceleratorError):
        pool.lend("2MiB", device="cuda:99")
    with pytest.raises(softub.OutOfMemory, match="lend less"):
        pool.lend("16TiB", "a", device="cuda:0")
    assert not lenders(pool)
    lend(pool, a=2)
    with pytest.raises(softub.OutOfMemory, match="lend less"):
        pool.lend("16TiB", "a", device="cuda:0")
    assert lenders(pool)["a"]["size"] == 2 * MIB


@pytest.mark.standin_only
def test_a_lender_has_the_driver_that_its_starter_would_find(pool, monkeypatch):
    folder = Path(os.environ[cuda.STANDIN_VARIABLE]).parent
    monkeypatch.setenv("LD_LIBRARY_PATH", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # in case this machine has a real driver
    with pytest.raises(softub.AcceleratorError):
        lend(pool, a=2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("LD_LIBRARY_PATH", folder.name)
    lend(pool, a=2)
    assert pool.alloc(1, device="cuda").read(1) == b"\0"


@pytest.mark.standin_only
def test_a_gpu_that_has_filled_up_is_passed_over(pool):
    lend(pool, source=64)
    region = pool.alloc("64MiB", device="cuda")
    region.write(DATA)
    lend(pool, full=256)
    # The stand-in's memory is a file.
    resource.prlimit(lenders(pool)["full"]["pid"], resource.RLIMIT_FSIZE, (48 * MIB, 48 * MIB))
    with pytest.raises(PoolExhausted, match="one has failed"):
        pool.alloc("64MiB", device="cuda")
    assert_held_up(pool, "source", "cannot move yet")

    lend(pool, spare=128)
    assert where(pool, pool.alloc("64MiB", device="cuda").id) == {"spare": 64}
    wait_for_drain(pool, "source")
    assert used(pool) == {"full": 0, "spare": 128}
    assert region.read(len(DATA)) == DATA


def test_a_lost_copy_is_made_again_on_a_gpu(pool):
    lend(pool, a=6, b=6)
    region = pool.alloc(len(DATA), "weights", copies=2, device="cuda")
    region.write(DATA)
    lend(pool, "cpu", host=64)
    lend(pool, c=6)
    kill(pool, "a")
    wait_until(lambda: where(pool, "weights") == {"b": 6, "c": 6})
    kill(pool, "b")
    assert region.read(len(DATA)) == DATA


@pytest.mark.parametrize("name", ["weights", None])
def test_gpu_copies_are_made_alike_after_a_write_that_reached_one(pool, monkeypatch, name):
    def to_the_first(client, plan, indexes):
        execute([(plan, {i: next(iter(client.stripes[i].copies.values())) for i in indexes})])
        raise KeyboardInterrupt

    lend(pool, a=8, b=6)
    region = pool.alloc(len(DATA), name, copies=2, device="cuda")
    with monkeypatch.context() as patch:
        patch.setattr("softub.memory._pool._borrower._batch.write", to_the_first)
        with pytest.raises(KeyboardInterrupt):
            region.write(DATA[100:], 100)
    assert region.read(len(DATA)) == bytes(100) + DATA[100:]
    kill(pool, "a")
    assert region.read(len(DATA)) == bytes(100) + DATA[100:]


class LenderInProcess:
    def __init__(self, site):
        self.lender = Lender(site, "failing", 16, "cuda:0")

    def fail(self):
        standin.fail()
        wait_until(self.lender.ended.is_set)
        self.lender.close()  # as its keeper would


@pytest.mark.standin_only
def test_a_lender_whose_gpu_fails_is_lost(pool, spawn):
    failing = spawn().make(LenderInProcess, pool._site)
    single = pool.alloc(1, device="cuda")
    lend(pool, b=6)
    region = pool.alloc(len(DATA), copies=2, device="cuda")
    region.write(DATA)
    failing.fail()
    assert listing(pool, region.id)["state"] == "degraded"
    assert region.read(len(DATA)) == DATA
    with pytest.raises(softub.PeerLost, match="'failing' is lost"):
        single.view()


def test_what_needs_a_cpu_is_refused_by_name(pool):
    lend(pool, a=2)
    region = pool.alloc("2MiB", device="cuda")
    for name, call in {
        "map": region.map,
        "atomic": lambda: region.fetch_add(0, 1),
        "SharedWindow": region.share,
        "Lock": lambda: Lock(region),
        "Counter": lambda: Counter(region),
        "Barrier": lambda: Barrier(region, parties=1),
    }.items():
        with pytest.raises(softub.Unsupported, match=name):
            call()
    assert region.read(2 * MIB) == bytes(2 * MIB)


def test_a_view_is_the_lenders_own_memory(pool, spawn):
    lend(pool, a=40)
    region = pool.alloc("40MiB", "weights", device="cuda")  # more than a stripe of host memory
    view = region.view()
    assert view.size == 40 * MIB
    region.write(DATA, 30 * MIB)
    assert gpu.read(view) == bytes(30 * MIB) + DATA + bytes(4 * MIB)

    other = spawn().make(Viewer)
    other.open("weights")
    other.take_view()
    other.store(OTHER)
    assert gpu.read(region.view(5, 100)) == OTHER[5:105]
    assert region.read(len(OTHER)) == OTHER


def test_a_view_that_cannot_be_had_is_refused_by_name(pool):
    lend(pool, a=6, b=6)
    lend(pool, "cpu", host=1)
    with pytest.raises(softub.Unsupported, match="host memory"):
        pool.alloc(1).view()
    with pytest.raises(softub.Unsupported, match="two copies"):
        pool.alloc(1, copies=2, device="cuda").view()
    region = pool.alloc(len(DATA), "split", device="cuda")
    region.write(DATA)
    with pytest.raises(softub.Unsupported, match=r"spans lenders, .* 4,194,304"):
        region.view()
    assert gpu.read(region.view(0, 4 * MIB)) + gpu.read(region.view(4 * MIB)) == DATA
    with pytest.raises(softub.AccessDenied, match="outside"):
        region.view(4 * MIB, 3 * MIB)
    with pytest.raises(ValueError, match="1 byte or more"):
        region.view(0, 0)
    with pytest.raises(softub.AccessDenied, match="access='r'"):
        pool.open("split", "r").view(0, 1)
    region.close()
    with pytest.raises(softub.Closed):
        region.view(0, 1)


@pytest.mark.slow
def test_a_region_moves_once_its_views_are_dropped(pool, caplog):
    lend(pool, a=6)
    region = pool.alloc(len(DATA), device="cuda")
    capsule = region.view().__dlpack__()
    lend(pool, b=6)
    assert_held_up(pool, "a", f"process {os.getpid()} on")
    with caplog.at_level(logging.WARNING), pytest.raises(softub.Timeout, match="has a view of it"):
        pool.drain("a", timeout=2.3)
    assert "has a view of it" in caplog.text
    # The drain does not keep new ones from being made.
    gpu.write(region.view(), DATA)
    del capsule
    wait_for_drain(pool, "a")
    assert where(pool, region.id) == {"b": 6}
    assert gpu.read(region.view()) == DATA


@pytest.mark.parametrize(
    "holder", ["stopped", "closed", pytest.param("expired", marks=pytest.mark.slow)]
)
def test_no_store_through_a_view_is_lost_to_a_drain(pool, spawn, holder):
    lend(pool, a=8)
    region = pool.alloc(len(DATA), "weights", device="cuda")
    other = spawn().make(Viewer, lease=2 if holder == "expired" else None)
    other.open("weights")
    other.take_view()
    if holder == "expired":
        other.alloc("2MiB", device="cuda")  # which goes when the lender ends the lease
    lend(pool, b=8)
    with ExitStack() as stack:
        if holder == "closed":
            other.close_all()
        else:
            stack.enter_context(other.process.stopped())
            wait_until(lambda: len(pool.describe()["regions"]) == 1)
        assert_held_up(pool, "a", f"process {other.process.pid} on")
    other.store(DATA)
    assert where(pool, "weights") == {"a": 6}
    other.drop_view()
    wait_for_drain(pool, "a")
    assert region.read(len(DATA)) == DATA


@pytest.mark.slow
def test_a_foreground_lender_drains_at_sigterm_once_a_view_is_dropped(pool, cli, tmp_path):  # noqa: F811
    a = Foreground.starter(cli, tmp_path)("a", "6MiB", "--device", "cuda:0")
    region = pool.alloc(len(DATA), "weights", device="cuda")
    view = region.view()
    lend(pool, b=6)
    a.process.terminate()
    a.await_entry("has a view of it; drop that and its tensors. It has the only copy of: weights")
    gpu.write(view, DATA)
    del view
    assert a.wait() == 0
    assert (where(pool, "weights"), region.read(len(DATA))) == ({"b": 6}, DATA)


def test_the_view_of_a_dead_process_holds_nothing_up(pool, spawn):
    lend(pool, a=6)
    other = spawn().make(Viewer)
    other.alloc(len(DATA), "weights", device="cuda")
    other.take_view()
    other.store(DATA)
    other.process.kill()
    lend(pool, b=6)
    pool.drain("a")
    assert pool.open("weights").read(len(DATA)) == DATA


def test_a_deleted_region_keeps_its_memory_until_the_last_view_goes(pool):
    lend(pool, a=6)
    pid = lenders(pool)["a"]["pid"]
    region = pool.alloc(len(DATA), "weights", device="cuda")
    region.write(DATA)
    view = region.view()
    pool.delete("weights")
    for call in region.view, lambda: region.read(1):
        with pytest.raises(LeaseExpired):
            call()
    with pytest.raises(PoolExhausted, match="has a view of a deleted region"):
        pool.alloc(1, device="cuda")
    assert_held_up(pool, "a", "has a view of a deleted region")
    assert gpu.read(view) == DATA
    assert cuda.REAL or held(pid) == 6

    lend(pool, a=6)
    del view
    if not cuda.REAL:
        wait_until(lambda: held(pid) == 0)
    assert pool.alloc(len(DATA), device="cuda").read(len(DATA)) == bytes(len(DATA))


@pytest.mark.standin_only
def test_a_handle_with_no_view_keeps_no_memory_of_a_deleted_region(pool):
    lend(pool, a=6)
    source, before = gpu.array(DATA), standin.counters()["ipc_mappings"]
    region = pool.alloc(len(DATA), "weights", device="cuda")
    region.write(source)
    assert gpu.read(region.view()) == DATA
    assert standin.counters()["ipc_mappings"] > before
    pool.delete("weights")
    wait_until(lambda: held(lenders(pool)["a"]["pid"]) == 0)
    # A real driver frees memory only once every process has unmapped it.
    wait_until(lambda: standin.counters()["ipc_mappings"] <= before)


@pytest.mark.slow
def test_a_forced_drain_ends_a_lender_whose_memory_is_viewed(pool, spawn):
    lend(pool, a=2)
    other = spawn().make(Viewer)
    other.alloc(1, device="cuda")
    other.take_view()
    pid = lenders(pool)["a"]["pid"]
    pool.drain("a", force=True)
    wait_until(lambda: has_ended(pid))


class Trainer(Borrower):
    def add(self, amount):
        import torch

        self.region.tensor(torch.float32).add_(amount)  # dropped while its kernel may yet run

    def total(self):
        import torch

        return self.region.tensor(torch.float32).double().sum().item()


@pytest.mark.real_gpu
def test_kernels_of_two_processes_work_on_one_region(pool, spawn):
    import torch

    lend(pool, a=8)
    region = pool.alloc("8MiB", "weights", device=torch.device("cuda:0"))
    assert (region.tensor().dtype, region.tensor().shape) == (torch.uint8, (8 * MIB,))
    matrix = region.tensor(dtype=torch.float32, shape=(2048, 1024))
    assert matrix.device == torch.device("cuda:0")
    assert not matrix.any()
    expected = torch.arange(2048 * 1024, dtype=torch.float32).reshape(2048, 1024)
    matrix.copy_(expected.cuda() * 2).div_(2)
    torch.cuda.synchronize()
    assert region.read(8 * MIB) == expected.numpy().tobytes()

    other = spawn().make(Trainer)
    other.open("weights")
    assert other.total() == expected.double().sum().item()
    other.add(3)
    assert torch.equal(matrix.cpu(), expected + 3)

    row = matrix[5]
    del matrix
    lend(pool, b=8)
    assert_held_up(pool, "a", "has a view of it")
    row.zero_()
    del row
    wait_for_drain(pool, "a")
    expected += 3
    expected[5] = 0
    assert torch.equal(region.tensor(torch.float32, (2048, 1024)).cpu(), expected)


@pytest.mark.real_gpu
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_region_takes_cuda_tensors(pool, device):
    import torch

    lend(pool, device, a=4, b=4)
    region = pool.alloc(len(DATA), device=device)
    source = torch.randn(len(DATA) // PAGE, PAGE // 2, device="cuda").to(torch.bfloat16)
    region.write(source)
    assert region.read(len(DATA)) == source.view(torch.uint8).cpu().numpy().tobytes()
    order = torch.randperm(len(source)).tolist()
    out = torch.empty_like(source)
    region.read_many([(page * PAGE, out[n]) for n, page in enumerate(order)])
    assert torch.equal(out, source[order])


@pytest.mark.real_gpu
def test_the_example_in_the_guide(pool):
    import torch

    lend(pool, a=64)
    (source,) = (each for each in manual.examples("docs/guides/pool.md") if "torch" in each)
    exec(source, {"softub": softub, "torch": torch})
    assert 0.99 < pool.open("weights").tensor(torch.float32).std() < 1.01
