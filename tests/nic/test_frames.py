"""The frames themselves: on a node's ring, and on a trunk between two hosts."""

import mmap
import os
import random
import socket
import struct
from contextlib import suppress
from socket import SOCK_STREAM

import pytest
from support import namespaces
from support.etcd import Etcd
from support.homes import pattern
from support.keys import TRUNK_HEADER, KeyFile
from support.nics import Frame, Space, assert_reaches, stream
from support.processes import MAX_WAIT, wait_until
from support.topologies import TWO_PARTS, parse

import softub
import softub.fabric
import softub.nic
from softub.fabric import address_of


class BareNic:
    """Stands where a NIC would, and reads and writes whole frames. It never wraps its rings."""

    HEAD = 192
    RING = HEAD + (1 << 20)

    def __init__(self, lab, node, ip, npi):
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        lab.stack.enter_context(self._socket).settimeout(MAX_WAIT)
        self._socket.connect(address_of(lab.fabric.name))
        self._socket.send(f"attach 1\nnode={node}\nip={ip}\nnpi={npi}".encode())
        self.answer, files, _, _ = socket.recv_fds(self._socket, 4096, 1)
        for file in files:
            self._memory = lab.stack.enter_context(mmap.mmap(file, 0))
            os.close(file)
        self._written = self._read = 0

    def send(self, frame):
        frame = bytes(frame)
        struct.pack_into(
            f"Q{len(frame)}s", self._memory, self.HEAD + self._written, len(frame), frame
        )
        self._written += self._stride(len(frame))
        with memoryview(self._memory).cast("I") as words:
            words[0] = self._written
        self._socket.send(bytes(40))

    def receive(self):
        wait_until(lambda: struct.unpack_from("I", self._memory, self.RING)[0] != self._read)
        at = self.RING + self.HEAD + self._read
        (size,) = struct.unpack_from("I", self._memory, at)
        self._read += self._stride(size)
        return Frame.parse(self._memory[at + 8 : at + 8 + size])

    @staticmethod
    def _stride(size):
        return -(-(8 + size) // 64) * 64


def turned_round(frame):
    """Swapping its addresses, and its ports, leaves a UDP packet's checksums as they are."""
    at, size = (12, 4) if frame.cfg == 3 else (8, 16)
    head, rest = frame.packet[:at], frame.packet[at + 2 * size :]
    source, destination = (frame.packet[n : n + size] for n in (at, at + size))
    return frame._replace(packet=head + destination + source + rest[2:4] + rest[:2] + rest[4:])


@pytest.mark.parametrize(("cfg", "peer", "headers"), [(3, "10.0.0.4", 28), (4, "fd00::4", 48)])
def test_a_frame_is_an_lph_an_ip_nth_and_the_ip_packet(lab, cfg, peer, headers):
    a = lab.host(0, npi=0xABCDEF, low_privilege=True, service_level=1)
    bare = BareNic(lab, "host3", peer, 0xABCDEF)
    own = a.v4 if cfg == 3 else a.v6
    sender = a.socket(own)
    for size in (0, 1, 600, 4096 - headers):
        data = pattern(size, size)
        sender.sendto(data, (peer, 9))
        frame = bare.receive()
        assert (frame.cfg, frame.npi, frame.low_privilege, frame.cci) == (cfg, 0xABCDEF, 1, 0x8000)
        assert frame.vl != 0
        assert (frame.ends, frame.packet[headers:]) == ((own, peer), data)
        bare.send(turned_round(frame)._replace(low_privilege=False))
        assert sender.recv(4096) == data


def test_a_node_refuses_frames_that_are_malformed_or_not_the_nics_own(lab):
    a, bare = lab.host(0), BareNic(lab, "host3", "10.0.0.4", 1)
    sender = a.socket(a.v4)
    sender.sendto(b"good", ("10.0.0.4", 9))
    good = turned_round(bare.receive())
    packet, rng = good.packet, random.Random(1)
    long = packet[:2] + (4097).to_bytes(2) + packet[4:].ljust(4093, b"x")
    bad = [
        good._replace(npi=2),
        good._replace(npi=0),
        good._replace(low_privilege=True),
        good._replace(cfg=4),
        good._replace(packet=long),
        good._replace(packet=packet[:15] + b"\7" + packet[16:]),
        good._replace(packet=b"\x4f" + packet[1:]),
        good._replace(packet=packet + b"x"),
        *(good._replace(packet=packet[:size]) for size in range(len(packet))),
        *(bytes(good)[:size] for size in range(12)),
        *(Frame(cfg, 1, rng.randbytes(size)) for cfg in (3, 4) for size in range(64)),
    ]
    before = lab.count("host3", "refused_from_entity")
    for frame in (*bad, good):
        bare.send(frame)
    assert sender.recv(4096) == b"good"
    assert lab.count("host3", "refused_from_entity") - before == len(bad)


@pytest.mark.parametrize(("ip", "npi"), [("10.0.0.1", 0), ("10.0.0.1", 1 << 24), ("ten", 1)])
def test_the_ubfm_checks_what_a_nic_asks_for(lab, ip, npi):
    assert BareNic(lab, "host0", ip, npi).answer.startswith(b"refused nic: ")


def trunk_datagrams(tap):
    tap.setblocking(False)
    with suppress(BlockingIOError):
        while True:
            packet = tap.recv(1 << 16)
            if packet[0] == 0x45 and packet[9] == socket.IPPROTO_UDP:
                yield packet[28:]


@pytest.mark.slow
@pytest.mark.parametrize("keyed", [False, True])
def test_across_hosts(stack, tmp_path, keyed):
    hub, *hosts = stack.enter_context(namespaces.bridged_hosts(2, mtu=1500))
    url = stack.enter_context(Etcd(tmp_path, hub)).url
    key = KeyFile(tmp_path / "key") if keyed else None
    machines = [Space(stack, f"/proc/{host.pid}/ns/net") for host in hosts]
    for part, machine in zip("ab", machines, strict=True):
        options = {"part": part, "etcd": url, "key": key, "trusted": not keyed}
        fabric = machine.call(softub.fabric.start, parse(TWO_PARTS), **options)
        stack.callback(machine.call, fabric.close)

    def open_nic(n, addresses, **options):
        options = {"node": f"host{n}", "npi": 9, "key": key, "netns": machines[n].path} | options
        return stack.enter_context(machines[n].call(softub.nic.open, addresses, **options))

    for n in (0, 1):
        open_nic(n, [f"10.0.0.{n + 1}/24", f"fd00::{n + 1}/64"])
    with pytest.raises(softub.InvalidSetting, match=r"10\.0\.0\.1 is in use on host0"):
        open_nic(1, "10.0.0.1/24")
    if keyed:
        with pytest.raises(softub.KeyMismatch):
            open_nic(1, "10.0.0.7/24", key=None)

    a, b = machines
    tap = stack.enter_context(b.call(socket.socket, socket.AF_PACKET, socket.SOCK_DGRAM))
    tap.bind(("eth0", 0x0800))
    ends = [("10.0.0.1", "10.0.0.2"), ("fd00::1", "fd00::2")]
    for source, destination in ends:
        assert_reaches(a.socket(source), b.socket(destination), b"in plain sight")
    seen = list(trunk_datagrams(tap))
    frames = [Frame.parse(each[TRUNK_HEADER:]) for each in seen if b"in plain sight" in each]
    assert len(seen) >= 2
    expected = [] if keyed else [(3, 9, ends[0]), (4, 9, ends[1])]
    assert [(frame.cfg, frame.npi, frame.ends) for frame in frames] == expected

    hosts[1].drop_udp(2)
    data = pattern(4 << 20, 4)
    assert stream(a.socket("fd00::1", SOCK_STREAM), b.socket("fd00::2", SOCK_STREAM), data) == data
    assert hosts[1].dropped() > 0
