"""A pool, a fabric and an engine on each kind of store, and on an etcd that has a bad day."""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import keepers
from support.engines import Peer, cause
from support.etcd import Etcd, free_ports, three_members
from support.homes import pattern
from support.managed import assert_bytes_move
from support.pools import MIB, lenders
from support.processes import run_script, wait_until
from support.stores import started
from support.topologies import TWO_PARTS, parse

import softub
import softub.fabric
from softub.memory import Pool
from softub.transfer import TransferEngine

pytestmark = pytest.mark.slow

DATA = bytes(pattern(3 * MIB, 1))
COMMAND = "import sys; from softub.cli import main; sys.exit(main())"


@pytest.fixture
def stack(pool_apart, monkeypatch):
    monkeypatch.delenv("SOFTUB_POOL_STORE")
    with ExitStack() as stack:
        yield stack


class Deployment:
    """A fabric of two parts, a pool on it that holds DATA, and two engines."""

    def __init__(self, stack, url):
        self._stack, self.url = stack, url
        ports = iter(free_ports(2))
        topology = parse(
            re.sub(r"192.0.2.\d:4800", lambda _: f"127.0.0.1:{next(ports)}", TWO_PARTS)
        )
        self.name = f"pod{free_ports(1)[0]}"
        self.parts = [
            stack.enter_context(
                softub.fabric.start(topology, name=f"{self.name}@{part}", part=part, etcd=url)
            )
            for part in "ab"
        ]
        stack.callback(keepers.end_all)
        self.pools = [stack.enter_context(Pool(device)) for device in self.open_devices()]
        for pool in self.pools:
            pool.lend("8MiB")
        self.region = self.pools[0].alloc(len(DATA), "kept", copies=2)
        self.region.write(DATA)
        self.engines = [self.engine(n) for n in range(2)]

    def open_devices(self):
        return [part.open(f"host{n}") for n, part in enumerate(self.parts)]

    def engine(self, number):
        return self._stack.enter_context(Peer(host=f"127.0.0.1:{number}", server=self.url))

    def assert_reads(self):
        assert self.region.read(len(DATA)) == DATA
        with self.pools[1].open("kept") as region:
            assert region.read(len(DATA)) == DATA
        ours, theirs = self.engines
        ours.scramble()
        assert ours.write(theirs.where()) == 0
        assert theirs.bytes() == ours.bytes()

    def assert_carries_on(self):
        self.assert_reads()
        with self.pools[1].alloc("2MiB", copies=2) as fresh:
            fresh.write(DATA[:MIB])
            assert fresh.read(2 * MIB) == DATA[:MIB] + bytes(MIB)
        assert_bytes_move(*self.open_devices())
        with self.engine(2) as late:
            assert late.write(self.engines[0].where()) == 0
        found = self.pools[0].describe()
        assert [(r["name"], r["state"]) for r in found["regions"]] == [("kept", "ready")]
        assert [each["state"] for each in found["lenders"]] == ["lending"] * 2


@pytest.mark.parametrize("kind", ["sqlite", "etcd", "secure-etcd", "redis", "secure-redis"])
def test_all_three_share_one_url_and_show_no_password(stack, tmp_path, kind):
    url = stack.enter_context(started(kind, tmp_path))
    deployment = Deployment(stack, url)
    deployment.assert_carries_on()

    pool, part = deployment.pools[0], deployment.parts[0]
    assert pool.describe()["store"] == re.sub(r"softub:.*@|\?cacert.*", "", url)
    pids = [each["pid"] for each in (*lenders(pool).values(), part.describe())]
    pids.append(part.describe()["ubfm"]["pid"])
    shown = [Path(f"/proc/{pid}/cmdline").read_text() for pid in pids]
    shown += [repr(pool._site), repr(part._backend.plan), json.dumps(part.describe())]
    if kind.startswith("secure"):
        place = {"SOFTUB_FABRIC": f"{deployment.name}@a", "SOFTUB_NODE": "host0"}
        for words in (["pool", "list"], ["pool", "list", f"--store={url}"], ["fabric", "show"]):
            done = run_script(COMMAND, *words, env=place)
            assert "host1" in done.stdout, done.stderr
            shown += [done.stdout, done.stderr]
    assert not [text for text in shown if "sesame" in text]


@pytest.mark.parametrize("failure", [Etcd.kill, Etcd.stop])
def test_all_three_carry_on_when_etcd_loses_its_leader(stack, tmp_path, failure):
    leader, *others = members = stack.enter_context(three_members(tmp_path))
    deployment = Deployment(stack, "etcd://" + ",".join(m.url[7:] for m in members))
    assert leader.leads()
    failure(leader)
    deployment.assert_carries_on()
    assert any(member.leads() for member in others)

    # One that was stopped now finds every request that was given up on.
    leader.resume() if failure is Etcd.stop else leader.start()
    wait_until(leader.serves)
    deployment.assert_carries_on()


def test_a_full_etcd_is_read_and_says_why_it_is_not_written(stack, tmp_path, caplog):
    etcd = stack.enter_context(Etcd(tmp_path, options=["--quota-backend-bytes=4000000"]))
    deployment = Deployment(stack, etcd.url)
    etcd.fill()

    deployment.assert_reads()
    assert len(deployment.parts[0].describe()["endpoints"]) == 4
    with pytest.raises(softub.Error, match=r"quota is full.*alarm disarm"):
        deployment.pools[0].alloc(1)
    with pytest.raises(softub.Error, match="quota is full"):
        deployment.parts[0].link_down("leaf1", "spine0")
    assert TransferEngine().initialize("127.0.0.1:3", etcd.url, "tcp", "") == -1
    assert "quota is full" in cause(caplog)

    etcd.empty()
    deployment.parts[0].link_up("leaf1", "spine0")
    deployment.parts[0].settle()
    deployment.assert_carries_on()


def test_every_url_of_a_cluster_finds_the_same_lender(stack, tmp_path):
    etcd = stack.enter_context(Etcd(tmp_path))
    stack.callback(keepers.end_all)
    where, down = etcd.url[7:], f"127.0.0.1:{free_ports(1)[0]}"
    spellings = [etcd.url, where, f"etcd://{down};{where}", f"http://me:sesame@{where}/"]
    found = set()
    for size, url in enumerate(spellings, 1):
        with Pool(store=url) as pool:
            pool.lend(size * MIB, "one")
            (lender,) = pool.describe()["lenders"]
            assert lender["size"] == size * MIB
            found.add(lender["pid"])
    assert len(found) == len(keepers.names()) == 1
