"""Clients behind source NAT, as on Docker's bridge."""

import time

import pytest
from support import engines, namespaces
from support.ends import SIZE, await_streaming, open_on
from support.homes import pattern
from support.keys import KeyFile
from support.pools import Borrower
from support.processes import wait_until

import softub


@pytest.fixture
def network():
    with namespaces.translated_hosts(2) as hosts:
        yield hosts


def test_bulk_data_takes_the_stream(network, spawn, trust):
    outside, _, inside = network
    home = open_on(outside, spawn, **trust)
    for client in [open_on(host, spawn, **trust) for host in inside]:
        await_streaming(client, home)
    assert home.counters()["streams_opened"] == 2


def test_clients_with_one_private_address_and_the_way_back(network, spawn, trust):
    outside, _, inside = network
    home = open_on(outside, spawn, **trust)
    clients = [open_on(host, spawn, **trust) for host in inside]
    assert clients[0].address() == clients[1].address()
    for seed, client in enumerate(clients):
        assert client.exchange(home.grant(), seed)
        assert home.peek() == pattern(SIZE, seed)
        # Its answer comes on a channel that the Home opens.
        assert client.ping(home.grant().eid)
    for seed, client in enumerate(clients, 10):
        assert home.exchange(client.grant(), seed)
    assert [client.peek() for client in clients] == [pattern(SIZE, 10), pattern(SIZE, 11)]
    assert home.counters()["icrc_errors"] == 0

    ticket = clients[0].grant()
    clients[0].process.kill()
    with pytest.raises(softub.PeerLost, match=r"nothing listens|exited"):
        home.exchange(ticket, 0)


def test_a_home_recalls_pages_from_windows_behind_nat(network, spawn, trust):
    outside, _, inside = network
    home = open_on(outside, spawn, **trust)
    first, second = (open_on(host, spawn, **trust) for host in inside)
    first.map(home.grant())
    second.map(home.grant())
    for value in range(1, 6):
        first.store(value)
        assert second.load() == value
        first, second = second, first


def test_a_wrong_or_missing_key_is_still_named(network, spawn, tmp_path):
    outside, _, inside = network
    home = open_on(outside, spawn, key=str(KeyFile(tmp_path / "right")))
    wrong = open_on(inside[0], spawn, key=str(KeyFile(tmp_path / "wrong")))
    keyless = open_on(inside[1], spawn, trusted=True)
    for client in wrong, keyless:
        with pytest.raises(softub.KeyMismatch):
            client.exchange(home.grant(), 0)


@pytest.mark.slow
def test_the_way_back_outlasts_the_routers_memory(network, spawn, trust):
    outside, (router, _), (inside, _) = network
    for name in ("udp_timeout", "udp_timeout_stream"):
        router.run(f"sysctl -w net.netfilter.nf_conntrack_{name}=20")
    home, client = open_on(outside, spawn, **trust), open_on(inside, spawn, **trust)
    assert client.exchange(home.grant(), 1)
    time.sleep(23)
    assert home.exchange(client.grant(), 2)
    assert client.peek() == pattern(SIZE, 2)


@pytest.mark.slow
def test_a_client_carries_on_when_the_router_gives_it_another_address(network, spawn, trust):
    outside, (router, _), (inside, _) = network
    home, client = open_on(outside, spawn, **trust), open_on(inside, spawn, **trust)
    assert client.exchange(home.grant(), 1)
    # Masquerading forgets the flows of an address that goes.
    router.run("ip -4 address flush dev eth0")
    router.run("ip address add 192.0.2.77/24 dev eth0")

    def works():
        try:
            return client.exchange(home.grant(), 2)
        except softub.PeerLost:  # its channel was from the old address
            return False

    wait_until(works)
    assert home.peek() == pattern(SIZE, 2)
    await_streaming(client, home)


@pytest.mark.slow
def test_a_pool_serves_clients_behind_nat(network, spawn, trust, may_lend):
    outside, _, inside = network
    may_lend(outside)
    lender, first, second = (
        host.adopt(spawn()).make(Borrower, {"address": "0.0.0.0", **trust})
        for host in (outside, *inside)
    )
    lender.on_pool("lend", "8MiB", "old")
    first.alloc(SIZE, "shared")
    first.write(data := bytes(pattern(SIZE)))
    second.open("shared")
    second.map()
    second.store(b"stored")
    lender.on_pool("lend", "8MiB", "new")
    first.on_pool("drain", "old")
    assert first.read(SIZE) == b"stored" + data[6:]


@pytest.mark.slow
def test_a_lender_behind_nat_is_named(network, spawn, key, may_lend):
    outside, _, (inside, _) = network
    may_lend(inside)
    borrower, lender = (
        host.adopt(spawn()).make(Borrower, {"address": "0.0.0.0", "key": key, "timeout": 1})
        for host in (outside, inside)
    )
    lender.on_pool("lend", "8MiB")
    with pytest.raises(softub.Error, match="NAT"):
        borrower.alloc(SIZE)


def test_an_engine_behind_nat_calls_and_cannot_be_called(network, spawn, trust):
    outside, _, (inside, _) = network
    far, near = (
        host.adopt(spawn()).make(engines.Peer, SIZE, host=host.address, timeout=2, **trust)
        for host in (outside, inside)
    )
    engines.assert_transfers(near, far)
    assert "Network is unreachable" in far.why_not(near.where())
