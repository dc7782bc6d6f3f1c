import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from support.etcd import Etcd
from support.pools import MIB
from support.processes import stop, wait_until
from support.stores import redis_server

from softub._coord import StoreError


def test_an_allocation_that_failed_cannot_arrive_later(pool):
    pool.lend("1MiB")
    metadata, delayed = pool._directory._metadata, []

    def time_out(*transaction):
        delayed.append(transaction)
        del metadata.transact
        raise StoreError("timed out")

    metadata.transact = time_out
    with pytest.raises(StoreError):
        pool.alloc("1MiB", "region")
    assert not metadata.transact(*delayed[0])
    pool.alloc("1MiB", "region")


def test_notes_are_shared_and_lie_outside_the_root(pool, make_pool):
    pool._directory.change(lambda state: state.notes.update({"a/b": [1, "c"]}))
    assert make_pool()._state().notes["a/b"] == [1, "c"]
    assert list(pool._directory._metadata.list()) == ["revision"]
    pool._directory.change(lambda state: state.notes.pop("a/b"))
    assert "a/b" not in make_pool()._state().notes


@pytest.fixture(params=["etcd", "redis"])
def server(request, tmp_path):
    """A store's URL and pid."""
    if request.param == "etcd":
        with Etcd(tmp_path) as etcd:
            yield etcd.url, etcd._process.pid
    else:
        with redis_server(tmp_path, "--pidfile", file := tmp_path / "pid") as url:
            wait_until(lambda: file.exists() and file.read_text())
            yield url, int(file.read_text())


@pytest.mark.slow
def test_a_paused_server_is_waited_for_until_the_grace(server, make_pool):
    url, pid = server
    pool, hasty = make_pool(store=url), make_pool(store=url, timeout=1)
    pool.lend("2MiB", "a")
    region = pool.alloc("1MiB")
    with ThreadPoolExecutor(1) as thread:
        stop(pid)
        try:
            alloc = thread.submit(pool.alloc, "1MiB", "named")
            with pytest.raises(StoreError, match=r"timed out|Timeout"):
                hasty.alloc(1)
            region.close()
            time.sleep(1)
            assert not alloc.done()
        finally:
            os.kill(pid, signal.SIGCONT)
        alloc.result().write(b"kept")
    assert pool.alloc("1MiB").size == MIB
    assert hasty.open("named").read(4) == b"kept"


@contextmanager
def restarting_etcd(folder):
    with Etcd(folder) as etcd:
        yield etcd.url, etcd.kill, etcd.start


@contextmanager
def restarting_redis(folder):
    options = "--appendonly", "yes", "--appendfsync", "always"
    with ExitStack() as stack:
        url = stack.enter_context(redis_server(folder, *options))
        port = int(url.rpartition(":")[2])
        yield (
            url,
            stack.close,
            lambda: stack.enter_context(redis_server(folder, *options, port=port)),
        )


@pytest.mark.slow
@pytest.mark.parametrize("restarting", [restarting_etcd, restarting_redis])
def test_a_server_that_restarts_is_waited_for_until_the_grace(restarting, tmp_path, make_pool):
    with restarting(tmp_path) as (url, kill, start), ThreadPoolExecutor(2) as threads:
        pool, hasty = make_pool(store=url), make_pool(store=url, timeout=1)
        pool.lend("2MiB", "a")
        pool.alloc("1MiB", "old").write(b"kept")
        kill()
        calls = threads.submit(pool.alloc, "1MiB", "new"), threads.submit(pool.open, "old")
        with pytest.raises(StoreError, match=r"(?i)connection refused"):
            hasty.alloc(1)
        # To a process that has never reached it, it is a wrong URL.
        with pytest.raises(StoreError, match=r"(?i)connection refused"):
            make_pool(store=url)
        assert not any(each.done() for each in calls)
        start()
        with calls[0].result() as new, calls[1].result() as old:
            assert (new.read(4), old.read(4)) == (bytes(4), b"kept")
        assert [each["name"] for each in hasty.describe()["regions"]] == ["new", "old"]
        pool.close()
