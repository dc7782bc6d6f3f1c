"""What a live device does when one of its tables is full."""

import resource
import socket
from contextlib import ExitStack
from ipaddress import IPv6Address

import pytest
from support.processes import MAX_WAIT

import softub

LINKS = 4096
IDS = (1 << 20) - 1024


def reach_and_leave_a_crowded_device():
    resource.setrlimit(resource.RLIMIT_NOFILE, (3 * LINKS, 3 * LINKS))
    with ExitStack() as stack:
        crowded, other, strict = (
            stack.enter_context(softub.open(path=path, timeout=MAX_WAIT / 2))
            for path in ("auto", "auto", "direct")
        )
        ticket = crowded.alloc(8).grant()
        for _ in range(LINKS):
            caller = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            caller.connect(f"\0softub/{int(IPv6Address(ticket.eid)):032x}")

        for remote in (
            other.import_segment(ticket),
            crowded.import_segment(other.alloc(8).grant()),
        ):
            assert (remote.path, remote.fetch_add(0, 1)) == ("wire", 0)
            assert "4,096 direct links" in remote.reason
        with pytest.raises(softub.PathUnavailable, match="4,096 direct links"):
            strict.import_segment(ticket)


def test_past_its_direct_links_a_device_uses_the_wire(spawn):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 3 * LINKS:
        pytest.skip("needs more descriptors than this process may have")
    spawn().call(reach_and_leave_a_crowded_device)


def test_ids_run_out_quickly_and_low_ones_come_back_first():
    with softub.open() as device:
        native = device._native
        assert len({native.add_group(False) for _ in range(IDS)}) == IDS
        with pytest.raises(softub.LimitReached, match="1,047,552"):
            device.create_jetty()
        for number in (70_000, 2000):
            native.remove_group(number)
        assert [native.add_group(False) for _ in range(2)] == [2000, 70_000]


def test_a_list_of_buffers_has_a_limit(remote):
    remote.write([b"x"] * 65_536)
    with pytest.raises(softub.LimitReached, match="at most 65,536"):
        remote.write([b"y"] * 65_537)
    assert remote.read(65_537) == b"x" * 65_536 + bytes(1)
