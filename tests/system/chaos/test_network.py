"""The faults of the network do to plain datagrams what they say."""

import select
import socket

import pytest
from support.chaos import require
from support.processes import MAX_WAIT
from system.chaos.conductor import isolated
from system.chaos.network import Network, address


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


@pytest.mark.parametrize("hold", [True, False], ids=["delay", "partition"])
def test_a_fault_takes_one_direction_of_one_rail(hold, tmp_path):
    require()
    log = tmp_path / "log"
    assert isolated(lambda: one_way_on_one_rail(hold), log), log.read_text()
