"""Where a device listens: its ports, and both families of address."""

import socket
from contextlib import ExitStack, closing

import pytest
from support.homes import Home, pattern
from support.keys import KeyFile

import softub
from softub._base import split_address, without_port
from softub._core import listen_tcp


@pytest.fixture
def alone(hosts, spawn):
    """A process on a host where no port is taken."""
    return hosts[0].adopt(spawn())


def fill_range(**settings):
    """The ports that devices get, with 4801 taken for TCP and 4802 for UDP; and the refusal."""
    with ExitStack() as stack:
        stack.enter_context(socket.create_server(("127.0.0.1", 4801)))
        stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", 4802))
        ports = []
        for _ in range(9):
            try:
                device = stack.enter_context(softub.open(**settings))
            except softub.InvalidSetting as error:
                return ports, str(error)
            ports.append(int(split_address(device.address)[1]))
    return ports, None


def test_a_range_gives_ports_that_are_free_for_udp_and_tcp(alone):
    ports, refusal = alone.call(fill_range, address="127.0.0.1:4800-4804")
    assert ports == [4800, 4803, 4804]
    assert "127.0.0.1, on a port from 4800 to 4804: Address already in use" in refusal


def test_the_variable_is_for_a_device_with_no_port_or_range(monkeypatch, hosts, spawn):
    monkeypatch.setenv("SOFTUB_PORTS", "4800-4803")
    alone = hosts[0].adopt(spawn())
    assert alone.call(fill_range)[0] == [4800, 4803]
    assert alone.call(fill_range, address="127.0.0.1")[0] == [4800, 4803]
    assert alone.call(fill_range, address="127.0.0.1:4900-4901")[0] == [4900, 4901]
    # A port that was given needs only its UDP half.
    ports, refusal = alone.call(fill_range, address="127.0.0.1:4801")
    assert ports == [4801]
    assert "listening on 127.0.0.1:4801: Address already in use" in refusal


def listen_until_refused():
    with closing(listen_tcp("127.0.0.1")) as first, closing(listen_tcp("127.0.0.1")) as second:
        with pytest.raises(softub.InvalidSetting, match="from 4800 to 4801: Address already"):
            listen_tcp("127.0.0.1")
        return {first.getsockname()[1], second.getsockname()[1]}


def test_the_variable_holds_for_tcp_listeners(monkeypatch, hosts, spawn):
    monkeypatch.setenv("SOFTUB_PORTS", "4800-4801")
    assert hosts[0].adopt(spawn()).call(listen_until_refused) == {4800, 4801}


@pytest.mark.parametrize("text", ["4800", "0-5", "9-8", "1-65536", "a-b", "1-2-3"])
def test_a_bad_range(monkeypatch, text):
    monkeypatch.setenv("SOFTUB_PORTS", text)
    with pytest.raises(softub.InvalidSetting, match=r"^SOFTUB_PORTS=.*LOW-HIGH"):
        softub.open()


def test_an_address_of_another_host_is_named(alone):
    with pytest.raises(softub.InvalidSetting, match=r"on 192\.0\.2\.9:4800: Cannot assign"):
        alone.make(Home, address="192.0.2.9:4800", trusted=True)


@pytest.mark.parametrize(
    ("text", "parts", "portless"),
    [
        ("host", ("host", ""), "host"),
        (" 192.0.2.1:80 ", ("192.0.2.1", "80"), "192.0.2.1"),
        ("192.0.2.1:80-90", ("192.0.2.1", "80-90"), "192.0.2.1:80-90"),
        ("2001:db8::1:80", ("2001:db8::1:80", ""), "2001:db8::1:80"),
        ("[::1]", ("::1", ""), "::1"),
        ("[::1]:80", ("::1", "80"), "::1"),
        ("host:80:mlx5_0", ("host", "80:mlx5_0"), "host"),
    ],
)
def test_splitting(text, parts, portless):
    assert (split_address(text), without_port(text)) == (parts, portless)


def exchange(ticket, **settings):
    """Write to a Home and read it back. Returns the path."""
    data = bytes(pattern(1 << 20))
    with softub.open(**settings) as device:
        remote = device.import_segment(ticket)
        remote.write(data)
        assert remote.read(len(data)) == data
        return remote.path


@pytest.mark.parametrize("path", ["direct", "wire"])
@pytest.mark.parametrize("address", ["::1", "[::1]", "[0:0::1]:4800-4801"])
def test_ipv6_loopback_needs_no_key(alone, address, path):
    home = alone.make(Home, address=address)
    assert home.address().startswith("[::1]:")
    assert alone.call(exchange, home.grant(), address=address, path=path) == path
    assert home.peek() == pattern(1 << 20)


