"""Datagrams that are not a peer's packets are dropped and counted."""

import random
import socket
from dataclasses import replace

import pytest
from support.processes import MAX_WAIT, wait_until

import softub

DROPS = ("icrc_errors", "malformed", "unexpected")


@pytest.fixture
def stranger():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as stranger:
        stranger.bind(("127.0.0.1", 0))
        stranger.settimeout(MAX_WAIT)
        yield stranger


def assert_dropped(stranger, home, datagrams):
    host, port = home.address().split(":")

    def dropped():
        counters = home.counters()
        return sum(counters[name] for name in DROPS)

    expected = dropped()
    # In small batches, so that the kernel has room for them all.
    for start in range(0, len(datagrams), 20):
        for datagram in datagrams[start : start + 20]:
            stranger.sendto(datagram, (host, int(port)))
            expected += 1
        wait_until(lambda expected=expected: dropped() == expected, timeout=10)
    assert not any(home.peek())


def test_noise(stranger, home, remote):
    generator = random.Random(1)
    sizes = [*range(100), 1500, 9000, 65_507]
    assert_dropped(
        stranger, home, [make(n) for n in sizes for make in (generator.randbytes, bytes)]
    )
    assert remote.fetch_add(0, 1) == 0


def test_a_real_packet_cut_short_or_out_of_place(stranger, home, remote):
    ticket = home.grant()
    misdirected = replace(ticket, eid=f"{ticket.eid[:-4]}{stranger.getsockname()[1]:04x}")
    with softub.open(path="wire", timeout=0.05) as device, pytest.raises(softub.PeerLost):
        device.import_segment(misdirected)
    hello = stranger.recv(65536)

    assert_dropped(stranger, home, [hello[:n] for n in range(len(hello))] + [hello, hello + b"\0"])

    assert remote.fetch_add(0, 1) == 0
