"""One fabric in three parts, with network namespaces as hosts and a real etcd."""

import os
import signal
import zlib
from contextlib import ExitStack

import pytest
from support import namespaces
from support.etcd import Etcd
from support.homes import pattern
from support.live import PAUSE, Load, addresses, has_ended, pause
from support.managed import reachable
from support.processes import Process, wait_until
from support.topologies import parse

import softub
import softub.fabric

pytestmark = pytest.mark.slow

# Any two parts are joined without the third.
TOPOLOGY = """
shape = "clos:hosts=3,leaves=3,spines=2"
[parts.a]
address = "192.0.2.1:4800"
nodes = ["host0", "leaf0", "spine0"]
[parts.b]
address = "192.0.2.2:4800"
nodes = ["host1", "leaf1", "spine1"]
[parts.c]
address = "192.0.2.3:4800"
nodes = ["host2", "leaf2"]
"""
SIZE = 8 << 20


class Site:
    """A part, and a device named after it. Other methods are the Fabric's."""

    def __init__(self, part, url, topology):
        self.fabric = softub.fabric.start(parse(topology), part=part, etcd=url, trusted=True)
        self._part = part

    def __getattr__(self, name):
        return getattr(self.fabric, name)

    def lend(self):
        self.device = self.fabric.open(f"host{'abc'.index(self._part)}", name=self._part)
        self.segment = self.device.alloc(SIZE)
        ticket = self.segment.grant()
        self.fabric.publish(self.device, self._part, ticket)
        return str(ticket)

    def write(self, part, seed):
        remote, data = self._remote(part), pattern(SIZE, seed)
        remote.write(data)
        assert remote.read(SIZE) == data

    def checksum(self):
        return zlib.crc32(self.segment.buffer)

    def begin_load(self, part):
        self._load = Load(self._remote(part))

    def end_load(self):
        return self._load.finish()

    def try_open(self, node):
        self.fabric.open(node).close()

    def _remote(self, part):
        return self.device.import_segment(self.fabric.fetch(self.device, part))


class Cluster:
    def __init__(self, stack, folder):
        hub, *hosts = stack.enter_context(namespaces.bridged_hosts(3, mtu=1500))
        self.hosts = dict(zip("abc", hosts, strict=True))
        self.etcd = stack.enter_context(Etcd(folder, hub))
        self._stack = stack

    def start(self, part, topology=TOPOLOGY):
        process = self.hosts[part].adopt(self._stack.enter_context(Process()))
        site = process.make(Site, part, self.etcd.url, topology)
        self._stack.callback(site.close)
        return site

    def start_all(self):
        sites = [self.start(part) for part in "abc"]
        for site in sites:
            site.lend()
        return sites


@pytest.fixture
def cluster(tmp_path):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path)


def assert_writes(user, home, part, seed):
    user.write(part, seed)
    assert home.checksum() == zlib.crc32(pattern(SIZE, seed))


def test_parts_start_in_any_order_and_each_commands_the_whole(cluster, tmp_path):
    c = cluster.start("c")
    tickets = [c.lend()]
    assert reachable(c) == {"host2", "leaf2"}
    with pytest.raises(softub.InvalidSetting, match=r"'c' of .* runs another topology"):
        cluster.start("a", TOPOLOGY.replace("spines=2", "spines=2,mtu=1024"))
    a, b = cluster.start("a"), cluster.start("b")
    tickets += [a.lend(), b.lend()]
    assert len(reachable(a)) == 8
    assert (b.describe()["ubfm"]["part"], b.describe()["part"]) == ("c", "b")
    with pytest.raises(softub.InvalidSetting, match=r"in the part 'c'.* here are host0$"):
        a.try_open("host2")
    assert_writes(a, b, "b", 1)
    assert_writes(b, c, "c", 2)
    assert a.counters("host2")["bytes_received"] > SIZE

    # These cut the leader's part off, and neither cable has an end where it is pulled.
    b.link_down("leaf2", "spine0")
    a.link_down("leaf2", "spine1")
    a.settle()
    assert reachable(a) == {"host2", "leaf2"}
    b.link_up("leaf2", "spine0")
    b.settle()
    before = b.counters("spine0")["bytes_sent"]
    assert_writes(b, c, "c", 3)
    assert b.counters("spine0")["bytes_sent"] - before > 2 * SIZE

    on_disk = b"".join(log.read_bytes() for log in tmp_path.glob("etcd/member/wal/*.wal"))
    assert b'"op":"publish"' in on_disk
    assert not any(ticket.encode() in on_disk for ticket in tickets)


