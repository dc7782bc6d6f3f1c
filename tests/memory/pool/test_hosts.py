"""Pools on managed fabrics, and across network namespaces with a real etcd."""

from contextlib import ExitStack

import pytest
from support import keepers
from support.etcd import Etcd
from support.homes import pattern
from support.pools import MIB, Borrower, listing
from support.processes import Process, wait_until
from support.topologies import TWO_PARTS, parse

import softub
import softub.fabric
from softub._coord import _keeper
from softub.memory import Pool, PoolExhausted

pytestmark = pytest.mark.slow

DATA = bytes(pattern(3 * MIB, 1))


def test_the_fewest_hops_win_on_a_managed_fabric():
    with softub.fabric.start("clos:hosts=4,leaves=2,spines=2") as fabric, ExitStack() as stack:
        pools = [stack.enter_context(Pool(fabric.open(f"host{n}"))) for n in range(4)]
        for pool, size in ((pools[0], 1), (pools[1], 2), (pools[3], 8)):
            pool.lend(size * MIB)
        pool = pools[0]
        region = pool.alloc("2MiB")
        assert listing(pool, region.id)["lenders"] == {"host0": MIB, "host1": MIB}
        assert listing(pool, pools[2].alloc("1MiB").id)["lenders"] == {"host3": MIB}

        window = region.map()
        window.buffer[:] = DATA[: 2 * MIB]
        pool.drain("host1")
        assert listing(pool, region.id)["lenders"] == {"host0": MIB, "host3": MIB}
        window.flush()
        assert region.read(2 * MIB) == DATA[: 2 * MIB]

        with Pool(fabric.open("host0", partition="other")) as apart, pytest.raises(PoolExhausted):
            apart.alloc(1)
    wait_until(lambda: not keepers.names())


def test_copies_stay_on_different_nodes():
    with softub.fabric.start("star:hosts=2") as fabric, ExitStack() as stack:
        near, far = (stack.enter_context(Pool(fabric.open(f"host{n}"))) for n in range(2))
        near.lend("8MiB", "a")
        near.lend("7MiB", "b")
        far.lend("3MiB", "c")
        region = near.alloc(2 * MIB, "spare", copies=2)
        region.write(DATA[: 2 * MIB])
        assert region.copies == 2
        assert listing(near, "spare")["lenders"] == {"a": 2 * MIB, "c": 2 * MIB}

        far.lend("2MiB", "d")
        near.drain("c")
        assert listing(near, "spare")["lenders"] == {"a": 2 * MIB, "d": 2 * MIB}
        assert region.read(2 * MIB) == DATA[: 2 * MIB]
    wait_until(lambda: not keepers.names())


