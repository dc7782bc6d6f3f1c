import functools
import itertools
import sqlite3
import time
from contextlib import ExitStack, closing

import pytest
from etcd3gw.client import Etcd3Client
from support.etcd import Etcd, free_ports
from support.processes import run_script

import softub
from softub._base._errors import NotLeader
from softub._coord._etcd import EtcdStore
from softub._coord._store import MemoryStore, SqliteStore, StoreError

ETCD = pytest.param("etcd", marks=pytest.mark.slow)
names = (f"fabric{n}" for n in itertools.count())


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as server:
        yield server


@pytest.fixture(params=["sqlite", ETCD])
def factory(request, tmp_path):
    """Each call gives another handle on one store."""
    if request.param == "memory":
        return MemoryStore
    if request.param == "sqlite":
        return functools.partial(SqliteStore, tmp_path / "state?.db")
    return functools.partial(EtcdStore, request.getfixturevalue("etcd").url, next(names))


@pytest.fixture
def handle(factory):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(factory()))


@pytest.mark.parametrize("factory", ["memory", "sqlite", ETCD], indirect=True)
def test_only_a_leader_writes_and_the_state_outlasts_it(handle):
    store = handle()
    assert (store.leader(), store.load()) == (None, {})
    with pytest.raises(NotLeader):
        store.put({"a": "1"})
    assert store.lead("first", 0)
    assert store.lead("first", 0)
    store.put({"a": "1", "b": "2", "version": "", "leader/é": "ü\n"})
    store.put({"a": None, "b": "3", "absent": None})
    store.put({})
    assert store.leader() == "first"

    store.close()
    store.close()
    assert store.leader() is None
    with pytest.raises(NotLeader):
        store.put({"a": "1"})
    assert store.lead("second", 0)
    assert store.load() == {"b": "3", "version": "", "leader/é": "ü\n"}


def test_one_leads_at_a_time(handle):
    first, second = handle(), handle()
    assert first.lead("same", 0)
    began = time.monotonic()
    assert not second.lead("same", 0.15)
    assert time.monotonic() - began >= 0.15
    assert second.leader() == "same"
    with pytest.raises(NotLeader):
        second.put({"a": "1"})
    first.close()
    assert second.lead("second", 0)


def test_a_change_may_have_thousands_of_keys(handle):
    store = handle()
    assert store.lead("me", 0)
    state = {f"key{n}": str(n) for n in range(2000)}
    store.put(state)
    assert store.load() == state
    store.put(dict.fromkeys(list(state)[:200]) | {"new": "1"})
    assert len(store.load()) == 1801


def test_a_killed_leader_is_succeeded_by_one_candidate(factory, handle, spawn):
    first = spawn().make(factory)
    assert first.lead("first", 0)
    first.put({"a": "1"})
    candidates = [spawn().make(factory) for _ in range(3)]
    assert not any(candidate.lead("early", 0) for candidate in candidates)
    is_etcd = factory.func is EtcdStore
    for n, candidate in enumerate(candidates):
        candidate.start("lead", str(n), 4 if is_etcd else 0.5)

    first.process.kill()
    began, watcher = time.monotonic(), handle()
    while watcher.leader() in ("first", None):
        assert time.monotonic() - began < 3.5
        time.sleep(0.02)
    won = [candidate.process.result() for candidate in candidates]
    assert won == [str(n) == watcher.leader() for n in range(3)]
    assert candidates[won.index(True)].load() == {"a": "1"}


def test_deleting_the_lock_file_does_not_make_two_writers(tmp_path):
    with closing(SqliteStore(tmp_path / "s")) as old, closing(SqliteStore(tmp_path / "s")) as new:
        assert old.lead("old", 0)
        (tmp_path / "s.lock").unlink()
        assert new.lead("new", 0)
        with pytest.raises(NotLeader):
            old.put({"a": "1"})
        assert not old.lead("old", 0)
    assert (tmp_path / "s").stat().st_mode & 0o077 == 0


