"""Bulk data goes by TCP where it can, and by UDP whenever it cannot, with the same results."""

import os
import random
import socket
import struct
import time
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
from support.confinement import become_another_user
from support.homes import Home, pattern
from support.keys import KeyFile
from support.processes import MAX_WAIT, wait_until
from support.users import User

import softub

KIB, MIB = 1 << 10, 1 << 20
SIZE = 4 * MIB


class Streamer(User):
    def warm(self):
        """Read until a stream has been opened that had not been before."""
        before = self.counters()["streams_opened"]
        wait_until(lambda: self.read(8 * KIB) and self.counters()["streams_opened"] > before)

    def streamed_by(self, method, *args):
        before = self.counters()["bytes_streamed"]
        getattr(self, method)(*args)
        return self.counters()["bytes_streamed"] - before

    def add_ones(self, until_lost):
        """Add 1 to every word, until that many streams have been lost. Returns how often."""
        ones, times = np.ones(SIZE // 4, np.uint32), 0
        while self.counters()["streams_lost"] < until_lost:
            self.remote.write_reduce(ones)
            times += 1
        return times

    def write_at_level(self, level, size):
        jetty = self.device.create_jetty(service_level=level)
        jetty.post_write(self.remote, pattern(size))
        assert jetty.wait()[0].ok


@pytest.fixture(params=["keyed", "trusted"])
def trust(request, tmp_path):
    return (
        {"key": str(KeyFile(tmp_path / "key"))} if request.param == "keyed" else {"trusted": True}
    )


@pytest.fixture
def across(hosts, spawn, trust):
    """Opens a Home on the first host, and its user on the second."""

    def open_both(**settings):
        far, near = hosts
        home = far.adopt(spawn()).make(Home, "alloc", SIZE, address=far.address, **trust)
        settings |= {"address": near.address, **trust}
        return home, near.adopt(spawn()).make(Streamer, home.grant(), **settings)

    return open_both


def assert_round_trip(home, user, seed):
    expected = zlib.crc32(pattern(SIZE, seed))
    assert user.write_and_read_back(SIZE, 0, seed) == home.checksum() == expected


def tcp_port(home):
    host, _, port = home.address().rpartition(":")
    return host, int(port)


def test_bulk_data_takes_the_stream_and_small_requests_do_not(across):
    home, user = across()
    user.count(10)
    assert user.counters()["streams_opened"] == 0
    user.warm()
    assert user.streamed_by("write", bytes(pattern(SIZE))) == SIZE
    assert home.checksum() == zlib.crc32(pattern(SIZE))
    assert user.streamed_by("write", b"small") == 0
    before = home.counters()["bytes_streamed"]
    assert user.read(SIZE)[5:] == pattern(SIZE)[5:]
    assert home.counters()["bytes_streamed"] - before == SIZE


@pytest.mark.parametrize("off", [{"tcp": False}, {"faults": "delay=1us"}])
@pytest.mark.parametrize("end", ["home", "user"])
def test_either_end_can_keep_to_datagrams(spawn, end, off):
    home = spawn().make(Home, "alloc", SIZE, path="wire", **(off if end == "home" else {}))
    user = spawn().make(User, home.grant(), **(off if end == "user" else {}))
    assert_round_trip(home, user, 1)
    assert user.counters()["streams_opened"] == home.counters()["streams_opened"] == 0


@pytest.mark.parametrize("mode", ["rol", "rot", "roi"])
def test_requests_of_all_sizes_keep_their_order(spawn, mode):
    home = spawn().make(Home, "register", MIB, path="wire")
    user = Streamer(home.grant())
    generator, model = random.Random(mode), bytearray(MIB)
    with user.device:
        user.warm()
        jetty = user.device.create_jetty(mode=mode)
        for _ in range(20):
            reads = []
            for _ in range(30):
                size = generator.randint(1, 1 << generator.choice([3, 10, 13, 16, 18]))
                offset = generator.randrange(min(300 * KIB, MIB - size))
                if generator.random() < 0.6:
                    model[offset : offset + size] = data = generator.randbytes(size)
                    jetty.post_write(user.remote, data, offset, fence=True)
                else:
                    reads.append((bytearray(size), model[offset : offset + size]))
                    jetty.post_read(user.remote, reads[-1][0], offset)
            assert all(done.ok for done in jetty.wait(30))
            assert all(got == expected for got, expected in reads)
        assert home.peek() == model
        assert user.counters()["bytes_streamed"] > 0


def test_messages_that_find_no_receive_come_again_in_order(spawn):
    home = spawn().make(Home, path="wire")
    user = Streamer(home.grant())
    messages = [bytes(pattern(64 * KIB - n, n)) for n in range(200)]
    with user.device:
        user.warm()
        jetty, inbox = user.device.create_jetty(), user.device.import_jetty(home.jetty_ticket())
        for n, message in enumerate(messages):
            jetty.post_send(inbox, message, immediate=n)
        wait_until(lambda: home.counters()["receiver_not_ready"] > 0)
        for _ in range(4):
            home.post_recvs(*[64 * KIB] * 50, after=0.01)
        assert all(done.ok for done in jetty.wait(200))
    assert home.received(200) == [(message, n) for n, message in enumerate(messages)]


@pytest.mark.parametrize("verdict", ["drop", "reject with tcp reset"])
def test_a_firewall_that_admits_only_udp_costs_only_speed(hosts, across, verdict):
    hosts[0].filter(f"meta l4proto tcp counter {verdict}")
    home, user = across()
    assert_round_trip(home, user, 1)
    assert hosts[0].dropped() > 0
    assert user.counters()["streams_opened"] == 0


@pytest.mark.parametrize(
    "fault", ["reject with tcp reset", "@ih,4000,32 set 0x5a5a5a5a"], ids=["reset", "damaged"]
)
def test_each_element_is_added_once_whatever_ends_the_stream(hosts, across, fault):
    home, user = across()
    user.warm()
    hosts[0].filter(f"meta l4proto tcp meta length > 1000 numgen random mod 20 == 0 {fault}")
    times = user.add_ones(until_lost=3)
    assert home.peek() == np.full(SIZE // 4, times, np.uint32).tobytes()


@pytest.mark.parametrize("end", [0, 1], ids=["requests", "answers"])
def test_a_stream_that_falls_silent_is_replaced(hosts, across, end):
    home, user = across()
    user.warm()
    hosts[end].filter("meta l4proto tcp drop")
    assert_round_trip(home, user, 1)
    assert user.counters()["streams_lost"] + home.counters()["streams_lost"] > 0

    hosts[end].filter()
    user.warm()
    assert user.streamed_by("write", bytes(pattern(SIZE, 2))) == SIZE
    assert home.checksum() == zlib.crc32(pattern(SIZE, 2))


def test_a_paused_home_is_waited_for(across):
    home, user = across()
    user.warm()
    with home.process.stopped():
        user.start("write_and_read_back", SIZE)
        time.sleep(2)
    assert user.process.result() == home.checksum() == zlib.crc32(pattern(SIZE))


def test_what_waits_in_a_stream_does_not_land_after_its_failure(spawn):
    home = spawn().make(Home, "alloc", SIZE, path="wire")
    user = spawn().make(Streamer, home.grant(), timeout=1)
    user.warm()
    with home.process.stopped(), pytest.raises(softub.PeerLost):
        user.write(bytes(pattern(SIZE)))
    assert user.counters()["bytes_streamed"] > 0
    user.warm()
    assert home.peek() == bytes(SIZE)


def test_a_death_in_mid_stream_is_not_taken_for_silence(across):
    home, user = across()
    user.warm()
    user.start("stream")
    wait_until(lambda: home.counters()["bytes_received"] > 3 * SIZE)
    home.process.kill()
    with pytest.raises(softub.PeerLost, match="exited"):
        user.process.result()


def set_mtu(hosts, mtu):
    for host in hosts:
        host.run(f"ip link set eth0 mtu {mtu}")
        # So that the filter sees the packets that a wire would carry.
        host.run("ethtool -K eth0 tso off gso off")


@pytest.mark.parametrize("tcp", [True, False])
def test_a_path_may_narrow_and_send_no_icmp(hosts, across, tcp):
    set_mtu(hosts, 9000)
    home, user = across(tcp=tcp)
    assert_round_trip(home, user, 1)
    for host in hosts:
        host.filter("meta length > 1280 drop")
    assert_round_trip(home, user, 2)
    if tcp:
        wait_until(lambda: user.streamed_by("write", bytes(SIZE)) == SIZE)
        before = user.counters()["streams_lost"]
        assert_round_trip(home, user, 3)
        assert user.counters()["streams_lost"] == before


@pytest.mark.parametrize("tcp", [True, False])
def test_a_link_may_become_narrower_than_any_packet(hosts, across, tcp):
    home, user = across(tcp=tcp)
    assert_round_trip(home, user, 1)
    set_mtu(hosts, 576)
    assert_round_trip(home, user, 2)


@pytest.mark.parametrize(("protocol", "size"), [("udp", 8), ("tcp", MIB)])
@pytest.mark.parametrize("family", ["ip", "ip6"])
def test_a_service_level_is_the_dscp_in_both_directions(hosts, across, family, protocol, size):
    for host in hosts:
        if family == "ip6":
            host.use_only_ipv6()
        host.filter(f"meta l4proto {protocol} {family} dscp 11 counter")
    _, user = across()
    user.write_at_level(0, size)
    assert [host.dropped() for host in hosts] == [0, 0]
    wait_until(lambda: user.write_at_level(11, size) or all(host.dropped() for host in hosts))


@pytest.mark.slow
def test_a_slow_link_is_not_given_bytes_that_would_expire_on_the_way(hosts, across):
    hosts[1].run("tc qdisc add dev eth0 root tbf rate 1500kbit burst 16k latency 50ms")
    home, user = across()
    user.warm()
    data = bytes(pattern(768 * KIB))
    assert user.streamed_by("write", data) > 0.9 * len(data)
    assert user.counters()["bytes_sent"] < 1.1 * len(data)
    assert home.checksum() == zlib.crc32(data.ljust(SIZE, b"\0"))


def choose_congestion_control(host, name):
    if name not in Path("/proc/sys/net/ipv4/tcp_allowed_congestion_control").read_text().split():
        pytest.skip(f"a namespace may not have {name} as its default")
    host.run(f"sysctl -w net.ipv4.tcp_congestion_control={name}")


def congestion_control(host):
    (name,) = {"bbr", "cubic", "reno"} & set(host.run("ss -Hti state established").split())
    return name


def test_bbr_is_set_aside_on_a_short_path_until_that_drops_packets(hosts, across):
    far, near = hosts
    for host in hosts:
        choose_congestion_control(host, "bbr")
    home, user = across()
    user.warm()
    assert "bbr" not in (congestion_control(near), congestion_control(far))
    far.filter("meta l4proto tcp numgen inc mod 20 == 0 drop")
    wait_until(lambda: user.write(bytes(SIZE)) or congestion_control(near) == "bbr")
    assert_round_trip(home, user, 1)


def test_another_choice_of_congestion_control_is_left_alone(hosts, across):
    choose_congestion_control(hosts[1], "reno")
    _, user = across()
    user.warm()
    assert user.streamed_by("write", bytes(SIZE)) == SIZE
    assert congestion_control(hosts[1]) == "reno"


def test_the_port_turns_away_whatever_is_no_peer(spawn, tmp_path):
    key = str(KeyFile(tmp_path / "key"))
    home = spawn().make(Home, "alloc", SIZE, path="wire", key=key)
    user = spawn().make(Streamer, home.grant(), key=key)
    user.count(1)
    unknown_channel = struct.pack(">4sII16x", b"UBT\1", 1, 2)
    for words in (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", unknown_channel):
        with socket.create_connection(tcp_port(home), MAX_WAIT) as stranger:
            stranger.sendall(words)
            with suppress(ConnectionResetError):
                assert stranger.recv(1) == b""

    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(tcp_port(home), MAX_WAIT))
        user.warm()
        assert len(os.listdir(f"/proc/{home.process.pid}/fd")) < 200
    assert_round_trip(home, user, 1)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_with_no_key_another_user_gets_no_stream(spawn):
    home, process = spawn().make(Home, "alloc", SIZE, path="wire"), spawn()
    process.call(become_another_user)
    user = process.make(User, home.grant())
    assert_round_trip(home, user, 1)
    assert user.counters()["streams_opened"] == 0
