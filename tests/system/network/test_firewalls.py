"""Firewalls that admit only the ports of docs/guides/network.md, or only UDP, or only TCP."""

from contextlib import ExitStack

import pytest
from support import engines
from support.ends import SIZE, await_streaming, doctor_for, open_on
from support.etcd import Etcd
from support.homes import pattern
from support.pools import Borrower
from support.processes import wait_until

import softub

pytestmark = pytest.mark.slow

PORTS, RPC_PORTS = "4800-4899", "15000-15001"


@pytest.fixture(params=["ipv4", "ipv6"])
def pair(request, hosts, key, monkeypatch):
    for host in hosts if request.param == "ipv6" else ():
        host.use_only_ipv6()
    monkeypatch.setenv("SOFTUB_PORTS", PORTS)
    monkeypatch.setenv("SOFTUB_KEY", key)
    return hosts


def test_a_pool_needs_only_the_documented_ports(pair, may_lend, spawn, tmp_path):
    data = bytes(pattern(SIZE))
    with Etcd(tmp_path, pair[0]) as etcd:
        for host in pair:
            host.admit_only(PORTS, etcd.url.rpartition(":")[2])
            may_lend(host)
        left, right = (
            host.adopt(spawn()).make(Borrower, {"address": host.address}, store=etcd.url)
            for host in pair
        )
        right.on_pool("lend", "8MiB", "right")
        left.alloc(SIZE, "shared")
        wait_until(lambda: left.write(data) or left.counters()["bytes_streamed"])
        right.open("shared")
        assert right.read(SIZE) == data

        assert left.map() == "paged"
        left.store(b"stored")
        assert right.read(6) == b"stored"
        left.on_pool("lend", "8MiB", "left")
        left.on_pool("drain", "right")
        assert right.read(SIZE) == b"stored" + data[6:]
        assert [host.dropped() for host in pair] == [0, 0]


@pytest.mark.parametrize(("server", "ports"), [("P2PHANDSHAKE", RPC_PORTS), ("etcd", PORTS)])
def test_engines_need_only_the_documented_ports(pair, spawn, tmp_path, monkeypatch, server, ports):
    if ports == RPC_PORTS:
        for end, port in zip(("MIN", "MAX"), ports.split("-"), strict=True):
            monkeypatch.setenv(f"MC_{end}_RPC_PORT", port)
    with ExitStack() as stack:
        others = []
        if server == "etcd":
            server = stack.enter_context(Etcd(tmp_path, pair[0])).url.replace("http", "etcd")
            others.append(server.rpartition(":")[2])
        for host in pair:
            host.admit_only(ports, *others)
        left, right = (start_engine(host, spawn, server=server) for host in pair)
        engines.assert_transfers(left, right)
        engines.assert_transfers(right, left)
        assert [host.dropped() for host in pair] == [0, 0]


def start_engine(host, spawn, **options):
    name = f"[{host.address}]" if ":" in host.address else host.address
    return host.adopt(spawn()).make(engines.Peer, SIZE, host=name, **options)


@pytest.fixture
def ends(pair, spawn, cli, key):
    """A Home, its client, and the doctor on the client's host."""
    home, client = open_on(pair[0], spawn), open_on(pair[1], spawn, timeout=2)
    return home, client, doctor_for(cli, pair[1], client, home, key)


def test_the_doctor_blames_no_firewall_that_is_right(pair, ends):
    home, client, doctor = ends
    for host in pair:
        host.admit_only(PORTS)
    await_streaming(client, home)
    assert doctor("firewall") == []
    with home.process.stopped():
        assert doctor("firewall") == []


@pytest.mark.parametrize("verdict", ["drop", "reject"])
def test_with_only_udp_transfers_work_and_the_doctor_notes_it(pair, ends, verdict):
    home, client, doctor = ends
    pair[0].filter(f"meta l4proto tcp {verdict}")
    assert client.exchange(home.grant(), 1)
    assert home.peek() == pattern(SIZE, 1)
    wait_until(lambda: client.counters()["streams_failed"])
    of_peer, of_client = doctor("firewall")
    assert of_peer.startswith("note: UDP gets through, but TCP port 4800 does not")
    assert "to its peers did not open" in of_client


@pytest.mark.parametrize("verdict", ["drop", "reject"])
def test_with_only_tcp_the_error_and_the_doctor_name_the_firewall(pair, ends, verdict):
    home, client, doctor = ends
    pair[0].filter(f"meta l4proto udp {verdict}")
    with pytest.raises(softub.PeerLost, match=r"a firewall .* admit UDP and TCP port 4800"):
        client.exchange(home.grant(), 1)
    (finding,) = doctor("firewall")
    assert finding.startswith(f"fault: It answers on TCP, so a firewall {verdict}s UDP")
    assert "admit UDP port 4800" in finding


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("udp drop", "its devices do not answer"),
        ("udp reject", "its devices do not answer"),
        ("tcp drop", "cannot connect to 192.0.2.1"),
        ("tcp reject", "nothing listens at 192.0.2.1"),
    ],
)
def test_an_engine_needs_both_and_says_what_it_cannot_reach(hosts, spawn, key, rule, cause):
    far, near = (start_engine(host, spawn, key=key, timeout=2) for host in hosts)
    hosts[0].filter(f"meta l4proto {rule}")
    assert cause in near.why_not(far.where())
