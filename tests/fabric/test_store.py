"""The UBFM's election and state, on every back end."""

import functools
import itertools
import sqlite3
import time
from contextlib import ExitStack, closing

import pytest
from support.etcd import Etcd, call, encoded, stored_in
from support.processes import wait_until
from support.stores import redis_server

from softub._coord import StoreError, Url
from softub.fabric import Store
from softub.fabric._ubfm._store import NotLeader

SERVERS = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("etcd", "redis")]
names = (f"fabric{n}" for n in itertools.count())


def store_at(where, *fabric):
    return Store(Url.parse(str(where)), *fabric)


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as server:
        yield server.url


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as url:
        yield url


@pytest.fixture(params=["sqlite", *SERVERS])
def factory(request, tmp_path):
    """Each call gives another handle on one store."""
    if request.param == "memory":
        return Store
    is_file = request.param == "sqlite"
    where = tmp_path / "state?.db" if is_file else request.getfixturevalue(request.param)
    return functools.partial(store_at, where, next(names))


@pytest.fixture
def handle(factory):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(factory()))


@pytest.mark.parametrize("factory", ["memory", "sqlite", *SERVERS], indirect=True)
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
    is_file = "://" not in str(factory.args[0])
    for n, candidate in enumerate(candidates):
        candidate.start("lead", str(n), 3600)

    first.process.kill()
    watcher = handle()
    assert not (is_file and watcher.leader() == "first"), "a file's lease ends with its process"
    wait_until(lambda: watcher.leader() not in ("first", None))
    name = watcher.leader()
    winner = candidates.pop(int(name))
    assert winner.process.result()
    assert winner.load() == {"a": "1"}
    for loser in candidates:
        with pytest.raises(AssertionError, match="gave no result"):
            loser.process.result(timeout=0.5)
    assert watcher.leader() == name


def test_deleting_the_lock_file_does_not_make_two_writers(tmp_path):
    with closing(store_at(tmp_path / "s")) as old, closing(store_at(tmp_path / "s")) as new:
        assert old.lead("old", 0)
        (tmp_path / "s.lock").unlink()
        assert new.lead("new", 0)
        with pytest.raises(NotLeader):
            old.put({"a": "1"})
        assert not old.lead("old", 0)
    assert (tmp_path / "s").stat().st_mode & 0o077 == 0


def test_a_change_that_fails_leaves_nothing(tmp_path):
    with closing(store_at(tmp_path / "s")) as store:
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
    store = store_at(path)
    for attempt in (store.load, lambda: store.lead("me", 0), lambda: store.lead("me", 0)):
        with pytest.raises(StoreError, match=message):
            attempt()
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(StoreError, match=r"gone/s: .*No such file"):
        store_at(tmp_path / "gone/s").lead("me", 0)


@pytest.mark.parametrize("factory", SERVERS, indirect=True)
def test_a_leader_that_stalls_is_fenced(factory, handle, spawn):
    old, new = spawn().make(factory), handle()
    assert old.lead("same", 0)
    assert not new.lead("same", 3), "the lease was not renewed"
    old.process.stop()
    assert new.lead("same", 30)
    old.process.resume()
    with pytest.raises(NotLeader):
        old.put({f"key{n}": "old" for n in range(200)})
    assert not old.lead("same", 0)
    old.close()
    new.put({"a": "new"})
    assert new.load() == {"a": "new"}


@pytest.mark.slow
class TestEtcd:
    def test_a_later_format_is_refused_untouched(self, etcd):
        call(etcd, "kv/put", key=encoded("/softub/later/version"), value=encoded("2"))
        store = store_at(etcd, "later")
        for attempt in (store.load, lambda: store.lead("me", 0)):
            with pytest.raises(StoreError, match="format version 2"):
                attempt()
        assert stored_in(etcd, "/softub/later") == {"/softub/later/version": b"2"}

    def test_calls_end_while_etcd_hangs_and_the_state_survives_its_death(self, tmp_path):
        with Etcd(tmp_path) as server, closing(store_at(server.url, "f")) as store:
            assert store.lead("me", 0)
            store.put({"a": "1"})
            server.stop()
            for attempt in (store.load, lambda: store.put({}), lambda: store.lead("me", 600)):
                with pytest.raises(StoreError, match="timed out"):
                    attempt()
            server.kill()
            server.start()
            assert store.lead("me", 10)
            assert store.load() == {"a": "1"}

    def test_it_serves_another_host(self, tmp_path, hosts, spawn):
        with Etcd(tmp_path, hosts[0]) as server:
            store = hosts[1].adopt(spawn()).make(store_at, server.url, "far")
            assert store.lead("me", 0)
            assert store.leader() == "me"
