"""Hosts with jumbo frames, and a narrow link between their routers."""

import pytest
from support import namespaces
from support.ends import SIZE, await_streaming, doctor_for, open_on
from support.homes import pattern
from support.processes import wait_until

import softub

# Whether it is IPv6, and the link's MTU. The least is each family's own.
PATHS = {"ipv4-1400": (False, 1400), "ipv4-576": (False, 576), "ipv6-1280": (True, 1280)}

pytestmark = pytest.mark.slow


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture(params=["udp", "tcp"])
def carrier(request):
    return request.param


@pytest.fixture
def network(path):
    with namespaces.routed_hosts(ipv6=PATHS[path][0]) as network:
        yield network


@pytest.fixture(params=["icmp", "no-icmp"])
def narrow(request, network, path):
    hosts, routers = network
    for host in hosts if request.param == "no-icmp" else ():
        host.filter("icmp type destination-unreachable drop; icmpv6 type packet-too-big drop")

    def narrow():
        for router in routers:
            router.run(f"ip link set middle mtu {PATHS[path][1]}")

    return narrow


@pytest.fixture
def ends(network, spawn, key, carrier):
    far, near = network[0]
    return open_on(far, spawn, key=key), open_on(near, spawn, key=key, tcp=carrier == "tcp")


def test_a_path_that_is_narrow_from_the_start(narrow, ends, carrier):
    home, client = ends
    narrow()
    assert client.exchange(home.grant(), 1)
    assert home.peek() == pattern(SIZE, 1)
    if carrier == "tcp":
        await_streaming(client, home)


@pytest.mark.parametrize("method", ["put", "get"])
def test_a_path_that_narrows_in_mid_transfer(network, narrow, ends, carrier, method):
    (home, client), (_, routers) = ends, network
    if carrier == "tcp":
        await_streaming(client, home)
    home.poke(bytes(pattern(SIZE, 1 if method == "get" else 2)))
    for router in routers:
        # At this rate the transfer would take 17 s.
        router.run("tc qdisc add dev middle root tbf rate 2mbit burst 20k limit 8m")
    routers[0].filter("meta length > 1000 counter")
    client.start(method, home.grant(), 1)
    wait_until(lambda: routers[0].dropped() > 3)
    narrow()
    for router in routers:
        router.run("tc qdisc delete dev middle root")
    assert client.process.result() is not False
    assert home.peek() == pattern(SIZE, 1)
    if carrier == "tcp":
        await_streaming(client, home)


@pytest.mark.parametrize(("end", "method"), [(0, "put"), (1, "get")])
def test_a_path_that_loses_fragments_is_named(spawn, cli, key, end, method):
    with namespaces.routed_hosts() as (hosts, routers):
        for router in routers:
            router.run("ip link set middle mtu 1000")
        home = open_on(hosts[0], spawn, key=key)
        client = open_on(hosts[1], spawn, key=key, timeout=2, tcp=False)
        doctor = doctor_for(cli, hosts[1], client, home, key)
        assert doctor("mtu") == []
        hosts[end].filter("ip frag-off & 0x3fff != 0 drop")
        with pytest.raises(softub.PeerLost, match="the path's MTU"):
            getattr(client, method)(home.grant(), 1)
        (finding,) = doctor("mtu")
        assert finding.startswith("fault: short packets get through, but long ones are lost")