def test_a_lender_that_loses_its_fabric_says_so_in_its_log(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTUB_LOG_DIR", str(tmp_path / "logs"))
    with softub.fabric.start("star:hosts=2") as fabric, Pool(fabric.open("host1")) as pool:
        pool.lend("1MiB")
    wait_until(lambda: not keepers.names())
    (log,) = (tmp_path / "logs").iterdir()
    assert "the lender 'host1' has lost its fabric" in log.read_text()


def test_a_lender_starts_however_many_cables_its_fabric_has(monkeypatch):
    # So that 64 cables stand for the thousands that would fill a message to its keeper.
    monkeypatch.setattr(_keeper, "KEEPER", _keeper.KEEPER._replace(max_request=1000))
    with (
        softub.fabric.start("clos:hosts=2,leaves=2,spines=4,uplinks=8") as fabric,
        Pool(fabric.open("host0")) as near,
        Pool(fabric.open("host1")) as far,
    ):
        near.lend("1MiB")
        assert listing(far, far.alloc(1).id)["lenders"] == {"host0": 1}
    wait_until(lambda: not keepers.names())


@pytest.fixture
def etcd(hosts, tmp_path, monkeypatch):
    monkeypatch.delenv("SOFTUB_POOL_STORE")
    with Etcd(tmp_path, hosts[0]) as server, ExitStack() as stack:
        for host in hosts:
            stack.callback(host.adopt(stack.enter_context(Process())).call, keepers.end_all)
        yield server


def where(borrower):
    (region,) = borrower.on_pool("describe")["regions"]
    return {name: nbytes // MIB for name, nbytes in region["lenders"].items()}


def test_two_hosts_share_a_pool_through_etcd(hosts, etcd, spawn):
    def join(host, **options):
        device = {"address": host.address, "trusted": True, "timeout": 1}
        return host.adopt(spawn()).make(Borrower, device, store=etcd.url, **options)

    left, right = join(hosts[0]), join(hosts[1])
    left.on_pool("lend", "2MiB", "left")
    right.on_pool("lend", "8MiB", "right")
    with pytest.raises(softub.InvalidSetting, match="has that name"):
        left.on_pool("lend", "1MiB", "right")

    left.alloc("3MiB", "shared")
    assert where(right) == {"left": 2, "right": 1}
    assert left.map() == "paged"
    left.store(DATA)
    left.flush()
    right.open("shared")
    assert right.read(3 * MIB) == DATA

    etcd.kill()
    right.write(b"no etcd")
    assert left.read(7) == b"no etcd"
    with pytest.raises(softub.Error, match=r"etcd.*connection refused"):
        left.on_pool("delete", "shared")
    etcd.start()

    left.store(b"unflushed", MIB)
    right.on_pool("drain", "left")
    assert where(left) == {"right": 3}
    left.flush()
    assert right.read(9, MIB) == b"unflushed"
    right.on_pool("delete", "shared")

    # Its pid means nothing on the lender's host, but its port refuses.
    doomed = join(hosts[0], lease=3600)
    doomed.alloc("8MiB")
    doomed.process.kill()
    wait_until(lambda: not right.on_pool("describe")["regions"])

    # A borrower on loopback keeps its memory on the host, and a shared window follows it off.
    right.alloc("3MiB", "pinned")
    assert right.map() == "shared"
    right.store(DATA)
    local = hosts[1].adopt(spawn()).make(Borrower, store=etcd.url)
    local.open("pinned")
    left.on_pool("lend", "4MiB", "left")
    with pytest.raises(softub.Timeout):
        right.on_pool("drain", "right", timeout=0)
    wait_until(lambda: "on loopback" in str(right.on_pool("describe")["lenders"]))
    right.store(b"moved")
    assert local.read(5) == b"moved"
    local.close()
    right.on_pool("drain", "right")
    right.store(b"after", 5)
    assert right.read(3 * MIB) == b"movedafter" + DATA[10:]


class Part(Borrower):
    def __init__(self, part, node, url):
        self.fabric = softub.fabric.start(parse(TWO_PARTS), part=part, etcd=url, trusted=True)
        super().__init__({"fabric": self.fabric.name, "node": node})

    def leave(self):
        self.pool.close()
        self.fabric.close()


def test_a_fabric_across_hosts_gives_the_pool_its_etcd(hosts, etcd, spawn):
    with ExitStack() as stack:
        parts = []
        for n, host in enumerate(hosts):
            parts.append(host.adopt(spawn()).make(Part, "ab"[n], f"host{n}", etcd.url))
            stack.callback(parts[-1].leave)
        left, right = parts
        right.on_pool("lend", "4MiB")
        left.alloc("3MiB", "shared")
        left.write(DATA)
        assert left.on_pool("describe")["store"] == etcd.url
        right.open("shared")
        assert right.read(3 * MIB) == DATA


@pytest.mark.parametrize("on_loopback", ["lender", "borrower"])
def test_room_that_loopback_puts_out_of_reach_is_named(hosts, spawn, on_loopback):
    def join(host, role):
        device = {} if role == on_loopback else {"address": host.address, "trusted": True}
        return host.adopt(spawn()).make(Borrower, device)

    lender, borrower = map(join, hosts, ["lender", "borrower"])
    lender.on_pool("lend", "1MiB", "a")
    try:
        with pytest.raises(PoolExhausted, match=r"'a' on \S+ has room, but .* listens on loopback"):
            borrower.alloc(1)
    finally:
        lender.on_pool("drain", "a")
