"""Pool directories that the release wrote, and regions on lenders that it left running."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
from support import standin
from support.homes import pattern
from support.live import has_ended
from support.pools import Borrower
from support.processes import wait_until
from support.release import current_command, release_command
from system.upgrade.saves import DEFINE_SAVE, NBYTES, load

import softub
from softub.kv import KVCache, block_keys
from softub.memory import Counter, Lock, Pool, PoolExhausted, QuotaExceeded, RegionExists
from softub.store import Store

MIB = 1 << 20
# More than one lender has, so it is striped.
STRIPED = bytes(pattern(20 * MIB, 1))
MIRRORED = bytes(pattern(2 * MIB, 2))

NAMED_STORES = ["sqlite", "sqlite-keyed", "etcd", "etcd-keyed"]
every_store = pytest.mark.parametrize("options", ["default", *NAMED_STORES], indirect=True)
both_stores = pytest.mark.parametrize("options", ["sqlite", "etcd-keyed"], indirect=True)


@pytest.fixture
def options(request, tmp_path, key_file):
    """The arguments of `Pool`."""
    store, _, keyed = getattr(request, "param", "sqlite").partition("-")
    found = {"name": "lab-pool"}
    if store == "sqlite":
        found["store"] = str(tmp_path / "pool.db")
    elif store == "etcd":
        found["store"] = request.getfixturevalue("etcd")
    return found | ({"key": key_file} if keyed else {})


@pytest.fixture
def before(release, options):
    """The release's description of the pool that it has filled, and still has open as `pool`."""
    return release(
        """
        pool = softub.memory.Pool(tenant="lab", **options)
        pool.lend("16MiB", "a")
        pool.lend("16MiB", "b")
        pool.set_quota("lab", "26MiB")
        pool.set_quota("idle", "1GiB")
        with pool.alloc(len(mirrored), "mirrored", copies=2) as region:
            region.write(mirrored)
        with pool.alloc(len(striped), "striped") as region:
            region.write(striped)
        pool.describe()
        """,
        options=options,
        striped=STRIPED,
        mirrored=MIRRORED,
    )


@pytest.fixture
def pool(before, options):
    with Pool(**options) as opened:
        yield opened


def by_name(description, table):
    return {row["name"]: row for row in description[table]}


def assert_same(new, old):
    for table in "lenders", "regions", "tenants":
        new_rows, old_rows = by_name(new, table), by_name(old, table)
        assert new_rows.keys() == old_rows.keys()
        for name, row in old_rows.items():
            assert new_rows[name].items() >= row.items()


def assert_whole(pool):
    for name, data in ("striped", STRIPED), ("mirrored", MIRRORED):
        with pool.open(name) as region:
            assert region.read(region.size) == data


def used(pool):
    return sum(lender["used"] for lender in pool.describe()["lenders"])


def kill(lender):
    os.kill(lender["pid"], signal.SIGKILL)
    wait_until(lambda: has_ended(lender["pid"]))


@every_store
def test_the_directory_and_its_regions_open_whole(release, before, options):
    release.exit()
    flags = [f"--{'pool' if name == 'name' else name}={value}" for name, value in options.items()]
    assert_same(json.loads(current_command("pool", "list", "--json", *flags)), before)

    with Pool(tenant="lab", **options) as pool:
        assert_same(pool.describe(), before)
        assert_whole(pool)
        with pytest.raises(QuotaExceeded):
            pool.alloc("3MiB")
        with pytest.raises(RegionExists):
            pool.alloc("1MiB", "striped")
        # The lenders must still understand the directory after this code has written to it.
        pool.set_quota("lab", "27MiB")
        with pool.alloc("3MiB") as region:
            assert region.read(3 * MIB) == bytes(3 * MIB)
        assert_whole(pool)


@both_stores
def test_the_directory_outlasts_its_lenders(release, before, options):
    release.exit()
    for lender in before["lenders"]:
        kill(lender)
    with Pool(**options) as pool:
        assert by_name(pool.describe(), "tenants") == by_name(before, "tenants")
        assert by_name(pool.describe(), "regions").keys() == {"striped", "mirrored"}
        for name in "a", "b":
            pool.drain(name, force=True)
        pool.lend("4MiB", "a")
        with pool.alloc(len(MIRRORED), "mirrored") as region:
            region.write(MIRRORED)
            assert region.read(region.size) == MIRRORED


