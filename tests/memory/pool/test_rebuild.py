"""A directory that is lost, emptied or restored from a backup while its lenders run."""

import os
import shutil
import signal
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import pytest
from support import keepers, stores
from support.etcd import Etcd
from support.homes import pattern
from support.pools import MIB, Borrower, kill, lenders, listing, paused, really_held, used
from support.processes import stop, wait_until

import softub
from softub._coord import StoreError
from softub.kv import KVCache
from softub.memory import LeaseExpired, NameConflict, QuotaExceeded, RegionExists, RegionNotFound
from softub.memory._pool._directory import _history

pytestmark = pytest.mark.slow

DATA = bytes(pattern(3 * MIB, 1))
# Longer than a lender may be stopped and still vouch for the directory.
LONG_PAUSE = 2.7


class File:
    def __init__(self, folder):
        self.url = str(folder / "pool.db")

    def back_up(self, path):
        with closing(sqlite3.connect(self.url)) as source, closing(sqlite3.connect(path)) as copy:
            source.backup(copy)

    def restore(self, path=None):
        if path is None:
            for file in sorted(Path(self.url).parent.glob("pool.db*"), reverse=True):
                file.unlink(missing_ok=True)
            return
        with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(self.url)) as file:
            source.backup(file)


class Redis:
    def __init__(self, url):
        self.url, self._backups = url, {None: {}}
        self._client = pytest.importorskip("redis").Redis.from_url(url)

    def back_up(self, path):
        dump = """local all = {}
            for _, key in ipairs(redis.call('KEYS', '*')) do
              table.insert(all, {key, redis.call('DUMP', key)})
            end
            return all"""
        self._backups[path] = dict(self._client.eval(dump, 0))

    def restore(self, path=None):
        with self._client.pipeline() as transaction:
            transaction.flushall()
            for key, value in self._backups[path].items():
                transaction.restore(key, 0, value)
            transaction.execute()

    def close(self):
        self._client.close()


@pytest.fixture
def store(request, pool_apart, tmp_path, monkeypatch):
    with ExitStack() as stack:
        if (kind := getattr(request, "param", "sqlite")) == "etcd":
            found = stack.enter_context(Etcd(tmp_path))
        elif kind == "redis":
            url = stack.enter_context(stores.redis_server(tmp_path))
            found = stack.enter_context(closing(Redis(url)))
        else:
            found = File(tmp_path)
        monkeypatch.setenv("SOFTUB_POOL_STORE", found.url)
        stack.callback(keepers.end_all)
        yield found


@pytest.fixture
def pool(store, make_pool):
    return make_pool()


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup"


every_store = pytest.mark.parametrize("store", ["sqlite", "etcd", "redis"], indirect=True)


def lend(pool, **sizes):
    """In MiB. Returns the pids."""
    for name, size in sizes.items():
        pool.lend(size * MIB, name)
    return {name: each["pid"] for name, each in lenders(pool).items()}


def keep(pool, name, data=DATA, **options):
    with pool.alloc(len(data), name, **options) as region:
        region.write(data)
        return region.id


def read(pool, name):
    with pool.open(name) as region:
        return region.read(region.size)


def states(pool):
    return {each["name"]: each["state"] for each in pool.describe()["regions"]}


def is_usable(pool):
    with suppress(StoreError):
        return listing(pool, "before")


def resume(pid):
    os.kill(pid, signal.SIGCONT)


@every_store
def test_an_emptied_store_is_rebuilt_as_it_was(store, pool, make_pool):
    lend(pool, a=6, b=6, c=2)
    pool.set_quota("default", "13MiB")
    keep(pool, "mirrored", copies=2)
    keep(pool, "striped", DATA + DATA[:MIB])
    unnamed = pool.alloc(MIB)
    window = unnamed.map()
    before = pool.describe()
    for round in range(2):
        store.restore()
        window.buffer[round] = 7
        assert read(make_pool(), "striped") == DATA + DATA[:MIB]
        assert pool.describe() == before
    assert read(pool, "mirrored") == DATA
    assert unnamed.read(3) == b"\7\7\0"
    with pytest.raises(QuotaExceeded):
        pool.alloc(3 * MIB)
    unnamed.close()
    for name in "mirrored", "striped":
        pool.delete(name)
    wait_until(lambda: not any(really_held(each["pid"]) for each in before["lenders"]))


