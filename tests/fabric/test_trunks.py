"""One trunk between two live networks, through a relay on loopback that mistreats datagrams."""

import contextlib
import heapq
import itertools
import random
import select
import socket
import time

import pytest
from support.processes import MAX_WAIT

from softub._core import _native
from softub._topology._model import Link
from softub._topology._settings import Settings

LOOPBACK = "127.0.0.1"
# NTH16 for enumeration, then a Scan Header for one hop by port 0.
ONE_HOP = bytes(7) + b"\1" + bytes(4) + bytes([0, 1, 1, 0]) + bytes(4)
# The delay of each copy of a datagram.
FATES = {
    "lost": lambda rng: [] if rng.random() < 0.03 else [0],
    "late": lambda rng: [0.003 * (rng.random() < 0.05)],
    "repeated": lambda rng: [0, rng.choice([0, 0.005])] if rng.random() < 0.2 else [0],
    "distant": lambda rng: [0.04],
}


def bound(stack):
    sock = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    sock.bind((LOOPBACK, 0))
    return sock


def end_of_trunk(stack, relay):
    """A network of one node whose trunk leads to `relay`, and its own port."""
    with contextlib.ExitStack() as briefly:
        port = bound(briefly).getsockname()[1]
    network = _native.Network(Settings(), live=True)
    stack.callback(network.close)
    network.add_node(1, 1)
    network.open_trunks(0x7F000001 << 16 | port, 1, None, False)
    network.add_trunk(0, 0, 0, Link(0, 0, 0, 0), 0x7F000001 << 16 | relay.getsockname()[1])
    return network, port


@pytest.mark.slow
@pytest.mark.parametrize("fate", FATES)
def test_each_packet_arrives_once_and_in_order(fate):
    rng, serials, held = random.Random(1), itertools.count(), []
    count, sent, arrived = 1000, 0, []
    with contextlib.ExitStack() as stack:
        relays = [bound(stack), bound(stack)]
        (near, far), ports = zip(*(end_of_trunk(stack, relay) for relay in relays), strict=True)
        deadline = time.monotonic() + MAX_WAIT
        while len(arrived) < count and (now := time.monotonic()) < deadline:
            for relay in select.select(relays, [], [], 0.0005)[0]:
                datagram, side = relay.recv(65536), 1 - relays.index(relay)
                for delay in FATES[fate](rng):
                    heapq.heappush(held, (now + delay, next(serials), side, datagram))
            while held and held[0][0] <= now:
                _, _, side, datagram = heapq.heappop(held)
                relays[side].sendto(datagram, (LOOPBACK, ports[side]))
            if near.port(0, 0)["up"] and sent < min(count, len(arrived) + 64):
                near.send(0, ONE_HOP + sent.to_bytes(4))
                sent += 1
            arrived += [event[3][-4:] for event in far.take_events() if event[0] == "management"]
        assert arrived == [number.to_bytes(4) for number in range(count)]
        assert far.counters(0)[0]["link_downs"] == 0
