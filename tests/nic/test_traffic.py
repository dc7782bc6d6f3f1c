"""What crosses between two network namespaces."""

import json
import re
import socket
import subprocess
import time
from pathlib import Path
from socket import SOCK_STREAM

import pytest
from support.homes import pattern
from support.nics import assert_reaches, stream
from support.processes import MAX_WAIT, wait_until

import softub

VERSIONS = pytest.mark.parametrize("version", ["v4", "v6"])


def streamed(a, b, data, version="v4", midway=lambda: None):
    ends = [space.socket(getattr(space, version), SOCK_STREAM) for space in (a, b)]
    return stream(*ends, data, midway)


def test_stock_ping_with_whole_and_fragmented_packets(lab):
    a, b = lab.host(0), lab.host(3)
    assert a.links()["ub0"]["mtu"] == a.nic.mtu == 4096
    for address, headers in ((b.v4, 28), (b.v6, 48)):
        for options in ("", f"-M do -s {4096 - headers}", "-s 30000"):
            # Without -w, ping gives the last reply only twice as long as the others took.
            said = a.run(f"ping -c 3 -A -w 30 -p a55a {options} {address}")
            assert re.findall(r"bytes from .* icmp_seq=(\d+)", said)[:3] == ["1", "2", "3"]
            assert "wrong data" not in said
    assert lab.count("spine0", "bytes_sent") + lab.count("spine1", "bytes_sent") > 12 * 30000


@VERSIONS
def test_a_tcp_stream_arrives_equal(lab, version):
    a, b = lab.host(0), lab.host(3)
    data = pattern(16 << 20, 1)
    assert streamed(a, b, data, version) == data
    assert a.nic.counters()["bytes_sent"] > len(data)
    # TCP would hide damage by sending again.
    snmp = [line.split() for line in b.run("cat /proc/net/snmp").splitlines() if "Tcp:" in line]
    assert dict(zip(*snmp, strict=True))["InErrs"] == "0"


@pytest.mark.slow
@VERSIONS
@pytest.mark.parametrize("options", ["-n 32M", "-n 32M -R -P 4", "-u -b 20M -n 1M"])
def test_stock_iperf3(lab, stack, version, options):
    a, b = lab.host(0), lab.host(3)
    command = [*b.prefix, "iperf3", "-s", "-1", "--forceflush"]
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(server.kill)
    assert any("listening" in line for line in server.stdout)
    end = json.loads(a.run(f"iperf3 -J -w 2M {options} -c {getattr(b, version)}"))["end"]
    assert server.wait(MAX_WAIT) == 0
    assert end["sum_received"]["bytes"] > 0
    if "-u" in options:
        assert end["sum"]["packets"] > 200
        assert end["sum"]["lost_packets"] == 0
    assert a.nic.counters()["bytes_sent"] + b.nic.counters()["bytes_sent"] > 1 << 20


def test_two_nics_of_one_host(lab):
    a, other = lab.host(0), lab.space()
    lab.open(other, "host0", "10.0.0.99/24")
    assert_reaches(a.socket(a.v4), other.socket("10.0.0.99"))


def test_flows_spread_over_the_spines_and_each_keeps_its_order(lab):
    a, b = lab.host(0), lab.host(3)
    before = [lab.count(spine, "bytes_sent") for spine in ("spine0", "spine1")]
    receiver = b.socket(b.v4, port=7000)
    for port in range(6000, 6016):
        sender = a.socket(a.v4, port=port)
        for number in range(16):
            sender.sendto(bytes([number]) * 2000, (b.v4, 7000))
        assert [receiver.recv(2000)[0] for _ in range(16)] == list(range(16))
    for spine, earlier in zip(("spine0", "spine1"), before, strict=True):
        assert lab.count(spine, "bytes_sent") - earlier > 16 * 2000


