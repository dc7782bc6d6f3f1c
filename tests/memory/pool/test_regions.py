"""Borrowing from lenders that stay."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support import keepers
from support.homes import pattern
from support.manual import examples
from support.pools import MIB, Borrower, lenders, listing, really_held, used
from support.processes import run_script, wait_until

import softub
import softub.sim
from softub.memory import (
    LeaseExpired,
    Pool,
    PoolExhausted,
    QuotaExceeded,
    RegionExists,
    RegionNotFound,
)
from softub.memory._pool._borrower import _reservation


def test_a_region_is_striped_only_when_it_must_be(pool, make_pool):
    pool.lend("4MiB", "a")
    pool.lend("3MiB", "b")
    with pool.alloc("3MiB"):
        assert used(pool) == {"a": 3, "b": 0}

    for path in ("direct", "wire"):
        size = 6 * MIB + 24
        with make_pool(path=path).alloc(size) as region:
            assert used(pool) == {"a": 4, "b": 3}
            assert region.read(size) == bytes(size)  # also when it was just another's
            data = bytes(pattern(size, 1))
            region.write(data)
            assert region.read(size) == data

            edge = 4 * MIB
            region.write([b"ab", np.arange(2, dtype="<u2")], edge - 3)
            head, tail = bytearray(2), bytearray(6)
            region.read_into([head, tail], edge - 4)
            assert head + tail == data[edge - 4 :][:1] + b"ab\0\0\1\0" + data[edge + 3 :][:1]

            region.write(bytes(8), size - 8)
            assert region.fetch_add(size - 8, 5) == 0
            assert region.compare_swap(size - 8, 5, 9) == 5
            assert region.atomic("max", size - 8, 3, width=4) == 9
            with pytest.raises(PoolExhausted, match="0 bytes free"):
                pool.alloc(1)
        assert used(pool) == {"a": 0, "b": 0}
        assert [really_held(each["pid"]) for each in lenders(pool).values()] == [0, 0]


def test_mistakes_are_refused_and_change_nothing(pool):
    with pytest.raises(PoolExhausted, match=r"no lenders.*softub pool lend"):
        pool.alloc(1)
    pool.lend("4MiB", "a")
    region = pool.alloc("2MiB", "kept")
    for mistake in (
        lambda: pool.alloc(0),
        lambda: pool.alloc("lots"),
        lambda: pool.alloc(1, copies=3),
        lambda: pool.alloc(1, "a/b"),
        lambda: pool.lend(4096),
        lambda: pool.lend("1MiB", "a"),
        lambda: pool.drain("b"),
        lambda: pool.set_quota("t", -1),
        lambda: region.read(-1),
        lambda: region.fetch_add(4, 1),
        lambda: region.hot_pages(0),
        lambda: Pool(pool.device, lease=0),
    ):
        with pytest.raises(ValueError, match=r"must|needs|in use|no lender"):
            mistake()
    with pytest.raises(PoolExhausted, match="needs two"):
        pool.alloc(1, copies=2)
    with pytest.raises(PoolExhausted, match="no other lender has room"):
        pool.drain("a")
    for offset in (-1, 2 * MIB - 1, 1 << 70):
        with pytest.raises(softub.AccessDenied, match="outside"):
            region.write(b"xx", offset)
    with pool.open("kept", "r") as reader, pytest.raises(softub.AccessDenied, match="access='r'"):
        reader.write(b"x")

    assert region.read(2 * MIB) == bytes(2 * MIB)
    assert (lenders(pool)["a"]["state"], used(pool)) == ("lending", {"a": 2})
    pool.close()
    pool.close()
    for late in (lambda: region.read(1), lambda: pool.alloc(1), pool.describe):
        with pytest.raises(softub.Closed):
            late()


def test_a_named_region_outlives_its_creator_until_it_is_deleted(pool, make_pool):
    done = run_script(
        """
        import softub
        pool = softub.memory.Pool()
        pool.lend("4MiB", "a")
        pool.alloc("1MiB", "weights").write(b"kept")
        pool.alloc("2MiB")
        """
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert used(pool) == {"a": 1}
    region = pool.open("weights")
    assert region.read(4) == b"kept"
    assert pool.alloc("1MiB", "weights", exist_ok=True).id == region.id
    with pytest.raises(RegionExists, match="exist_ok"):
        pool.alloc("1MiB", "weights")
    with pytest.raises(RegionExists, match="1,048,576 bytes"):
        pool.alloc("2MiB", "weights", exist_ok=True)
    with pytest.raises(RegionNotFound):
        make_pool("another").open("weights")

    make_pool().delete("weights")
    successor = pool.alloc("4MiB", "weights")
    assert successor.read(4) == bytes(4)
    successor.write(b"next")
    with pytest.raises(LeaseExpired):
        region.read(4)

    pool.drain("a", force=True)
    assert listing(pool, "weights") is None
    wait_until(lambda: not keepers.names())


def grab(size, **options):
    """Take all that can be had. The regions last as long as the process."""
    pool, count = Pool(**options), 0
    while True:
        try:
            pool.alloc(size).write(os.getpid().to_bytes(4) * (size // 4))
        except (PoolExhausted, QuotaExceeded):
            mine = os.getpid().to_bytes(4) * (size // 4)
            assert all(region.read(size) == mine for region in pool._regions.values())
            return count
        count += 1


def test_concurrent_allocators_pass_neither_a_quota_nor_a_lenders_size(pool, spawn):
    pool.lend("20MiB", "a")
    pool.lend("21MiB", "b")
    pool.set_quota("small", "11MiB")
    processes = [spawn() for _ in range(4)]
    for tenant, expected in (("small", 5), ("large", 15)):
        for process in processes:
            process.start(grab, 2 * MIB, tenant=tenant)
        assert sum(process.result() for process in processes) == expected
    for lender in lenders(pool).values():
        assert really_held(lender["pid"]) * MIB == lender["used"] <= lender["size"]
    assert pool.describe()["tenants"] == [
        {"name": "large", "used": 30 * MIB, "quota": None},
        {"name": "small", "used": 10 * MIB, "quota": 11 * MIB},
    ]


def test_a_creator_that_is_overtaken_between_two_reads_is_not_told_of_no_room(pool, monkeypatch):
    pool.lend("4MiB")

    def overtaken(*arguments):
        monkeypatch.setattr(_reservation, "pages", real)
        pool.alloc("4MiB", "shared").write(b"first")
        return real(*arguments)

    with Pool() as late:
        real = _reservation.pages
        monkeypatch.setattr(_reservation, "pages", overtaken)
        assert late.alloc("4MiB", "shared", exist_ok=True).read(5) == b"first"


def test_racing_creators_get_one_region_and_its_counts_show_the_hot_pages(pool, spawn):
    pool.lend("4MiB", "a")
    pool.lend("4MiB", "b")
    borrowers = [spawn().make(Borrower) for _ in range(3)]
    for borrower in borrowers:
        borrower.start("alloc", "8MiB", "shared", exist_ok=True)
    assert len({borrower.process.result() for borrower in borrowers}) == 1
    for borrower in borrowers:
        for _ in range(5):
            borrower.fetch_add(6 * MIB, 1)
        borrower.read(2, MIB - 1)
        borrower.write(b"x", MIB)
        borrower.close()
    assert pool.open("shared").hot_pages(3) == [(6 * MIB, 15), (MIB, 6), (0, 3)]


def test_a_store_that_is_not_ours_is_refused_and_left_alone(pool, tmp_path):
    pool.set_quota("t", 1)
    with closing(sqlite3.connect(tmp_path / "pool.db")) as database, database:
        database.execute("UPDATE pools SET value = '2:x' WHERE key = 'revision'")
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE theirs (x)")
    for name, complaint in (("pool.db", "format version 2"), ("other.db", "another program's")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(softub.Error, match=complaint):
            Pool(store=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


@pytest.mark.slow
def test_the_example_in_the_manual(monkeypatch):
    monkeypatch.delenv("SOFTUB_POOL_STORE")
    with Pool() as pool:
        store = Path(pool.describe()["store"])
    try:
        exec(examples("docs/guides/pool.md")[0], {})
        wait_until(lambda: not keepers.names())
        assert store.stat().st_mode & 0o077 == 0
    finally:
        for file in store.parent.glob(f"{store.name}*"):
            file.unlink()


def test_virtual_time_has_no_pool():
    with (
        softub.sim.start("star:hosts=2") as fabric,
        pytest.raises(softub.InvalidSetting, match="virtual time"),
    ):
        Pool(fabric.open("host0"))


def test_a_device_with_a_range_of_ports_makes_a_named_region(make_pool):
    pool = make_pool(address="127.0.0.1:20000-30000")
    pool.lend("2MiB")
    with pool.alloc("1MiB", "named") as region:
        region.write(b"bytes")
        assert pool.open("named").read(5) == b"bytes"
