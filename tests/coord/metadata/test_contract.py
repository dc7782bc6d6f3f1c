"""What every back end must do."""

import itertools
import os
import queue
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.processes import MAX_WAIT, wait_until
from support.stores import started

from softub._coord import IN_MEMORY, StartsWith, Url
from softub._coord._metadata import _sqlite

SERVERS = ["etcd", "secure-etcd", "redis", "secure-redis"]
roots = (f"/softub/r{n}*[/" for n in itertools.count())


@pytest.fixture(
    scope="module",
    params=["memory", "sqlite", *(pytest.param(each, marks=pytest.mark.slow) for each in SERVERS)],
)
def url(request, tmp_path_factory):
    if request.param == "memory":
        yield IN_MEMORY
    else:
        with started(request.param, tmp_path_factory.mktemp("store")) as text:
            yield Url.parse(text)


@pytest.fixture
def keys(url):
    with closing(url.open(next(roots), durable=False)) as metadata:
        yield metadata


def test_what_is_put_can_be_got_and_listed(keys):
    assert (keys.get("a"), keys.list()) == (None, {})
    values = {"a": "", "a/1": "7", "a/é": 'ü\n\0"😀', "a0": "1 x", "b/%": "null"}
    assert keys.transact({}, values | {"absent": None})
    assert {key: keys.get(key) for key in values} == keys.list() == values
    assert keys.list("a/") == {"1": "7", "é": values["a/é"]}
    assert keys.list("%") == {}
    keys.close()
    assert keys.transact({}, {"a/1": None, "a0": "2"})
    assert (keys.get("a/1"), keys.get("a0")) == (None, "2")


def test_a_transaction_applies_only_if_every_key_is_as_expected(keys):
    assert keys.transact({"a": None}, {"a": "1", "empty": ""})
    for wrong in ({"a": None}, {"a": "2"}, {"b": ""}, {"empty": None}, {"a": "1", "b": "1"}):
        assert not keys.transact(wrong, {"a": None, "b": "2"})
    assert keys.list() == {"a": "1", "empty": ""}
    assert keys.transact({"a": "1", "b": None, "empty": ""}, {"a": None, "b": "2"})
    assert keys.list() == {"b": "2", "empty": ""}


def test_a_transaction_may_expect_only_the_start_of_a_text(keys):
    assert not keys.transact({"a": StartsWith("1:")}, {"b": ""})
    for text in ("1", "1:", "1;", "19", "2:x", "1:x"):
        assert keys.transact({}, {"a": text})
        assert keys.transact({"a": StartsWith("1:")}, {"b": ""}) == (text == "1:x")


def test_keys_beside_the_root_are_not_listed_with_it(keys):
    assert keys.transact({"#a/1": None}, {"#a/1": "x", "#b": "y", "a/1": "z"})
    assert (keys.list(), keys.list("#a/"), keys.get("#b")) == ({"a/1": "z"}, {"1": "x"}, "y")


def test_changes_are_followed_from_any_earlier_moment(keys):
    assert keys.changes(None, "#n/")[:3] == (None, {}, True)
    keys.transact({}, {"revision": "0", "a": "1", "b": "1", "#n/a": "1", "#other": "1"})
    first = keys.changes(None, "#n/")
    assert first[:3] == ("0", {"revision": "0", "a": "1", "b": "1", "#n/a": "1"}, True)
    assert keys.changes(first, "#n/")[:3] == ("0", {}, False)
    keys.transact({}, {"revision": "1", "a": None, "#other": "2"})
    second = keys.changes(first, "#n/")
    assert second[:3] == ("1", {"revision": "1", "a": None}, False)
    keys.transact({}, {"revision": "2", "c": "", "#n/a": None})
    later = {"revision": "2", "c": "", "#n/a": None}
    assert keys.changes(second, "#n/")[:3] == ("2", later, False)
    assert keys.changes(first, "#n/")[:3] == ("2", later | {"a": None}, False)


def test_changes_are_whole_once_the_root_has_been_emptied(keys):
    keys.transact({}, {"revision": "0", "a": "1"})
    before = keys.changes(None, "#n/")
    keys.transact({}, {"revision": None, "a": None})
    assert keys.changes(before, "#n/")[:3] == (None, {}, True)


