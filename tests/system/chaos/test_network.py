"""The faults of the network do what they say, to plain datagrams and to a device's streams."""

import select
import socket

import pytest
from support.chaos import require
from support.homes import pattern
from support.processes import MAX_WAIT, wait_until
from system.chaos.conductor import isolated
from system.chaos.network import Network, address

import softub


def one_way_on_one_rail(hold):
    network = Network(2)

    def bound(host, rail):
        network.enter(host)
        end = socket.socket(type=socket.SOCK_DGRAM)
        end.bind((address(host, rail), 0))
        end.settimeout(MAX_WAIT)
        return end

    def passes(source, destination, data):
        source.sendto(data, destination.getsockname())
        return destination.recv(100) == data

    faulty, sound, far = bound(0, 0), bound(0, 1), bound(1, 0)
    network.enter(None)
    network.divert(0, [(address(0, 0), address(1, 0))], hold=hold)
    early = [b"%d" % number for number in range(20)]
    for data in early:
        faulty.sendto(data, far.getsockname())
    assert not select.select([far], [], [], 0.2)[0]
    assert passes(sound, far, b"another rail")
    assert passes(far, faulty, b"the other way")

    network.restore(0)
    assert passes(faulty, far, b"overtakes")
    assert network.release(0) == len(early)
    if hold:
        assert [far.recv(100) for _ in early] == early
    assert passes(faulty, far, b"afterwards")


def bulk_data_on_a_stream(hold):
    network, size = Network(2), 72 << 10

    def opened(host):
        network.enter(host)
        return softub.open(path="wire", address=address(host), trusted=True)

    home, user = opened(1), opened(0)
    segment = home.alloc(size)
    remote = user.import_segment(segment.grant())
    wait_until(lambda: remote.write(bytes(size)) or user.counters()["bytes_streamed"])

    network.enter(None)
    network.divert(0, [(address(0), address(1))], hold=hold)
    network.enter(0)
    jetty = user.create_jetty()
    jetty.post_write(remote, pattern(size))
    wait_until(lambda: user.counters()["streams_lost"])
    assert not any(segment.buffer)

    network.enter(None)
    network.restore(0)
    network.enter(0)
    assert jetty.wait()[0].ok
    assert bytes(segment.buffer) == bytes(pattern(size))
    remote.write(bytes(size))
    network.enter(None)
    assert network.release(0)
    network.enter(0)
    assert not any(remote.read(size))


@pytest.mark.parametrize("hold", [True, False], ids=["delay", "partition"])
@pytest.mark.parametrize(
    "traffic", [one_way_on_one_rail, pytest.param(bulk_data_on_a_stream, marks=pytest.mark.slow)]
)
def test_a_fault_takes_what_goes_its_way(traffic, hold, tmp_path):
    require()
    log = tmp_path / "log"
    assert isolated(lambda: traffic(hold), log), log.read_text()
