"""A pool in `softub metrics`."""

import os
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.pools import MIB, kill, listing, paused
from support.processes import wait_until

from softub._observe import PoolWatcher, _pools, _stores
from softub.memory import Pool
from softub.store import Store


@pytest.fixture
def pool(pool_apart):
    with Pool(tenant="1e3") as opened:
        yield opened


def samples(text, prefix="softub_pool_"):
    """By name, and then by the values of the labels besides `pool`, in the order of their names."""
    found = {}
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            if name.startswith(prefix):
                key = " ".join(labels[each] for each in sorted(labels) if each != "pool")
                values = found.setdefault(name.removeprefix(prefix), {})
                assert key not in values
                assert (family.type == "counter") == name.endswith("_total")
                values[key] = value
    return found


@pytest.mark.slow
def test_lenders_regions_tenants_and_moves_are_counted(cli, pool):
    cli.env["SOFTUB_KEEPER"] = os.environ["SOFTUB_KEEPER"]
    assert samples(cli.output("metrics", "--once")) == {}
    cli.env["SOFTUB_POOL_STORE"] = os.environ["SOFTUB_POOL_STORE"]
    pool.lend("4MiB", "007")
    pool.lend("2MiB", "dead")
    pool.alloc("2MiB", "twice", copies=2)
    pool.alloc("1MiB", "once")
    pool.set_quota("1e3", "1GiB")
    kill(pool, "dead")
    pool.lend("2MiB", "spare")
    wait_until(lambda: listing(pool, "twice")["state"] == "ready")

    with paused(pool, "spare"):
        found = samples(cli.output("metrics", "--once"))
    assert found["up"] == {"": 1}
    assert found["lenders"] == {"lending": 1, "draining": 0, "silent": 1, "lost": 1}
    assert found["regions"] == {"making": 0, "ready": 2, "moving": 0, "degraded": 0, "lost": 0}
    assert found["region_bytes"]["ready"] == 3 * MIB
    assert found["lender_size_bytes"]["cpu 007 lending"] == 4 * MIB
    assert found["lender_used_bytes"] == {
        "cpu 007 lending": 3 * MIB,
        "cpu dead lost": 0,
        "cpu spare silent": 2 * MIB,
    }
    assert found["lender_moved_bytes_total"] == {"007": 2 * MIB}
    assert found["tenant_used_bytes"] == {"1e3": 5 * MIB}
    assert found["tenant_quota_bytes"] == {"1e3": 1 << 30}
    for option in (["--no-pool"], ["--pid", os.getpid()]):
        assert samples(cli.output("metrics", "--once", *option)) == {}


@pytest.mark.slow
def test_a_store_is_counted_on_each_lender_that_answers(cli, pool):
    cli.env |= {name: os.environ[name] for name in ("SOFTUB_KEEPER", "SOFTUB_POOL_STORE")}
    cli.env["SOFTUB_PATH"] = "wire"
    pool.lend("8MiB", "a")
    pool.lend("8MiB", "b")
    with Store("chat", pool, size="16MiB", copies=2) as store:
        store.put("pinned", bytes(MIB), pin=True)
        store.put_many(keys := [str(n) for n in range(20)], [bytes(MIB)] * len(keys))
        store.put("last", bytes(MIB))
        assert store.get("pinned") == bytes(MIB)
        (shard,) = (each for each in store.describe()["shards"] if each["lender"] == "a")
        with paused(pool, "b"):
            text = cli.output("metrics", "--once")
    assert samples(text)["stores"] == {"": 1}
    found = samples(text, "softub_store_")
    assert found.pop("shards") == {"ready chat": 1, "silent chat": 1}
    expected = {f"{name}_bytes": shard[name] for name in ("size", "capacity", "used", "pinned")}
    expected |= {f"{name}_total": shard[name] for name in ("hits", "stored", "evicted")}
    expected["objects"] = shard["objects"]
    assert found == {name: {"a chat": value} for name, value in expected.items()}
    assert expected["pinned_bytes"] >= MIB
    assert expected["evicted_total"] > 0


def test_stores_past_the_limit_are_only_counted(pool, monkeypatch):
    monkeypatch.setattr(_stores, "MAX_STORES", 2)
    pool.lend("16MiB", "a")
    for name in "zyx":
        Store(name, pool, size="4MiB").close()
    (_, _, count), *series = _stores.store_series(pool)
    assert count == {"stores": 3}
    assert {labels["store"] for _, labels, _ in series} == {"x", "y"}


def test_a_pool_that_cannot_be_read_is_down_and_says_why(cli, tmp_path):
    (damaged := tmp_path / "damaged.db").write_text("not a database" * 99)
    process = cli.start("metrics", "--once", "--store", damaged)
    text, errors = process.communicate()
    assert (process.returncode, samples(text)) == (0, {"up": {"": 0}})
    assert "damaged.db" in errors


def test_a_scrape_does_not_wait_for_a_silent_directory(pool, monkeypatch):
    answer, describe = threading.Event(), Pool.describe
    monkeypatch.setattr(Pool, "describe", lambda pool: answer.wait() and describe(pool))
    watcher = PoolWatcher(None, None)
    with monkeypatch.context() as patch:
        patch.setattr(_pools, "_TIMEOUT", 0.05)
        assert watcher.series() == [("pool", {"pool": "default"}, {"up": 0})]
    answer.set()
    assert ("pool", {"pool": "default"}, {"up": 1}) in watcher.series()
    watcher._pool.close()


def test_tenants_past_the_limit_share_one_series(pool, monkeypatch):
    monkeypatch.setattr(_pools, "MAX_TENANTS", 1)
    pool.lend("8MiB")
    for tenant, size in (("a", 1), ("b", 4), ("c", 2)):
        with Pool(tenant=tenant) as theirs:
            theirs.alloc(size * MIB, tenant)
    series = _pools._series(pool.describe(), {})
    used = {labels["tenant"]: values for subject, labels, values in series if "tenant" in labels}
    assert used == {"b": {"used_bytes": 4 * MIB}, "(others)": {"used_bytes": 3 * MIB}}
