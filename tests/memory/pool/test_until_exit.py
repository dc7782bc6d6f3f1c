"""Lenders that end with the process that started them."""

import os
import signal
import time
from contextlib import ExitStack

import pytest
from support import keepers, namespaces, pools
from support.keys import KeyFile
from support.processes import Process, run_script, stop, wait_until

from softub import InvalidSetting
from softub.memory import RegionNotFound

pytestmark = pytest.mark.slow


@pytest.fixture
def engine():
    """Starts a process that lends until it exits, and gives it with its lender's name."""
    with ExitStack() as stack:

        def start(name=None, host=None, **options):
            process = stack.enter_context(Process())
            borrower = (host.adopt(process) if host else process).make(pools.Borrower, **options)
            return borrower, borrower.on_pool("lend", "8MiB", name, until_exit=True)

        yield start


def is_bare(pool):
    found = pool.describe()
    return not (found["lenders"] or found["regions"])


def has_exited(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("ending", ["pass", "os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_nothing_is_left_however_its_process_ends(pool, ending):
    done = run_script(f"""
        import os
        from softub.memory import Pool
        pool = Pool()
        pool.lend("8MiB", until_exit=True)
        pool.alloc("2MiB", "shard").write(b"bytes")
        print(pool.describe()["lenders"][0]["pid"], flush=True)
        {ending}
    """)
    wait_until(lambda: has_exited(int(done.stdout)))
    assert is_bare(pool)


def test_each_process_has_a_lender_of_its_own(pool, engine):
    (first, a), (_, b) = engine(), engine()
    assert first.on_pool("lend", "4MiB", until_exit=True) == a
    sizes = {name: each["size"] >> 20 for name, each in pools.lenders(pool).items()}
    assert sizes == {a: 4, b: 8}
    first.process.kill()
    wait_until(lambda: list(pools.lenders(pool)) == [b])


def test_a_pause_or_a_closed_pool_does_not_end_it(make_pool, engine):
    pool, (borrower, name) = make_pool(), engine(device={"timeout": 0.5})
    with pool.alloc("1MiB", "kept") as region:
        region.write(b"kept")
        borrower.on_pool("close")
        with borrower.process.stopped():
            time.sleep(2)
            assert region.read(4) == b"kept"
            assert pools.lenders(pool)[name]["state"] == "lending"


def test_a_child_does_not_keep_it(pool):
    done = run_script("""
        import os, time
        from softub.memory import Pool
        Pool().lend("8MiB", until_exit=True)
        if child := os.fork():
            print(child, flush=True)
        else:
            os.closerange(0, 3)
            time.sleep(100)
        os._exit(0)
    """)
    try:
        wait_until(lambda: is_bare(pool))
    finally:
        os.kill(int(done.stdout), signal.SIGKILL)


def test_a_second_copy_outlives_it(pool, engine):
    borrower, _ = engine()
    pool.lend("8MiB", "stays")
    with pool.alloc("1MiB", "both", copies=2) as region:
        region.write(b"twice")
        borrower.process.kill()
        wait_until(lambda: list(pools.lenders(pool)) == ["stays"])
        assert region.read(5) == b"twice"


def test_a_name_is_free_for_the_next_process_at_once(pool, engine):
    for _ in range(3):
        borrower, _ = engine("same")
        with pytest.raises(RegionNotFound):
            pool.open("shard")
        pool.alloc("8MiB", "shard").close()
        borrower.process.kill()
    wait_until(lambda: is_bare(pool))


def test_a_name_does_not_change_its_lifetime(pool, engine):
    borrower, _ = engine("theirs")
    pool.lend("8MiB", "stays")
    for until_exit in (True, False):
        with pytest.raises(InvalidSetting, match=f"ends with process {borrower.process.pid}"):
            pool.lend("4MiB", "theirs", until_exit=until_exit)
    with pytest.raises(InvalidSetting, match="a lender that stays has that name"):
        pool.lend("4MiB", "stays", until_exit=True)


def test_the_next_lender_removes_one_that_was_killed_with_its_process(pool, engine):
    borrower, name = engine()
    pool.alloc("8MiB", "shard").close()
    pools.kill(pool, name)
    borrower.process.kill()
    _, successor = engine()
    wait_until(lambda: list(pools.lenders(pool)) == [successor])
    assert pool.describe()["regions"] == []


def test_a_lender_on_another_host_removes_it_too(engine, tmp_path):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    key, store = KeyFile(tmp_path / "key").path, tmp_path / "pool.db"
    with namespaces.joined_hosts() as hosts:
        (dying, name), (staying, other) = (
            engine(host=each, device={"address": each.address, "key": key}, store=store)
            for each in hosts
        )

        def listed():
            return {each["name"]: each["pid"] for each in staying.on_pool("describe")["lenders"]}

        keepers.end(listed()[name], signal.SIGKILL)
        dying.process.kill()
        wait_until(lambda: list(listed()) == [other])


def test_one_that_was_given_up_joins_again_empty(make_pool, engine):
    pool, (_, name) = make_pool(), engine(device={"timeout": 0.5})
    pool.alloc("8MiB", "shard").close()
    pid = pools.lenders(pool)[name]["pid"]
    make_pool(timeout=0.5).lend("8MiB", "judge")
    stop(pid)
    try:
        wait_until(lambda: list(pools.lenders(pool)) == ["judge"])
    finally:
        os.kill(pid, signal.SIGCONT)
    wait_until(lambda: pools.used(pool) == {"judge": 0, name: 0})
    with pool.alloc("16MiB") as region:
        assert region.read(16 << 20) == bytes(16 << 20)


@pytest.mark.parametrize("force", [False, True])
def test_one_that_was_drained_stays_away(pool, engine, force):
    _, name = engine()
    pid = pools.lenders(pool)[name]["pid"]
    pool.drain(name, force=force)
    wait_until(lambda: has_exited(pid))
    assert is_bare(pool)