@pytest.mark.parametrize("path", ["auto", "wire"])
def test_every_kind_of_access_reaches_the_lenders(release, before, options, path, monkeypatch):
    monkeypatch.setenv("SOFTUB_PATH", path)
    with Pool(**options) as pool:
        for name, data in ("striped", STRIPED), ("mirrored", MIRRORED):
            size, expected = len(data), bytearray(pattern(len(data), 3))
            with pool.open(name) as region:
                region.write(expected)

                pieces = [(at, bytes(pattern(5000, at))) for at in range(64, size - 5000, 99_991)]
                region.write_many(pieces)
                outs = [(at, bytearray(len(piece))) for at, piece in pieces]
                region.read_many(outs)
                assert outs == pieces
                for at, piece in pieces:
                    expected[at : at + len(piece)] = piece

                word = int.from_bytes(expected[:8], "little")
                assert region.compare_swap(0, word, 40) == word
                assert region.fetch_add(0, 2) == 40
                expected[:8] = (42).to_bytes(8, "little")

                with region.map(coherent=name != "mirrored") as window:
                    assert bytes(window.buffer) == expected
                    window.buffer[-5:] = expected[-5:] = b"store"
                    window.flush()
            assert release("pool.open(name).read(size)", name=name, size=size) == expected


@pytest.mark.parametrize("lost", ["a", "b"])
def test_either_copy_has_what_was_written(pool, before, lost):
    data = bytes(pattern(len(MIRRORED) - 8, 3))
    with pool.open("mirrored") as region:
        region.write(bytes(8) + data)
        region.fetch_add(0, 9)
        kill(by_name(before, "lenders")[lost])
        assert region.read(region.size) == (9).to_bytes(8, "little") + data


def test_a_lock_and_a_counter_are_shared_with_a_program_of_the_release(release, pool):
    release(
        """
        region = pool.alloc("1MiB", "sync")
        softub.memory.Counter(region, softub.memory.Lock.SIZE).add(5)
        held = softub.memory.Lock(region).acquire()
        """
    )
    with pool.open("sync") as region:
        assert Counter(region, Lock.SIZE).add() == 5
        claim = Lock(region).request()
        assert not claim.ready()
        release("held.release()")
        assert claim.wait().fence > release("held.fence")
        claim.release()


@both_stores
def test_memory_is_allocated_from_the_lenders_and_freed_to_them(release, pool):
    pool.delete("striped")
    pool.delete("mirrored")
    wait_until(lambda: used(pool) == 0)
    data = bytes(pattern(16 * MIB, 3))
    with pool.alloc(len(data), "all", copies=2) as region:
        region.write(data)
    assert release("pool.open('all').read(size)", size=len(data)) == data
    pool.delete("all")
    with pool.alloc("32MiB") as region:
        assert region.read(32 * MIB) == bytes(32 * MIB)
    wait_until(lambda: used(pool) == 0)


@both_stores
def test_lending_under_the_same_name_resizes_the_running_lender(pool, before):
    assert pool.lend("24MiB", "a") == "a"
    lenders = pool.describe()["lenders"]
    assert {each["name"]: (each["pid"], each["size"]) for each in lenders} == {
        "a": (by_name(before, "lenders")["a"]["pid"], 24 * MIB),
        "b": (by_name(before, "lenders")["b"]["pid"], 16 * MIB),
    }
    assert_whole(pool)


@contextmanager
def writing(pool):
    """Counts in every MiB of both regions, and reads each count back. Gives a wait for a round."""
    contents = {"striped": bytearray(STRIPED), "mirrored": bytearray(MIRRORED)}
    done, rounds = threading.Event(), 0

    def write():
        nonlocal rounds
        with pool.open("striped") as striped, pool.open("mirrored") as mirrored:
            while not done.wait(0.005):
                for region in striped, mirrored:
                    data = contents[region.name]
                    for at in range(0, region.size, MIB):
                        assert region.read(8, at) == data[at : at + 8]
                        data[at : at + 8] = rounds.to_bytes(8)
                        region.write(data[at : at + 8], at)
                rounds += 1

    def await_round():
        wanted = rounds + 2
        wait_until(lambda: rounds >= wanted or writer.done())

    with ThreadPoolExecutor() as threads:
        writer = threads.submit(write)
        try:
            await_round()
            yield contents, await_round
        finally:
            done.set()
        writer.result()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("options", NAMED_STORES, indirect=True)