@every_store
def test_a_backup_is_brought_up_to_date_each_time(store, pool, make_pool, backup):
    lend(pool, old=6)
    keep(pool, "deleted", DATA[:MIB])
    keep(pool, "replaced", b"first")
    keep(pool, "moved")
    pool.set_quota("lifted", MIB)
    store.back_up(backup)

    lend(pool, new=12)
    for name in "deleted", "replaced":
        pool.delete(name)
    keep(pool, "replaced", b"second")
    pool.drain("old")
    pool.set_quota("lifted", None)
    for round in range(2):
        keep(pool, f"later{round}")
        before = pool.describe()
        store.restore(backup)
        assert read(make_pool(), f"later{round}") == DATA
        wait_until(lambda expected=before: pool.describe() == expected)
        assert (read(pool, "replaced"), read(pool, "moved")) == (b"second", DATA)
        with pytest.raises(RegionNotFound):
            pool.open("deleted")


@pytest.mark.parametrize("how", ["truncate", "overwrite", "copy", "away", "all away"])
def test_nothing_is_freed_whatever_happens_to_the_file(store, pool, make_pool, backup, how):
    lend(pool, a=8)
    store.back_up(backup)
    keep(pool, "before")
    with closing(sqlite3.connect(store.url)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    files = list(Path(store.url).parent.glob("pool.db*")) if how == "all away" else [store.url]
    if "away" in how:
        for file in files:
            os.rename(file, f"{file}.away")
    else:
        source = {"truncate": os.devnull, "overwrite": __file__, "copy": backup}[how]
        # Not in this process, which would lose its locks on the file.
        subprocess.run(["cp", source, store.url], check=True)
        wait_until(lambda: is_usable(pool))
    keep(make_pool(), "during")
    for file in files if "away" in how else ():
        os.rename(f"{file}.away", file)
    assert read(pool, "before") == read(pool, "during") == DATA
    assert read(make_pool(), "during") == DATA
    pool.delete("before")
    assert used(pool) == {"a": 3}


def test_the_default_files_folder_is_made_again(make_pool, monkeypatch):
    monkeypatch.delenv("SOFTUB_POOL_STORE")
    pool = make_pool()
    lend(pool, a=3)
    keep(pool, "kept")
    shutil.rmtree(Path(pool.describe()["store"]).parent)
    assert read(pool, "kept") == DATA


@pytest.mark.parametrize("loss", ["emptied", "restored"])
def test_a_name_is_not_free_while_its_only_lender_is_stopped(store, pool, make_pool, backup, loss):
    lend(pool, a=3)
    store.back_up(backup)
    region = pool.alloc(len(DATA), "kept")
    with ThreadPoolExecutor() as threads:
        with paused(pool, "a") as pid:
            store.restore(backup if loss == "restored" else None)
            region.write(DATA)
            newcomer = make_pool()
            newcomer.lend(64 * MIB, "b")
            reading = threads.submit(read, newcomer, "kept")
            making = threads.submit(newcomer.alloc, MIB, "kept")
            assert newcomer.describe()["unreported"] == [f"process {pid}"]
            # Other changes are no evidence against what it holds.
            for _ in range(20):
                newcomer.alloc(MIB).close()
            assert not wait([reading, making], 0.2).done
        assert reading.result() == DATA
        assert isinstance(making.exception(), RegionExists)
    assert newcomer.describe()["unreported"] == []


def test_what_ended_while_a_lender_was_stopped_stays_ended(store, pool):
    pids = lend(pool, a=4)
    for name in "before", "after", "kept":
        keep(pool, name, name.encode())
    unnamed = pool.alloc(MIB)
    lend(pool, b=1)
    with paused(pool, "a"):
        pool.delete("before")
        pool.describe()
        store.restore()
        assert pool.describe()["unreported"] == ["a"]
        assert states(pool).keys() == {"after", "kept", None}
        pool.delete("after")
        unnamed.close()
    assert read(pool, "kept") == b"kept"
    assert states(pool) == {"kept": "ready"}
    assert used(pool) == {"a": 1, "b": 0}
    wait_until(lambda: really_held(pids["a"]) == 0)


@pytest.mark.parametrize("loss", [None, "emptied", "restored"])
def test_a_forced_drain_ends_a_lender_that_was_stopped(store, pool, backup, loss):
    pid = lend(pool, a=3)["a"]
    keep(pool, "given-up")
    lend(pool, b=1)
    store.back_up(backup)
    with paused(pool, "a"):
        pool.drain("a", force=True)
        if loss:
            store.restore(backup if loss == "restored" else None)
        wait_until(lambda: used(pool) == {"b": 0})
    wait_until(lambda: not Path(f"/proc/{pid}/fd/0").exists())
    assert (used(pool), states(pool), pool.describe()["unreported"]) == ({"b": 0}, {}, [])


def test_a_dead_lenders_regions_are_lost_and_not_absent(store, pool):
    lend(pool, a=3)
    keep(pool, "only", b"only")
    lend(pool, b=2)
    keep(pool, "striped")
    kill(pool, "a")
    store.restore()
    assert states(pool) == {"only": "lost", "striped": "lost"}
    with pytest.raises(softub.PeerLost):
        pool.open("striped")
    with pytest.raises(RegionNotFound):
        pool.open("other")


@pytest.mark.parametrize("loss", ["emptied", "restored"])
def test_a_dropped_copy_does_not_come_back(store, make_pool, backup, loss):
    pool = make_pool(path="wire", timeout=0.5)
    pids = lend(make_pool(), a=1, b=1)
    region = pool.alloc(3, "shared", copies=2)
    region.write(b"old")
    store.back_up(backup)
    stop(pids["a"])
    region.write(b"new")
    store.restore(backup if loss == "restored" else None)
    region.close()
    wait_until(lambda: listing(pool, "shared")["lenders"] == {"b": 3})
    keepers.end(pids["b"], signal.SIGKILL)
    resume(pids["a"])
    with pytest.raises(softub.PeerLost):
        read(make_pool(), "shared")


@pytest.mark.parametrize("other", ["dies", "resumes"])
def test_a_lender_that_was_stopped_does_not_vouch_for_its_own_copy(store, make_pool, other):
    pool, patient = make_pool(path="wire", timeout=0.5), make_pool()
    pids = lend(patient, a=1, b=1)
    region = pool.alloc(3, "shared", copies=2)
    region.write(b"old")
    stop(pids["a"])
    region.write(b"new")
    region.close()
    time.sleep(LONG_PAUSE)
    stop(pids["b"])
    store.restore()
    resume(pids["a"])
    wait_until(lambda: listing(patient, "shared"))
    if other == "resumes":
        resume(pids["b"])
        wait_until(lambda: states(patient) == {"shared": "ready"})
        kill(patient, "b")
        assert read(patient, "shared") == b"new"
    else:
        keepers.end(pids["b"], signal.SIGKILL)
        with pytest.raises(softub.PeerLost, match="missed a write"):
            read(patient, "shared")
        assert states(patient) == {"shared": "lost"}
        assert patient.describe()["unreported"] == ["b"]
        patient.drain("b", force=True)
        assert (states(patient), patient.describe()["unreported"]) == ({}, [])


@pytest.mark.parametrize("store", ["sqlite", "etcd"], indirect=True)
def test_a_second_copy_takes_over_from_a_lender_that_is_lost_with_the_store(store, pool):
    pids = lend(pool, a=3, b=3)
    region = pool.alloc(len(DATA), "shared", copies=2)
    region.write(DATA)
    if isinstance(store, Etcd):
        store.stop()
        time.sleep(LONG_PAUSE)
    keepers.end(pids["a"], signal.SIGKILL)
    store.restore()
    region.write(b"later")
    assert read(pool, "shared") == b"later" + DATA[5:]


@pytest.mark.parametrize(("kept", "call"), [(0, "open"), (0, "alloc"), (1, "open")])
def test_two_regions_of_one_name_are_both_kept_and_reported(
    store, pool, make_pool, monkeypatch, kept, call
):
    lend(pool, a=1)
    first = keep(pool, "name", b"first")
    # As from another host.
    monkeypatch.setattr("softub.memory._pool._peers._reports.beacons", lambda site: {})
    with paused(pool, "a"):
        store.restore()
        newcomer = make_pool()
        newcomer.lend(2 * MIB, "b")
        second = keep(newcomer, "name", b"later")
    assert read(pool, f"{first}.name") == b"first"

    def check_reported():
        assert pool.describe()["conflicts"] == [{"name": "name", "regions": [first, second]}]
        for each in pool, newcomer:
            for use in (
                each.open,
                each.delete,
                partial(each.alloc, 5),
                partial(each.alloc, 5, exist_ok=True),
            ):
                with pytest.raises(NameConflict, match=f"{first}, {second}"):
                    use("name")
        assert (read(pool, first), read(pool, second)) == (b"first", b"later")

    check_reported()
    store.restore()
    check_reported()

    pool.delete([second, first][kept])
    with pool.open("name") if call == "open" else pool.alloc(5, "name", exist_ok=True) as region:
        assert (region.id, region.name) == ([first, second][kept], "name")
        assert region.read(5) == [b"first", b"later"][kept]
    assert pool.describe()["conflicts"] == []
    pool.delete("name")
    assert pool.alloc(5, "name").created


def test_a_name_is_not_given_away_in_the_moment_after_a_restore(store, pool, backup):
    lend(pool, a=2)
    store.back_up(backup)
    keep(pool, "name", b"first")
    store.restore(backup)
    with pytest.raises(RegionExists):
        pool.alloc(5, "name")
    assert (read(pool, "name"), states(pool)) == (b"first", {"name": "ready"})


def just_after_a_restore(store, backup, pids, call):
    """The lender "a" is dead, and "b" has yet to read the directory when `call` begins."""
    stop(pids["b"])
    with suppress(ProcessLookupError):
        keepers.end(pids["a"], signal.SIGKILL)
    store.restore(backup)
    with ThreadPoolExecutor(1) as threads:
        result = threads.submit(call)
        wait([result], 0.7)
        resume(pids["b"])
        return result.result()


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
@pytest.mark.parametrize("how", ["replaced", "moved"])
def test_open_looks_past_a_backups_dead_lender(store, pool, backup, how):
    lend(pool, a=1)
    keep(pool, "name", b"old")
    pids = lend(pool, b=8)
    store.back_up(backup)
    if how == "replaced":
        pool.delete("name")
        keep(pool, "name", b"new")
    else:
        pool.drain("a")
        with pool.open("name") as region:
            region.write(b"new")
    assert listing(pool, "name")["lenders"] == {"b": 3}
    assert just_after_a_restore(store, backup, pids, lambda: read(pool, "name")) == b"new"


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
def test_delete_looks_past_a_backups_region_of_that_name(store, pool, backup):
    pids = lend(pool, a=1, b=8)
    keep(pool, "name", b"old")
    store.back_up(backup)
    pool.delete("name")
    keep(pool, "name", b"new")
    just_after_a_restore(store, backup, pids, lambda: pool.delete("name"))
    assert states(pool) == {}


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
def test_a_second_copy_takes_over_in_a_region_that_the_backup_lacks(store, make_pool, backup):
    pool = make_pool(path="wire")
    pids = lend(pool, a=1, b=1)
    store.back_up(backup)
    region = pool.alloc(3, "shared", copies=2)
    region.write(b"old")
    just_after_a_restore(store, backup, pids, lambda: region.write(b"new"))
    assert read(pool, "shared") == b"new"


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_dead_lenders_do_not_make_a_name_look_free(store, pool, backup, monkeypatch):
    # As from another host.
    monkeypatch.setattr("softub.memory._pool._peers._reports.beacons", lambda site: {})
    pids = lend(pool, a=1, b=8)
    store.back_up(backup)
    keep(pool, "name", b"new")
    monkeypatch.setattr(
        "random.SystemRandom.shuffle",
        lambda _, peers: peers.sort(key=lambda peer: peer.pid != pids["a"]),
    )
    assert just_after_a_restore(store, backup, pids, lambda: read(pool, "name")) == b"new"


@pytest.mark.parametrize("name", [None, "name"])
def test_a_deletion_holds_although_the_directory_loses_it_at_once(store, pool, backup, name):
    lend(pool, a=1)
    region = pool.alloc(1, name)
    store.back_up(backup)
    change = pool._directory.change

    def change_unseen(*arguments):
        del pool._directory.change
        with paused(pool, "a"):
            result = change(*arguments)
            store.restore(backup)
        return result

    pool._directory.change = change_unseen
    pool.delete(name) if name else region.close()
    assert (states(pool), used(pool)) == ({}, {"a": 0})


class Counter(Borrower):
    def count(self, stop_file):
        count = 0
        while not os.path.exists(stop_file):
            assert self.fetch_add(0, 1) == count
            count += 1
        return count


def test_moves_and_open_handles_go_on_through_losses(store, pool, spawn, backup, tmp_path):
    lend(pool, a=16)
    names = [f"r{n}" for n in range(6)]
    for name in names:
        keep(pool, name, name.encode() * 1000)
    keep(pool, "count", bytes(8))
    counter = spawn().make(Counter)
    counter.open("count")
    counter.start("count", tmp_path / "stop")

    def holders():
        """A source that has left just before the loss is listed again, as lost and empty."""
        found = lenders(pool).items()
        return {
            n: each["used"] // MIB for n, each in found if each["used"] or each["state"] != "lost"
        }

    store.back_up(backup)
    for round, (source, target) in enumerate(["ab", "bc", "cd"]):
        pool.lend(16 * MIB, target)
        with pytest.raises(softub.Timeout):
            pool.drain(source, timeout=0)
        time.sleep(0.02 * round)
        store.restore(backup if round % 2 else None)
        wait_until(lambda target=target: holders() == {target: 7})
    (tmp_path / "stop").touch()
    assert counter.process.result() == int.from_bytes(read(pool, "count"), "little")
    assert [read(pool, name) for name in names] == [name.encode() * 1000 for name in names]


@pytest.mark.parametrize("store", ["etcd"], indirect=True)
def test_many_lenders_rebuild_at_once(store, pool):
    lend(pool, **dict.fromkeys("abcde", 8))
    for n in range(20):
        keep(pool, f"r{n}", b"%d" % n, copies=2)
    before = pool.describe()
    store.restore()
    assert read(pool, "r19") == b"19"
    wait_until(lambda: pool.describe() == before)


def test_a_kv_cache_keeps_its_blocks(store, pool):
    lend(pool, a=8)
    with KVCache(pool, "cache", size=2 * MIB, block_bytes=4096) as cache:
        cache.put([b"key"], [DATA[:4096]])
        with paused(pool, "a"):
            store.restore()
            time.sleep(3.5)  # in which the cache reads the empty directory
        wait_until(lambda: cache.lookup([b"key"]) == 1)
        assert cache.get([b"key"], [out := bytearray(4096)]) == [True]
        assert out == DATA[:4096]


def test_a_handle_ends_when_its_region_is_deleted_from_a_rebuilt_directory(store, pool):
    lend(pool, a=1)
    region = pool.alloc(4, "name")
    store.restore()
    pool.delete("name")
    with pytest.raises(LeaseExpired):
        wait_until(lambda: not region.read(4))


def test_marks_give_way_to_a_stamp_that_is_as_good(store, pool, backup):
    lend(pool, a=2)
    keep(pool, "deleted", b"deleted")
    store.back_up(backup)
    pool.delete("deleted")
    keep(pool, "kept", b"kept")
    ended = [f"{n:016x}" for n in range(1024)]

    def end_many(state):
        for region in ended:
            _history.end_region(state, region, state.lenders)

    pool._directory.change(end_many)
    wait_until(lambda: len(pool._directory.snapshot().notes) == 2)
    store.restore(backup)
    assert read(pool, "kept") == b"kept"
    assert states(pool) == {"kept": "ready"}


@pytest.mark.parametrize("loss", ["emptied", "restored", "unmounted"])
def test_a_file_that_namespaces_share_is_not_taken_at_its_word(hosts, spawn, tmp_path, loss):
    (folder := tmp_path / "shared").mkdir()
    store, backup = File(folder), tmp_path / "backup"

    def borrower(host, process):
        settings = {"address": host.address, "trusted": True}
        return host.adopt(process).make(Borrower, settings, store=store.url)

    with ExitStack() as stack:
        first, process = borrower(hosts[0], spawn()), spawn()
        first.on_pool("lend", "8MiB", "a")
        (pid,) = (each["pid"] for each in first.on_pool("describe")["lenders"])
        stack.callback(keepers.end, pid, signal.SIGKILL)
        store.back_up(backup)
        first.alloc(len(DATA), "kept")
        first.write(DATA)

        stop(pid)
        if loss == "unmounted":
            away = folder.rename(tmp_path / "away")
        else:
            store.restore(backup if loss == "restored" else None)
        newcomer = borrower(hosts[1], process)
        newcomer.start("open", "kept")
        time.sleep(0.1)
        resume(pid)
        if loss == "unmounted":
            with pytest.raises(StoreError, match="its folder is missing"):
                process.result()
            away.rename(folder)
            newcomer.start("open", "kept")
        process.result()
        assert newcomer.read(len(DATA)) == DATA