@VERSIONS
def test_two_npis_cannot_reach_each_other_and_the_drop_is_counted(lab, version):
    red, blue, also_red = lab.host(0, npi=7), lab.host(2, npi=8), lab.host(3, npi=7)
    ends = [space.socket(getattr(space, version)) for space in (red, blue, also_red)]
    for sender, receiver, node in ((0, 1, "host2"), (1, 0, "host0")):
        dropped = lab.count(node, "wrong_npi") + 3
        for _ in range(3):
            ends[sender].sendto(b"secret", ends[receiver].getsockname())
        wait_until(lambda node=node, dropped=dropped: lab.count(node, "wrong_npi") == dropped)
    assert [space.links()["ub0"]["stats64"]["rx"]["packets"] for space in (red, blue)] == [0, 0]
    assert_reaches(ends[0], ends[2])


def test_nics_of_low_privilege_reach_only_those_of_high(lab):
    spaces = lab.host(0, low_privilege=True), lab.host(1, low_privilege=True), lab.host(2)
    guest, other_guest, server = (space.socket(space.v4) for space in spaces)
    before = lab.count("host1", "wrong_npi")
    guest.sendto(b"secret", other_guest.getsockname())
    wait_until(lambda: lab.count("host1", "wrong_npi") == before + 1)
    assert_reaches(guest, server)
    assert_reaches(server, other_guest)


def test_an_access_list_applies(lab):
    lab.fabric.allow("guarded", "friend")
    spaces = lab.host(0), lab.host(1, name="friend"), lab.host(2, name="guarded")
    stranger, friend, guarded = (space.socket(space.v4) for space in spaces)
    before = lab.count("host2", "not_allowed")
    stranger.sendto(b"secret", guarded.getsockname())
    wait_until(lambda: lab.count("host2", "not_allowed") == before + 1)
    assert_reaches(friend, guarded)


def test_what_cannot_be_carried_is_counted(lab):
    a, b = lab.host(0), lab.host(3)
    before = lab.fabric.counters("host0")
    v4, v6 = a.socket(a.v4), a.socket(a.v6)
    for each in (v4, v6):
        each.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"ub0")
    v4.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    for address in ("224.0.0.251", "255.255.255.255", "10.0.0.255", "10.0.0.77"):
        v4.sendto(b"anyone?", (address, 9))
    for address in ("ff05::2", "fd00::77"):
        v6.sendto(b"anyone?", (address, 9))
    a.run("ip address add 10.0.0.66/24 dev ub0")
    a.socket("10.0.0.66").sendto(b"not the UBFM's", (b.v4, 9))
    a.run("ip link set ub0 mtu 20000")
    for size in (4096, 19000):
        v4.sendto(bytes(size), (b.v4, 9))

    assert_reaches(v4, b.socket(b.v4))
    wait_until(lambda: (a.nic.counters()["multicast"], a.nic.counters()["too_long"]) == (3, 2))
    after = lab.fabric.counters("host0")
    assert after["no_ip_route"] - before["no_ip_route"] == 3
    assert after["refused_from_entity"] - before["refused_from_entity"] == 1
    assert b.links()["ub0"]["stats64"]["rx"]["packets"] == 1


def test_a_gateway_leads_to_a_network_behind_it(lab):
    a, b, behind = lab.host(0), lab.host(1), lab.space()
    gateway = lab.host(3, gateway_for=["0.0.0.0/0"])
    gateway.run(f"ip link add eth0 type veth peer name eth0 netns {behind.path.split('/')[4]}")
    for space, address in ((gateway, "192.0.2.1"), (behind, "192.0.2.2")):
        space.run(f"ip address add {address}/24 dev eth0")
        space.run("ip link set eth0 up")
    gateway.call(Path("/proc/sys/net/ipv4/ip_forward").write_text, "1")
    behind.run("ip route add default via 192.0.2.1")
    a.run("ip route add default dev ub0")
    behind.v4, data = "192.0.2.2", pattern(1 << 20, 2)
    assert streamed(a, behind, data) == data
    assert streamed(behind, a, data) == data
    # The longer prefix wins.
    assert_reaches(a.socket(a.v4), b.socket(b.v4))


