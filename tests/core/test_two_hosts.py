"""Between network namespaces joined by a veth."""

import zlib

import pytest
from support.homes import Home, pattern
from support.users import User

import softub

SIZE = 4 << 20


def open_on(host, spawn, kind, *args, **settings):
    return host.adopt(spawn()).make(kind, *args, address=host.address, trusted=True, **settings)


def test_data_and_atomics_survive_loss_at_mtu_1500(hosts, spawn, memory):
    home = open_on(hosts[0], spawn, Home, memory, SIZE + 8, tcp=False)
    for host in hosts:
        host.drop_udp(percent=3)
    user = open_on(hosts[1], spawn, User, home.grant())

    assert user.path()[0] == "wire"
    assert user.write_and_read_back(SIZE, offset=8) == zlib.crc32(pattern(SIZE))
    assert user.count(100) == list(range(100))

    assert home.checksum(SIZE, 8) == zlib.crc32(pattern(SIZE))
    assert home.word() == 100
    assert user.counters()["retransmits"] > 0
    for host in hosts:
        assert host.dropped() > 0
        names, values = (line.split() for line in host.run("cat /proc/net/snmp").splitlines()[:2])
        assert values[names.index("FragCreates")] == "0"


def test_a_partition_loses_the_peer_until_it_heals(hosts, spawn):
    home = open_on(hosts[0], spawn, Home)
    user = open_on(hosts[1], spawn, User, home.grant(), timeout=1)
    hosts[0].drop_udp(percent=100)
    with pytest.raises(softub.PeerLost, match="did not answer for 1 s"):
        user.write(b"lost")

    hosts[0].drop_udp(percent=0)
    user.write(b"back")
    assert home.peek(4) == b"back"


def test_the_direct_path_does_not_cross_hosts(hosts, spawn):
    home = open_on(hosts[0], spawn, Home)
    with pytest.raises(softub.PathUnavailable, match="another host"):
        open_on(hosts[1], spawn, User, home.grant(), path="direct")


def test_a_loopback_device_says_how_to_reach_another_host(hosts, spawn):
    home = open_on(hosts[0], spawn, Home)
    with pytest.raises(softub.PathUnavailable, match=r"listens on loopback.*address="):
        hosts[1].adopt(spawn()).make(User, home.grant())


def test_a_ticket_from_another_hosts_loopback_says_so(hosts, spawn):
    home = hosts[0].adopt(spawn()).make(Home)
    with pytest.raises(softub.PeerLost, match="loopback"):
        open_on(hosts[1], spawn, User, home.grant())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"address": "192.0.2.1"}, "trusted=True"),
        ({"address": "192.0.2.2", "trusted": True}, "an interface that is up here"),
    ],
)
def test_an_address_must_be_trusted_and_this_hosts(hosts, spawn, settings, cause):
    with pytest.raises(softub.InvalidSetting, match=cause):
        hosts[0].adopt(spawn()).make(Home, **settings)