def test_a_rolling_upgrade_loses_nothing(release, pool, before, options, request):
    # Here, since collecting the quick tests must not need torch.
    from softub.torch import Checkpoints

    weights = {step: bytes(pattern(NBYTES, step)) for step in (100, 200)}
    release("pool.set_quota('lab', None); theirs = pool.open('striped')")
    release(DEFINE_SAVE)
    release("save(softub.torch.Checkpoints('job', pool), weights)", weights=weights)

    def assert_nothing_is_lost(pool):
        for name, data in contents.items():
            with pool.open(name) as region:
                assert region.read(region.size) == data
        series = Checkpoints("job", pool)
        assert [each.id for each in series.list()] == ["100", "200"]
        assert load(series) == (200, weights[200])
        assert load(series, 100) == (100, weights[100])

    contents = {"striped": STRIPED, "mirrored": MIRRORED}
    assert_nothing_is_lost(pool)
    with pool.open("striped") as region, region.map() as window:
        with writing(pool) as (contents, await_round):
            for old, new in zip(before["lenders"], "cd", strict=True):
                pool.lend("64MiB", new)
                pool.drain(old["name"])
                wait_until(partial(has_ended, old["pid"]))
                await_round()
        assert bytes(window.buffer) == contents["striped"]
    upgraded = pool.describe()
    assert by_name(upgraded, "lenders").keys() == {"c", "d"}
    assert_nothing_is_lost(pool)
    assert release("theirs.read(theirs.size)") == contents["striped"]

    # What the release made has the guarantees of the lenders that it is on.
    release.exit()
    pool.close()
    if options["store"].startswith("http:"):
        request.getfixturevalue("etcd_server").restore()
    else:
        for file in sorted(Path(options["store"]).parent.glob("pool.db*")):
            file.unlink()
    with Pool(**options) as rebuilt:
        wait_until(lambda: rebuilt.describe()["regions"] == upgraded["regions"])
        assert rebuilt.describe()["lenders"] == upgraded["lenders"]
        assert_nothing_is_lost(rebuilt)
        kill(upgraded["lenders"][0])
        assert rebuilt.open("mirrored").read(len(MIRRORED)) == contents["mirrored"]


@both_stores
def test_a_current_lender_drains_onto_them(pool):
    pool.lend("32MiB", "c")
    with pool.alloc(len(MIRRORED), "moved") as region:
        assert by_name(pool.describe(), "regions")["moved"]["lenders"].keys() == {"c"}
        region.write(MIRRORED)
        pool.drain("c")
        assert by_name(pool.describe(), "lenders").keys() == {"a", "b"}
        assert region.read(region.size) == MIRRORED
    assert_whole(pool)


def test_two_copies_are_shared_with_the_release_as_their_lenders_are_replaced(release, pool):
    release("theirs = pool.open('mirrored')")
    with pool.open("mirrored") as region:
        for turn, (old, new) in enumerate(("ac", "bd")):
            pool.lend("32MiB", new)
            pool.drain(old)
            region.write(new.encode() * 8, 8)
            assert release("theirs.read(8, 8)") == new.encode() * 8
            release("theirs.write(data)", data=turn.to_bytes(8, "little"))
            assert region.fetch_add(0, 1) == turn
            assert release("theirs.fetch_add(0, 0)") == turn + 1
        assert region.read(region.size - 16, 16) == MIRRORED[16:]


def test_a_kv_cache_gives_the_right_block_or_a_miss(release, pool):
    blocks = [bytes(pattern(4096, seed)) for seed in range(8)]
    sizes = {"size": "4MiB", "block_bytes": 4096}
    old_keys = release(
        """
        import softub.kv
        pool.set_quota("lab", None)
        keys = softub.kv.block_keys(range(128), 16, salt="model")
        with softub.kv.KVCache(pool, "chat", **sizes) as cache:
            assert all(cache.put(keys, blocks))
        keys
        """,
        sizes=sizes,
        blocks=blocks,
    )
    with pytest.raises(PoolExhausted, match="cannot hold"):
        KVCache(pool, "chat", **sizes)
    pool.lend("8MiB", "new")
    with KVCache(pool, "chat", **sizes) as cache:
        assert not any(name.startswith("kv.") for name in by_name(pool.describe(), "regions"))
        for keys in old_keys, block_keys(range(128), 16, salt="model"):
            outs = [bytearray(4096) for _ in blocks]
            for hit, out, block in zip(cache.get(keys, outs), outs, blocks, strict=True):
                assert not hit or out == block
            assert all(cache.put(keys, blocks))
            assert all(cache.get(keys, outs))
            assert outs == blocks
    KVCache.delete(pool, "chat")
    assert by_name(pool.describe(), "regions").keys() == {"striped", "mirrored"}


