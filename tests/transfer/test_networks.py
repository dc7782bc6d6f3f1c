"""The addresses and ports that engines listen on."""

import pytest
from support.engines import SIZE, Peer, cause
from support.keys import KeyFile

from softub._base import split_address
from softub.transfer import TransferEngine, TransferNotify, TransferOpcode

NOTE = TransferNotify("request", "done")


class Listener(Peer):
    def ports(self):
        devices = (int(split_address(device.address)[1]) for device in self.engine.devices)
        return [self.engine.get_rpc_port(), *devices]


def exchange(ours, theirs, name):
    """A write with a notification, and a read of a new registration."""
    here, there = ours.where()[1], theirs.where()[1]
    assert ours.call("transfer_sync", name, here, there, SIZE, TransferOpcode.Write, NOTE) == 0
    assert (theirs.bytes(), theirs.call("get_notifies")) == (ours.bytes(), [NOTE])
    assert theirs.call("register_memory", there + SIZE, SIZE) == 0
    assert ours.call("transfer_sync_read", name, here, there + SIZE, SIZE) == 0
    assert ours.bytes() == theirs.bytes(SIZE)


@pytest.mark.slow
@pytest.mark.parametrize("ipv6", [False, True])
@pytest.mark.parametrize(
    "variables",
    [
        {"MC_MIN_RPC_PORT": "4800", "MC_MAX_RPC_PORT": "4803", "SOFTUB_PORTS": "5000-5099"},
        {"SOFTUB_PORTS": "4800-4803"},
    ],
    ids=["Mooncake's", "softub's"],
)
def test_a_firewall_need_admit_only_the_range(hosts, spawn, monkeypatch, tmp_path, variables, ipv6):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for host in hosts:
        if ipv6:
            host.use_only_ipv6()
        host.run(
            "nft -f -",
            """table inet firewall { chain input {
                type filter hook input priority 0
                ct state established,related accept
                meta l4proto { tcp, udp } th dport != 4800-4803 counter drop
            }; }""",
        )
    options = {"key": str(KeyFile(tmp_path / "key")), "devices": "a,b", "timeout": 10}
    ours, theirs = (h.adopt(spawn()).make(Listener, host=h.address, **options) for h in hosts)

    exchange(ours, theirs, theirs.where()[0])

    assert all(4800 <= port <= 4803 for port in ours.ports() + theirs.ports())
    assert [host.dropped() for host in hosts] == [0, 0]


@pytest.mark.parametrize(
    ("variables", "low", "high"),
    [
        ({"MC_MIN_RPC_PORT": "16998"}, 16_998, 17_000),
        ({"MC_MAX_RPC_PORT": "15002"}, 15_000, 15_002),
        ({"MC_MIN_PRC_PORT": "4800", "MC_MAX_PRC_PORT": "4802"}, 4800, 4802),
        ({"SOFTUB_ADDRESS": "127.0.0.1:4800-4802"}, 4800, 4802),
    ],
)
def test_other_ways_to_give_a_range(hosts, spawn, monkeypatch, variables, low, high):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert sorted(hosts[0].adopt(spawn()).make(Listener).ports()) == [low, high]


def test_a_range_that_is_too_small_is_explained(peer, monkeypatch, caplog):
    taken = str(peer().engine.get_rpc_port())
    monkeypatch.setenv("MC_MIN_RPC_PORT", taken)
    monkeypatch.setenv("MC_MAX_RPC_PORT", taken)
    with TransferEngine() as engine:
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == -1
    assert "a wider range" in cause(caplog)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(("wildcard", "ipv6"), [("0.0.0.0", False), ("[::]", False), ("::", True)])
def test_engines_on_a_wildcard_reach_each_other(hosts, spawn, tmp_path, wildcard, ipv6, named):
    for host in hosts if ipv6 else ():
        host.use_only_ipv6()
    options = [{"host": wildcard}] * 2
    if named:
        store = str(tmp_path / "names.db")
        options = [{"host": name, "address": wildcard, "server": store} for name in "ab"]
    ours, theirs = (
        host.adopt(spawn()).make(Listener, trusted=True, **each)
        for host, each in zip(hosts, options, strict=True)
    )
    far = f"[{hosts[1].address}]" if ipv6 else hosts[1].address

    exchange(ours, theirs, "b" if named else f"{far}:{theirs.ports()[0]}")


@pytest.mark.parametrize("host", ["::1", "[::1]", "[::1]:12345"])
def test_ipv6_loopback_needs_no_key(hosts, spawn, path, host):
    ours, theirs = (hosts[0].adopt(spawn()).make(Listener, host=host, path=path) for _ in range(2))
    exchange(ours, theirs, f"[::1]:{theirs.ports()[0]}")


def test_a_device_that_is_an_interface_takes_its_ipv6_address(hosts, spawn):
    for host in hosts:
        host.use_only_ipv6()
    ours, theirs = (
        host.adopt(spawn()).make(Listener, host=host.address, devices="eth0", trusted=True)
        for host in hosts
    )
    exchange(ours, theirs, theirs.where()[0])
