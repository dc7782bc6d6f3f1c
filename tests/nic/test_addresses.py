"""Who has an address, and what is left when a NIC ends."""

import os
import shutil
import signal
from ipaddress import ip_interface

import pytest
from support.nics import assert_reaches
from support.processes import wait_until

import softub
import softub.nic


def holders(lab):
    return {ip: e["node"] for e in lab.fabric.describe()["endpoints"] for ip in e["ip"]}


def test_a_duplicate_is_refused_and_leaves_nothing(lab):
    a, b, late = lab.host(0, gateway_for="192.0.2.0/24"), lab.host(1), lab.space()
    for addresses, options, taken in (
        ("10.0.0.1/16", {}, r"10\.0\.0\.1"),
        ("10.0.0.9/24, FD00:0::1/64", {"npi": 2}, "fd00::1"),
        ("10.0.0.9/24", {"gateway_for": "192.0.2.0/24"}, r"192\.0\.2\.0/24"),
    ):
        with pytest.raises(softub.InvalidSetting, match=f"{taken} is in use on host0"):
            lab.open(late, "host2", addresses, **options)
    assert "ub0" not in late.links()
    assert "host2" not in holders(lab).values()
    assert_reaches(b.socket(b.v4), a.socket(a.v4))


def test_an_address_follows_a_nic_that_restarts_or_moves(lab):
    a, roamer = lab.host(0), lab.space()
    sender = a.socket(a.v4)
    for node in ("host1", "host1", "host3"):
        with lab.open(roamer, node, ip_interface("10.0.0.50/24"), name="roamer"):
            assert holders(lab)["10.0.0.50"] == node
            assert_reaches(sender, roamer.socket("10.0.0.50"))
        assert "ub0" not in roamer.links()
    wait_until(lambda: "10.0.0.50" not in holders(lab))


@pytest.mark.slow
def test_a_nic_out_of_reach_loses_its_address_to_a_newcomer(own_lab):
    lab = own_lab()
    a, old, new = lab.host(0), lab.host(3), lab.space()
    lab.fabric.unplug("host3")
    lab.fabric.settle()
    lab.open(new, "host1", f"{old.v4}/24")
    lab.fabric.plug("host3")
    lab.fabric.settle()
    receiver = a.socket(a.v4)
    old.socket(old.v4).sendto(b"stale", receiver.getsockname())
    wait_until(lambda: lab.count("host3", "refused_from_entity") == 1)
    assert_reaches(new.socket(old.v4), receiver)
    assert_reaches(receiver, new.socket(old.v4))


@pytest.mark.slow
def test_addresses_outlive_the_ubfm_but_not_the_fabric(own_lab):
    lab = own_lab()
    a, b = lab.host(0), lab.host(3)
    os.kill(lab.fabric.describe()["ubfm"]["pid"], signal.SIGKILL)
    assert_reaches(a.socket(a.v4), b.socket(b.v4))
    with pytest.raises(softub.InvalidSetting, match="in use on host3"):
        lab.open(lab.space(), "host1", f"{b.v4}/24")
    c = lab.host(1)
    assert_reaches(c.socket(c.v6), b.socket(b.v6))

    lab.fabric.close()
    with pytest.raises(softub.PeerLost, match="the fabric has stopped"):
        a.nic.wait(60)
    assert "ub0" not in a.links()


def test_an_interface_that_goes_down_or_is_deleted(lab):
    a, b = lab.host(0), lab.host(1, interface="fabric0")
    with pytest.raises(softub.InvalidSetting, match="one of that name exists"):
        lab.open(b, "host1", "10.1.0.1/24", interface="fabric0")
    assert lab.open(a, "host0", "10.1.0.1/24").interface == "ub1"
    b.run("ip link set fabric0 down")
    a.socket(a.v4).sendto(b"lost", (b.v4, 9))
    wait_until(lambda: b.nic.counters()["undelivered"] == 1)
    with pytest.raises(softub.Timeout):
        b.nic.wait(0)
    b.run("ip link set fabric0 up")
    assert_reaches(a.socket(a.v4), b.socket(b.v4))

    b.run("ip link delete fabric0")
    with pytest.raises(softub.Closed, match="fabric0 was deleted"):
        b.nic.wait(60)
    wait_until(lambda: b.v4 not in holders(lab))
    a.nic.close()
    a.nic.wait()


@pytest.mark.slow
def test_the_mtu_is_the_fabrics(own_lab):
    small, large = own_lab("star:hosts=2,mtu=1024"), own_lab("star:hosts=2,mtu=8192")
    space = small.space()
    with pytest.raises(softub.InvalidSetting, match="IPv6 needs an MTU of 1280"):
        small.open(space, "host0", "10.0.0.1/24,fd00::1/64")
    assert small.open(space, "host0", "10.0.0.1/24").mtu == space.links()["ub0"]["mtu"] == 1024
    a, b = large.host(0), large.host(1)
    assert " 0% packet loss" in a.run(f"ping -c 1 -W 30 -M do -s {8192 - 48} {b.v6}")


@pytest.mark.parametrize(
    ("addresses", "options", "message"),
    [
        ([], {}, "at least one address"),
        ("10.0.0.1", {}, r"as in 10\.0\.0\.1/24"),
        ("10.0.0.256/24", {}, "not an IP address"),
        ("fe80::1%lo/64", {}, "not an IP address"),
        ("10.0.0.0/24", {}, r"from 10\.0\.0\.1 to 10\.0\.0\.254"),
        ("224.0.0.1/24", {}, "cannot be routed"),
        ("::1/128", {}, "cannot be routed"),
        ("::ffff:10.0.0.1/120", {}, "cannot be routed"),
        ([f"10.0.0.{n + 1}/24" for n in range(33)], {}, "at most 32"),
        ("10.0.0.1/24", {"gateway_for": "10.1.0.1/16"}, "host bits"),
        ("10.0.0.1/24", {"npi": 0}, "from 1 to 16,777,215"),
        ("10.0.0.1/24", {"npi": 1 << 24}, "from 1 to 16,777,215"),
        ("10.0.0.1/24", {"service_level": 16}, "from 0 to 15"),
        ("10.0.0.1/24", {"interface": "a\nlink"}, "1 to 15 letters"),
        ("10.0.0.1/24", {"netns": "softub-none-such"}, "no network namespace"),
        ("10.0.0.1/24", {"netns": "/dev/null"}, "no network namespace"),
        ("10.0.0.1/24", {"node": "leaf0"}, "the hosts here are host0"),
        ("10.0.0.1/24", {"fabric": "softub-none-such"}, "softub fabric up"),
    ],
)
def test_a_mistake_is_named(lab, addresses, options, message):
    space = lab.space()
    defaults = {"node": "host0", "fabric": lab.fabric.name, "netns": space.path}
    with pytest.raises(softub.Error, match=message):
        softub.nic.open(addresses, **defaults | options)
    assert "ub0" not in space.links()


def test_an_ip_command_that_hangs_is_given_up(lab, tmp_path, monkeypatch):
    space = lab.space()
    (tmp_path / "ip").write_text(f"#!/bin/sh\nexec {shutil.which('sleep')} 5\n")
    (tmp_path / "ip").chmod(0o700)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        patch.setattr("softub.nic._tun._IP_TIMEOUT", 0.1)
        with pytest.raises(softub.Timeout, match="`ip` did not finish"):
            lab.open(space, "host0", "10.0.0.1/24")