def test_a_shard_that_is_drained_to_a_lender_of_the_release_is_a_miss(release, pool):
    pool.set_quota("lab", None)
    pool.lend("4MiB", "new")
    with Store("test", pool, size="1MiB") as store:
        store.put("a", b"x")
        pool.drain("new")
        assert store.get("a") is None
        pool.lend("4MiB", "newer")
        assert store.put("a", b"y")
        assert store.get("a") == b"y"


@pytest.mark.parametrize("options", ["etcd"], indirect=True)
def test_another_url_of_the_cluster_finds_the_running_lender(before, options):
    with Pool(**options | {"store": options["store"].replace("http:", "etcd:")}) as pool:
        pool.lend("24MiB", "a")
        lender = by_name(pool.describe(), "lenders")["a"]
        assert (lender["pid"], lender["size"]) == (by_name(before, "lenders")["a"]["pid"], 24 * MIB)


@both_stores
def test_neither_side_loses_a_change_when_both_race(release, pool):
    release(
        """
        import threading
        racer = threading.Thread(target=lambda: [pool.set_quota(f"old{n}", 1) for n in range(100)])
        racer.start()
        """
    )
    for n in range(100):
        pool.set_quota(f"new{n}", 1)
    release("racer.join()")
    assert len(pool.describe()["tenants"]) == len(release("pool.describe()")["tenants"]) == 202
    assert_whole(pool)


def test_a_lender_that_cannot_fence_lets_only_the_dead_be_passed_over(pool, options, spawn):
    with pool.alloc("1MiB", "sync") as region:
        holder = spawn().make(Holder, options)
        holder.process.stop()
        lock = Lock(region)
        with pytest.raises(softub.Timeout, match="cannot be fenced"):
            lock.acquire(5 * lock.lease)
        holder.process.kill()
        assert lock.acquire(30).previous_died


def test_a_lock_that_a_dead_program_of_the_release_held_is_passed_over(release, before, options):
    release('held = softub.memory.Lock(pool.alloc("1MiB", "sync"), lease=0.2).acquire()')
    os.kill(release("import os; os.getpid()"), signal.SIGKILL)
    with softub.open(timeout=2) as device, Pool(device, **options) as pool:
        assert Lock(pool.open("sync")).acquire().previous_died