@pytest.mark.parametrize("keyed", [False, True])
def test_two_hosts_with_only_ipv6(hosts, spawn, tmp_path, keyed):
    trust = {"key": str(KeyFile(tmp_path / "key"))} if keyed else {"trusted": True}
    for host in hosts:
        host.use_only_ipv6()
    there, here = (host.adopt(spawn()) for host in hosts)
    home = there.make(Home, address=f"[{hosts[0].address}]:4800", **trust)
    ticket = str(home.grant())
    assert ticket.startswith("softub-2-")
    assert here.call(exchange, ticket, address=hosts[1].address, **trust) == "wire"
    assert home.peek() == pattern(1 << 20)

    home.close()
    with pytest.raises(softub.PeerLost, match=r"\[2001:db8::1\]:4800.*nothing listens"):
        here.call(exchange, ticket, address=hosts[1].address, **trust)


def ping(eid, **settings):
    with softub.open(trusted=True, **settings) as device:
        return device.ping(eid) > 0


def test_an_eid_alone_needs_its_ipv6_host(hosts, spawn, monkeypatch):
    for host in hosts:
        host.use_only_ipv6()
    far, own = (host.address for host in hosts)
    eid = hosts[0].adopt(spawn()).make(Home, address=far, trusted=True).grant().eid
    here = hosts[1].adopt(spawn())
    with pytest.raises(softub.PathUnavailable, match=r"which IPv6 host.*SOFTUB_PEERS"):
        here.call(ping, eid, address=own)
    assert here.call(ping, f"{eid}%{far}", address=own)
    monkeypatch.setenv("SOFTUB_PEERS", f"2001:db8::99, [{far}]")
    assert hosts[1].adopt(spawn()).call(ping, eid, address=own)


def test_families_meet_only_on_the_direct_path(hosts, spawn, alone):
    home = alone.make(Home, address="::1")
    assert alone.call(exchange, home.grant()) == "direct"
    with pytest.raises(softub.PathUnavailable, match="same family"):
        alone.call(exchange, home.grant(), path="wire")

    hosts[1].use_only_ipv6()
    far = hosts[1].adopt(spawn()).make(Home, address=hosts[1].address, trusted=True)
    with pytest.raises(softub.PathUnavailable, match="same family"):
        alone.call(exchange, far.grant(), address=hosts[0].address, trusted=True)


@pytest.mark.parametrize(("wildcard", "ipv6"), [("0.0.0.0", False), ("[::]", False), ("::", True)])
def test_a_wildcard_gives_peers_an_address_that_they_reach(hosts, spawn, wildcard, ipv6):
    for host in hosts if ipv6 else ():
        host.use_only_ipv6()
    there, here = (host.adopt(spawn()) for host in hosts)
    home = there.make(Home, address=wildcard, trusted=True)
    assert split_address(home.address())[0] == hosts[0].address
    assert here.call(exchange, home.grant(), address=wildcard, trusted=True) == "wire"
    assert home.peek() == pattern(1 << 20)


def test_a_wildcard_prefers_the_default_route(hosts, alone):
    hosts[0].run("ip link add out type veth peer name back")
    hosts[0].run("ip address add 198.51.100.1/24 dev out")
    hosts[0].run("ip link set out up")
    hosts[0].run("ip link set back up")
    hosts[0].run("ip route add default via 198.51.100.2")
    assert alone.make(Home, address="0.0.0.0:4800", trusted=True).address() == "198.51.100.1:4800"


def test_a_wildcard_on_a_host_with_only_loopback(hosts, alone):
    hosts[0].run("ip link delete eth0")
    assert alone.make(Home, address="0.0.0.0:4800", trusted=True).address() == "127.0.0.1:4800"


def test_an_error_names_what_is_in_the_way(hosts, spawn):
    there, here = (host.adopt(spawn()) for host in hosts)
    ticket = there.make(Home, address=f"{hosts[0].address}:4800", trusted=True).grant()
    settings = {"address": hosts[1].address, "trusted": True, "timeout": 0.2}
    hosts[0].admit_only("4900-4999")
    with pytest.raises(softub.PeerLost, match=r"a firewall .* admit UDP and TCP port 4800"):
        here.call(exchange, ticket, **settings)
    hosts[1].run("ip route delete 192.0.2.0/24")
    with pytest.raises(softub.PeerLost, match=r"no route to 192\.0\.2\.1"):
        here.call(exchange, ticket, **settings)