def test_traffic_outlasts_a_pause_of_the_leaders_part(cluster):
    a, b = cluster.start("a"), cluster.start("b")
    a.lend(), b.lend()
    b.begin_load("a")
    pause(a.describe()["pid"], max(PAUSE, 6))  # its lease in the store lasts 4 s
    assert b.end_load() > 0
    assert_writes(b, a, "a", 1)


def test_a_trunk_that_loses_datagrams_loses_no_packet(cluster):
    a, b = cluster.start("a"), cluster.start("b")
    for part in "ab":
        cluster.hosts[part].drop_udp(1)
    a.lend(), b.lend()
    assert_writes(a, b, "b", 1)
    assert min(cluster.hosts[part].dropped() for part in "ab") > 0
    counters = [b.counters(node) for node in ("leaf0", "leaf1", "spine0", "spine1")]
    assert sum(node["link_retries"] for node in counters) > 0
    assert sum(node["link_downs"] + node["dropped"] for node in counters) == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_successor_takes_over_from_the_leading_ubfm(cluster, number):
    a, b, c = cluster.start_all()
    before = c.describe()
    a.begin_load("c")
    os.kill(before["ubfm"]["pid"], number)
    c.try_open("host2")
    if number == signal.SIGSTOP:
        os.kill(before["ubfm"]["pid"], signal.SIGCONT)
    wait_until(lambda: has_ended(before["ubfm"]["pid"]))
    a.settle()
    assert a.end_load() > 0
    after = a.describe()
    assert after["ubfm"]["term"] > before["ubfm"]["term"]
    assert addresses(after) == addresses(before)
    assert_writes(b, a, "a", 1)


def test_the_rest_outlive_the_leading_part_and_it_rejoins(cluster):
    a, b, c = cluster.start_all()
    c.link_down("leaf0", "spine0")
    c.settle()
    before = a.describe()
    assert before["ubfm"]["part"] == "a"
    b.begin_load("c")
    for pid in (before["pid"], before["ubfm"]["pid"]):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: "host0" not in reachable(c))
    c.try_open("host2")
    assert b.end_load() > 0
    with pytest.raises(softub.PathUnavailable, match="its part, 'a', is not running"):
        b.counters("host0")

    a = cluster.start("a")
    a.lend()
    after = a.describe()
    assert after["ubfm"]["part"] != "a"
    assert addresses(after) == addresses(before)
    assert [(k["a"], k["b"]) for k in after["links"] if k["up"] and k["a"] == "leaf0"] == [
        ("leaf0", "spine1")
    ]
    assert_writes(a, c, "c", 1)
    assert_writes(b, a, "a", 2)


def test_traffic_outlives_etcd_and_management_returns_with_it(cluster):
    a, b = cluster.start("a"), cluster.start("b")
    a.lend(), b.lend()
    before = b.describe()
    a.begin_load("b")
    cluster.etcd.kill()
    wait_until(lambda: has_ended(before["ubfm"]["pid"]))
    with pytest.raises(softub.Error, match="etcd"):
        b.link_down("leaf0", "spine0")
    with pytest.raises(softub.Error, match="etcd"):
        cluster.start("c")
    cluster.etcd.start()
    b.try_open("host1")
    b.settle()
    assert a.end_load() > 0
    assert addresses(b.describe()) == addresses(before)
