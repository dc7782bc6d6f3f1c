import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import keepers
from support.processes import wait_until

import softub
from softub._coord import _keeper
from softub._core import _native

SHELF = """
import os
import softub
from softub._coord._keeper_service import Answer, Service

class Shelf(Service):
    def __init__(self, broken=False):
        if broken:
            raise softub.InvalidSetting("no shelf today")
        self.fds = []

    def handle(self, client, request, fds):
        if request["op"] == "put":
            self.fds.append(fds.pop())
            return {}
        if not self.fds:
            raise softub.LimitReached("the shelf is bare")
        return Answer({}, [self.fds.pop()])

    def is_empty(self):
        return not self.fds
"""


@pytest.fixture(autouse=True)
def _shelf(tmp_path, monkeypatch):
    (tmp_path / "shelf.py").write_text(SHELF)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with keepers.private_keepers():
        yield


def connect(**arguments):
    return _keeper.connect("shelf", "shelf:Shelf", **arguments)


def test_a_keeper_holds_a_descriptor_between_clients_and_exits_when_empty():
    assert _keeper.find("shelf") is None
    with connect() as first, open(_native.memfd_create("kept"), "wb", buffering=0) as kept:
        kept.write(b"still here")
        first.exchange({"op": "put"}, [kept.fileno()])
    with connect() as second:
        _, (fd,) = second.exchange({"op": "take"})
        with open(fd, "rb") as taken:
            assert os.pread(taken.fileno(), 99, 0) == b"still here"
        with pytest.raises(softub.LimitReached, match="bare"):
            second.call("take")
    wait_until(lambda: not keepers.names())


def test_starters_that_race_meet_one_keeper_and_learn_of_its_death():
    with ThreadPoolExecutor() as threads:
        connections = list(threads.map(lambda _: connect(), range(3)))
    (pid,) = {connection.pid for connection in connections}
    keepers.end(pid, signal.SIGKILL)
    for connection in connections:
        with connection, pytest.raises(softub.PeerLost, match="shelf"):
            connection.call("take")


def test_a_failure_to_start_reaches_the_starter():
    with pytest.raises(softub.InvalidSetting, match="no shelf today"):
        connect(broken=True)


def test_bad_requests_are_refused_and_the_keeper_goes_on():
    with connect(), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.connect(_keeper.address_of("shelf"))
        _keeper.receive(line)
        for request, complaint in [
            (b'{"softub":2}', "version 2"),
            (b"\xff[", "not a message"),
            (b"", "empty"),
            (b'{"softub":1,"op":"take"}', "bare"),
        ]:
            line.send(request)
            assert complaint in _keeper.receive(line)[0]["message"]