@pytest.mark.slow
def test_a_stream_outlives_the_failure_of_each_link_that_it_could_take(own_lab):
    lab = own_lab("clos:hosts=4,leaves=2,spines=2,rate=400Mbps")
    a, b = lab.host(0), lab.host(3)
    data = pattern(24 << 20, 3)

    def cut_its_link():
        busy = max(("spine0", "spine1"), key=lambda spine: lab.count(spine, "bytes_sent"))
        lab.fabric.link_down("leaf0", busy)

    def cut_the_host_off():
        lab.fabric.link_down("host3", "leaf1")
        lab.fabric.settle()
        lab.fabric.link_up("host3", "leaf1")

    assert streamed(a, b, data, midway=cut_its_link) == data
    assert min(lab.count(spine, "bytes_sent") for spine in ("spine0", "spine1")) > 1 << 20
    assert streamed(a, b, data, "v6", midway=cut_the_host_off) == data


@pytest.mark.slow
def test_a_slow_link_fills_bounded_queues_and_only_the_interface_drops(own_lab):
    lab = own_lab("star:hosts=2,rate=20Mbps")
    a, b = lab.host(0), lab.host(1)
    sender, flood = a.socket(a.v4), 10_000
    b.socket(b.v4, port=9)
    for _ in range(flood):
        sender.sendto(bytes(4000), (b.v4, 9))
    dropped = a.links()["ub0"]["stats64"]["tx"]["dropped"]
    assert dropped > 0
    wait_until(lambda: b.nic.counters()["packets_received"] == flood - dropped)
    assert a.nic.counters()["send_stalls"] > 0
    for counters in lab.fabric.counters().values():
        assert counters["dropped"] == counters["refused_from_entity"] == 0
        assert counters["peak_queued_bytes"] < 560 << 10


@pytest.mark.slow
@VERSIONS
def test_congestion_reaches_the_receiver_as_ecn(own_lab, version):
    lab = own_lab("star:hosts=2,rate=20Mbps,congestion=ldcp")
    sender, receiver = (s.socket(getattr(s, version)) for s in (lab.host(0), lab.host(1)))
    level, sent, asked = {
        "v4": (socket.IPPROTO_IP, socket.IP_TOS, socket.IP_RECVTOS),
        "v6": (socket.IPPROTO_IPV6, socket.IPV6_TCLASS, socket.IPV6_RECVTCLASS),
    }[version]
    receiver.setsockopt(level, asked, 1)
    receiver.setsockopt(socket.SOL_SOCKET, 33, 8 << 20)  # SO_RCVBUFFORCE
    for ecn, congested in ((2, 3), (1, 3), (0, 0)):
        sender.setsockopt(level, sent, 0x28 | ecn)
        for _ in range(200):
            sender.sendto(bytes(4000), receiver.getsockname())
        # One whose checksum had not been mended would not arrive.
        seen = {receiver.recvmsg(4000, 64)[1][0][2][0] for _ in range(200)}
        assert seen - {0x28 | ecn} == {0x28 | congested} - {0x28 | ecn}


def test_an_idle_nic_never_wakes(lab):
    a, b = lab.host(0), lab.host(3)
    assert_reaches(a.socket(a.v6), b.socket(b.v6))
    tasks = Path("/proc/self/task").iterdir()
    threads = [task for task in tasks if (task / "comm").read_text() == "softub-nic\n"]
    assert len(threads) == 2

    def is_still():
        before = [(thread / "schedstat").read_text() for thread in threads]
        time.sleep(0.2)
        return before == [(thread / "schedstat").read_text() for thread in threads]

    wait_until(is_still)
    assert a.nic.counters()["packets_sent"] == 1


def test_a_nic_does_not_serve_devices(lab):
    b = lab.host(3)
    (eid,) = (each["eid"] for each in lab.fabric.describe()["endpoints"] if b.v4 in each["ip"])
    with lab.fabric.open("host0", timeout=0.1) as device, pytest.raises(softub.Error):
        device.ping(eid)
    wait_until(lambda: b.nic.counters()["not_ip"] > 0)
    assert b.links()["ub0"]["stats64"]["rx"]["packets"] == 0