def test_a_change_that_fails_leaves_nothing(tmp_path):
    with closing(SqliteStore(tmp_path / "s")) as store:
        assert store.lead("me", 0)
        with pytest.raises(StoreError):
            store.put({"a": "1", "b": object()})
        assert store.load() == {}


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 2", "format version 2, and this softub reads version 1"),
        ("CREATE TABLE recipes (name)", "another program's database"),
        (None, "not a database"),
    ],
)
def test_an_unknown_database_is_refused_untouched(tmp_path, statement, message):
    path = tmp_path / "s"
    if statement:
        with closing(sqlite3.connect(path)) as database:
            database.execute(statement)
    else:
        path.write_text("shopping list\n" * 20)
    before = path.read_bytes()
    store = SqliteStore(path)
    for call in (store.load, lambda: store.lead("me", 0), lambda: store.lead("me", 0)):
        with pytest.raises(StoreError, match=message):
            call()
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(StoreError, match=r"gone/s: .*No such file"):
        SqliteStore(tmp_path / "gone/s").lead("me", 0)


@pytest.mark.parametrize(
    "url", ["", "ftp://localhost", "localhost:port", "localhost/v3", "http://me:secret@localhost"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(softub.InvalidSetting, match="http://HOST:PORT") as caught:
        EtcdStore(url, "fabric")
    assert "secret" not in str(caught.value)


@pytest.mark.slow
def test_the_missing_extra_is_named():
    done = run_script("import sys; sys.modules['etcd3gw'] = None; import softub._coord._etcd")
    assert "pip install 'softub[etcd]'" in done.stderr


def test_an_absent_etcd_is_named():
    url = f"127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(StoreError, match=f"{url}: connection refused; check that etcd"):
        EtcdStore(url, "fabric").lead("me", 60)


@pytest.mark.slow
class TestEtcd:
    def test_a_leader_that_stalls_is_fenced(self, etcd, spawn):
        old = spawn().make(EtcdStore, etcd.url, "stall")
        assert old.lead("same", 0)
        with closing(EtcdStore(etcd.url, "stall")) as new:
            assert not new.lead("same", 3), "the lease was not renewed"
            old.process.stop()
            assert new.lead("same", 10)
            old.process.resume()
            with pytest.raises(NotLeader):
                old.put({f"key{n}": "old" for n in range(200)})
            assert not old.lead("same", 0)
            old.close()
            new.put({"a": "new"})
            assert new.load() == {"a": "new"}

    def test_fabrics_are_kept_apart(self, etcd):
        with closing(EtcdStore(etcd.url, "pod")) as a, closing(EtcdStore(etcd.url, "pod2")) as b:
            assert a.lead("a", 0)
            assert b.lead("b", 0)
            b.put({"key": "b"})
            assert a.load() == {}

    def test_a_later_format_is_refused_untouched(self, etcd):
        client = Etcd3Client("127.0.0.1", int(etcd.url.rpartition(":")[2]), timeout=10)
        client.put("/softub/later/version", "2")
        store = EtcdStore(etcd.url, "later")
        for call in (store.load, lambda: store.lead("me", 0)):
            with pytest.raises(StoreError, match="format version 2"):
                call()
        assert [value for value, _ in client.get_prefix("/softub/later/")] == [b"2"]

    @pytest.mark.parametrize("size", [1_700_000, 3_000_000])
    def test_too_large_a_change_is_refused_whole(self, etcd, size):
        with closing(EtcdStore(etcd.url, next(names))) as store:
            assert store.lead("me", 0)
            with pytest.raises(StoreError, match="--max-request-bytes"):
                store.put({"a": "1", "b": "x" * size})
            assert store.load() == {}

    def test_calls_end_while_etcd_hangs_and_the_state_survives_its_death(self, tmp_path):
        with Etcd(tmp_path) as server, closing(EtcdStore(server.url, "f", patience=1)) as store:
            assert store.lead("me", 0)
            store.put({"a": "1"})
            server.stop()
            for call in (store.load, lambda: store.put({}), lambda: store.lead("me", 60)):
                began = time.monotonic()
                with pytest.raises(StoreError, match="timed out"):
                    call()
                assert time.monotonic() - began < 3
            server.kill()
            server.start()
            assert store.lead("me", 10)
            assert store.load() == {"a": "1"}

    def test_it_serves_another_host(self, tmp_path, hosts, spawn):
        with Etcd(tmp_path, hosts[0]) as server:
            store = hosts[1].adopt(spawn()).make(EtcdStore, server.url, "far")
            assert store.lead("me", 0)
            assert store.leader() == "me"