@pytest.fixture
def on_gpu(pool, monkeypatch):
    """A region on the first of two GPU lenders, which are the emptiest that the pool has."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(standin.build().parent))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    pool.lend("64MiB", "g", device="cuda:0")
    region = pool.alloc(len(MIRRORED), "fast", device="cuda")
    region.write(MIRRORED)
    pool.lend("64MiB", "h", device="cuda:1")
    return region


@both_stores
def test_the_release_never_gets_gpu_memory(release, pool, on_gpu):
    release("pool.set_quota('lab', None)")
    for source, refusal in {
        "pool.alloc('16MiB')": "PoolExhausted",
        "pool.open('fast')": "in GPU memory; upgrade softub",
        "pool.alloc('2MiB', 'fast', exist_ok=True)": "in GPU memory; upgrade softub",
        "pool.alloc('1MiB', 'fast')": "RegionExists",
        "pool.lend('8MiB', 'g')": "a lender of cuda:0 has that name",
        "pool.drain('a')": "PoolExhausted",
    }.items():
        with pytest.raises(AssertionError, match=refusal):
            release(source)
    with pytest.raises(softub.InvalidSetting, match="a lender of host memory has that name"):
        pool.lend("32MiB", "a", device="cuda:0")
    assert release("pool.alloc('4MiB').read(1)") == b"\0"

    # Its lenders move their stripes to host memory alone.
    pool.lend("32MiB", "c")
    pool.drain("a")
    for name, region in by_name(pool.describe(), "regions").items():
        assert region["lenders"].keys() <= ({"g"} if name == "fast" else {"b", "c"})
    assert_whole(pool)
    assert on_gpu.read(on_gpu.size) == MIRRORED


def test_a_gpu_lender_stays_one_when_the_release_rewrites_its_record(
    release, pool, options, on_gpu
):
    assert "fast" in release_command("pool", "list", "--pool=lab-pool", "--store", options["store"])
    release("pool.drain('g')")
    assert by_name(pool.describe(), "regions")["fast"]["lenders"].keys() == {"h"}
    assert on_gpu.read(on_gpu.size) == MIRRORED

    kill(by_name(pool.describe(), "lenders")["h"])
    assert by_name(release("pool.describe()"), "lenders")["h"]["state"] == "lost"
    lender = by_name(pool.describe(), "lenders")["h"]
    assert (lender["device"], lender["size"]) == ("cuda:1", 64 * MIB)
    release("pool.drain('h', force=True)")
    assert by_name(pool.describe(), "regions").keys() == {"striped", "mirrored"}
    assert_whole(pool)


class Holder:
    def __init__(self, options):
        self.held = Lock(Pool(**options).open("sync"), lease=0.2).acquire()


def test_a_new_lender_hands_its_regions_to_the_releases_at_sigterm(release, options):
    pieces = {f"small{number}": bytes(pattern(4096, number)) for number in range(5)}
    with Pool(**options) as pool:
        pool.lend("8MiB", "new")
        for name, data in pieces.items():
            with pool.alloc(len(data), name) as region:
                region.write(data)
        release(
            """
            pool = softub.memory.Pool(**options)
            pool.lend("8MiB", "old")
            held = pool.open("small0")
            """,
            options=options,
        )
        os.kill(by_name(pool.describe(), "lenders")["new"]["pid"], signal.SIGTERM)
        wait_until(lambda: list(by_name(pool.describe(), "lenders")) == ["old"])
        assert {name: pool.open(name).read(4096) for name in pieces} == pieces
    assert release("held.read(4096)") == pieces["small0"]


def test_a_lost_directory_comes_back_without_what_the_releases_lenders_freed(
    release, options, tmp_path
):
    with Pool(**options) as pool:
        pool.lend("4MiB", "new")
        release(
            """
            pool = softub.memory.Pool(**options)
            for name in "kept", "deleted":
                with pool.alloc(len(data), name) as region:
                    region.write(data)
            pool.delete("deleted")
            pool.lend("3MiB", "old")
            """,
            options=options,
            data=MIRRORED,
        )
        pool.alloc("4MiB", "striped").write(b"striped")
        old = by_name(pool.describe(), "lenders")["old"]
        for file in sorted(tmp_path.glob("pool.db*"), reverse=True):
            file.unlink()
        wait_until(lambda: has_ended(old["pid"]))
        assert pool.open("kept").read(len(MIRRORED)) == MIRRORED
        regions = by_name(pool.describe(), "regions")
        assert {name: each["state"] for name, each in regions.items()} == {
            "kept": "ready",
            "striped": "lost",
        }
        with pytest.raises(softub.PeerLost):
            pool.open("striped")


def test_a_window_falls_back_on_the_releases_lenders_and_follows_their_drain(pool, options):
    with softub.open(path="wire") as device, Pool(device, **options) as far:
        window = far.open("striped").map()
        assert (window.kind, window.coherent) == ("paged", False)
        window.buffer[:5] = window.buffer[-5:] = b"store"
        pool.lend("64MiB", "c")
        for name in "ab":
            pool.lend("4MiB", f"second-{name}")
            pool.drain(name)
        window.close()
    assert pool.open("striped").read(len(STRIPED)) == b"store" + STRIPED[5:-5] + b"store"


@pytest.mark.parametrize("obstacle", ["coherent window", "poisoned bytes"])
def test_what_needs_a_directory_never_moves_onto_the_releases_lender(
    release, options, spawn, obstacle
):
    with Pool(**options) as pool:
        pool.lend("1MiB", "new")
        region = pool.alloc("1MiB", "kept")
        region.write(b"kept")
        release("pool = softub.memory.Pool(**options); pool.lend('1MiB', 'old')", options=options)
        borrower = spawn().make(Borrower, {"path": "wire"}, **options)
        borrower.open("kept")
        borrower.map()
        if obstacle == "poisoned bytes":
            borrower.hoard(0)
            borrower.process.kill()
        with pytest.raises(softub.Timeout):
            pool.drain("new", timeout=0)

        def problem():
            return by_name(pool.describe(), "lenders")["new"]["problem"] or ""

        wait_until(lambda: obstacle in problem())
        if obstacle == "poisoned bytes":
            assert "heal()" in problem()
            region.heal()
        else:
            borrower.unmap()
        pool.drain("new")
        assert region.read(4) == b"kept"