def test_a_forked_child_has_connections_of_its_own(tmp_path):
    with closing(Url.parse(str(tmp_path / "db")).open("/softub/pod/")) as keys:
        keys.transact({}, {"a": "1"})
        assert keys.get("a") == "1"
        assert keys._idle
        if not (child := os.fork()):
            os._exit(bool(keys._idle) or not keys.transact({"a": "1"}, {"a": "2"}))
        assert os.waitpid(child, 0)[1] == 0
        assert keys.get("a") == "2"


def test_the_log_of_a_file_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(_sqlite, "_LOG_ROWS", 20)
    monkeypatch.setattr(_sqlite, "_TRIM_EVERY", 1)
    with closing(Url.parse(str(tmp_path / "db")).open("/softub/pod/", durable=False)) as keys:
        keys.transact({}, {"revision": "start"})
        start = keys.changes(None, "#n/")
        for n in range(100):
            keys.transact({}, {"revision": str(n)})
        assert keys.changes(start, "#n/")[:3] == ("99", {"revision": "99"}, True)
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        assert database.execute("SELECT count(*) FROM pools").fetchone()[0] <= 21


def test_roots_are_kept_apart(url):
    with closing(url.open("/softub/pod/")) as a, closing(url.open("/softub/pod2/")) as b:
        assert b.transact({}, {"key": "b"})
        assert (a.list(), a.get("key")) == ({}, None)


@pytest.mark.parametrize("count", [32, 33, 128, 129, 1024, 1025, 9000])
def test_a_transaction_may_have_thousands_of_keys(keys, count):
    values = {str(n): str(n) for n in range(count)}
    assert not keys.transact({"0": "0"}, values)
    assert keys.list() == {}
    assert keys.transact({"0": None}, values)
    assert keys.list() == values
    assert keys.transact({"0": "0"}, dict.fromkeys(values))
    assert keys.list() == {}


def test_racing_threads_lose_no_update_and_see_none_by_half(keys):
    def add(_):
        while True:
            found = keys.list()
            assert found["a"] == found["b"]
            if keys.transact(found, dict.fromkeys(found, str(int(found["a"]) + 1))):
                return int(found["a"])

    assert keys.transact({}, {"a": "0", "b": "0"})
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(add, range(40))) == list(range(40))


def test_keys_end_with_their_lease(keys):
    lease, other = keys.lease(600), keys.lease(600)
    assert keys.transact({}, {"ends": "1", "kept": "1", "moved": "1"}, lease)
    assert keys.transact({"kept": "1"}, {"kept": "2"})
    assert keys.transact({}, {"moved": "1"}, other)
    assert keys.renew(lease)
    assert keys.get("ends") == "1"

    keys.revoke(lease)
    keys.revoke(lease)
    assert not keys.renew(lease)
    assert not keys.transact({}, {"late": "1", "kept": None}, lease)
    assert keys.transact({"ends": None}, {})
    assert keys.list() == {"kept": "2", "moved": "1"}
    keys.revoke(other)
    assert keys.get("moved") is None


@pytest.mark.slow
def test_a_lease_that_is_not_renewed_ends_except_in_sqlite(url, keys):
    lease = keys.lease(2)
    assert keys.transact({}, {"a": "1"}, lease)
    if url.kind == "SQLite":
        time.sleep(2.1)
        assert keys.get("a") == "1"
        keys.revoke(lease)
    wait_until(lambda: keys.list() == {})
    assert not keys.renew(lease)


@pytest.mark.slow
def test_a_watch_tells_of_each_put(keys):
    taken = queue.Queue()

    def take():
        for _ in keys.watch("in/"):
            for key, text in keys.list("in/").items():
                keys.transact({}, {f"in/{key}": None})
                taken.put(text)
                if text == "last":
                    return

    assert keys.transact({}, {"in/0": "before"})
    threading.Thread(target=take, daemon=True).start()
    assert taken.get(timeout=MAX_WAIT) == "before"
    # Were it told only when a quiet watch is made again, these would outlast the test's timeout.
    for text in [*["same"] * 70, "last"]:
        assert keys.transact({}, {"in/0": text})
        assert taken.get(timeout=MAX_WAIT) == text
