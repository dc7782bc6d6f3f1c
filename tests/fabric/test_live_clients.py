"""What a running part makes of its clients, well-behaved or not."""

import json
import os
import re
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.managed import CLOS, assert_bytes_move, endpoints
from support.processes import MAX_WAIT
from support.topologies import parse

import softub
import softub.fabric
from softub.fabric._live._protocol import address_of
from softub.fabric._live._server import MAX_CLIENTS

NOBODY = 65534


@pytest.fixture(scope="module")
def fabric():
    with softub.fabric.start(parse(f'shape = "{CLOS}"\n[endpoints.vault]\npartition = "a"')) as up:
        yield up


def connected(address):
    client = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    client.connect(address)
    client.settimeout(MAX_WAIT)
    return client


def answer_to(message, address):
    with connected(address) as client:
        try:
            client.send(message)
            return client.recv(1 << 16)
        except ConnectionError:
            return b""


def test_variables_place_a_device_but_not_those_that_the_handle_opens(fabric, monkeypatch):
    for key, value in {"FABRIC": fabric.name, "NODE": "host2", "NAME": "placed"}.items():
        monkeypatch.setenv(f"SOFTUB_{key}", value)
    with softub.open() as placed:
        monkeypatch.setenv("SOFTUB_PARTITION", "other")
        monkeypatch.setenv("SOFTUB_PATH", "direct")
        with fabric.open("host0") as plain:
            assert endpoints(fabric)["placed"]["node"] == "host2"
            assert_bytes_move(plain, placed)


@pytest.mark.parametrize("node", [None, "leaf0", "host9"])
def test_a_device_with_no_host_is_told_the_hosts(fabric, node):
    with pytest.raises(softub.InvalidSetting, match=r"are host0, host1, host2, host3$"):
        softub.open(fabric=fabric.name, node=node)


def test_refusals_are_the_errors_of_virtual_time_and_use_up_nothing(fabric):
    with fabric.open("host1", name="one"), pytest.raises(softub.InvalidSetting, match="in use"):
        fabric.open("host2", name="one")
    with pytest.raises(softub.AccessDenied, match=r"change the topology$"):
        fabric.open("host1", name="vault", partition="b")
    with pytest.raises(softub.InvalidSetting, match="an endpoint's name must be"):
        softub.open(fabric=fabric.name, node="host1", name="a b")
    with pytest.raises(softub.InvalidSetting, match=r"change the topology$"):
        softub.open(fabric=fabric.name, node="host1", name="vault", partition="b")
    with ExitStack() as stack:
        for _ in range(63):
            stack.enter_context(fabric.open("host1"))
        with pytest.raises(softub.LimitReached, match="63 Entities"):
            fabric.open("host1")


def test_a_name_is_free_as_soon_as_its_device_has_closed(fabric):
    eids = set()
    for turn in range(20):
        with fabric.open(f"host{turn % 4}", name="restless") as device:
            eids.add(device.eid)
    assert len(eids) == 1


def test_a_name_is_free_though_a_starting_child_has_a_copy_of_its_socket(fabric):
    def sockets():
        return {int(fd.name) for fd in Path("/proc/self/fd").iterdir() if fd.is_socket()}

    before = sockets()
    with fabric.open("host0", name="copied"):
        copies = [os.dup(fd) for fd in sockets() - before]
    try:
        assert copies
        fabric.open("host1", name="copied").close()
    finally:
        for fd in copies:
            os.close(fd)


def test_tickets_and_access_lists_go_through_the_ubfm(fabric):
    fabric.allow("store", "web-*")
    with (
        fabric.open("host0", name="store") as store,
        fabric.open("host3", name="web-1") as web,
        fabric.open("host3", name="stranger") as stranger,
    ):
        segment = store.alloc(8)
        fabric.publish(store, "prices", segment.grant())
        web.import_segment(fabric.fetch(web, "prices")).write(b"42")
        assert segment.buffer[:2] == b"42"
        with pytest.raises(softub.AccessDenied):
            fabric.fetch(stranger, "prices")
    with pytest.raises(softub.LimitReached, match="give fewer names"):
        fabric.allow("store", ["a" * 48] * 2000)


@pytest.mark.parametrize(
    ("message", "answer"),
    [
        (b"attach 2\nnode=host0", "^refused .*another version"),
        (b"attach 1\nnode=\xff\xfe", "^refused it has no host"),
        (b"\xff" * 100_000, "not a message"),
        (b"[" * 50_000, "not a message"),
        (b'{"softub": 2, "op": "hello"}', "version 2"),
        ({}, "does not understand"),
        ({"op": "link", "a": 0, "b": 99, "up": False}, "does not understand"),
        ({"op": "presence", "node": -1, "present": False}, "does not understand"),
        ({"op": "counters", "node": "host0"}, "does not understand"),
        ({"op": "ask", "request": {}, "seconds": float("nan")}, "does not understand"),
        ({"op": "ask", "request": {"op": []}, "seconds": 30.0}, "has no operation"),
        ({"op": "ask", "request": {"to": [[]]}, "seconds": 30.0}, "does not understand"),
        ({"op": "ask", "request": {"op": "attach"}, "seconds": 30.0}, "an Entity is from"),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_rubbish_is_refused(fabric, message, answer):
    if isinstance(message, dict):
        message = json.dumps({"softub": 1} | message).encode()
    assert re.search(answer, answer_to(message, address_of(fabric.name)).decode())
    assert fabric.describe()["ubfm"]["term"] == 1


def test_clients_that_stall_or_leave_hold_nobody_up(fabric):
    address = address_of(fabric.name)
    with ExitStack() as stack:
        silent = [stack.enter_context(connected(address)) for _ in range(MAX_CLIENTS + 8)]
        deaf = stack.enter_context(connected(address))
        deaf.send(b'{"softub":1,"op":"hello"}\n')
        with connected(address) as hasty:
            hasty.send(b"attach 1\nnode=host0")
        with fabric.open("host0") as user, fabric.open("host3") as home:
            assert_bytes_move(user, home)
        assert silent[0].recv(1) == b""
        # The newest is still being waited for, so the others were served beside it.
        silent[-1].send(b'{"softub":1,"op":"unsettled"}\n')
        assert silent[-1].recv(100) == b'{"softub":1,"ports":[]}\n'


def listen_as(uid, address):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    os.setuid(uid)
    listener.bind(address)
    listener.listen()
    return listener.detach()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_neither_end_talks_to_another_user(fabric, spawn):
    other = spawn()
    name = f"{fabric.name}-other"
    other.call(listen_as, NOBODY, address_of(name))
    with pytest.raises(softub.InvalidSetting, match="another user's"):
        softub.fabric.connect(name)
    for message in (b"attach 1\nnode=host0", b'{"softub":1,"op":"down"}\n'):
        assert other.call(answer_to, message, address_of(fabric.name)) == b""
    assert fabric.describe()["nodes"]
