"""A daemon's start, its race to start, its failures and its log."""

import logging
import os
import signal
import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support import keepers
from support.processes import MAX_WAIT, run_script, wait_until

import softub
from softub._coord import Child, _keeper, _log

SHELF = """
import os, threading
import softub
from softub._coord import Service, _keeper_service
from softub._core import _native

class Shelf(Service):
    def __init__(self, fault=None, max_clients=4096):
        if fault == "refuse":
            raise softub.InvalidSetting("no shelf today")
        if fault == "abort":
            os.abort()
        _keeper_service.MAX_CLIENTS = max_clients
        self.fds = []

    def handle(self, client, request):
        match request["op"]:
            case "put":
                self.fds.append(_native.memfd_create("kept"))
                os.write(self.fds[-1], request["text"].encode())
            case "take" if not self.fds:
                raise softub.LimitReached("the shelf is bare")
            case "take":
                return {"fds": [self.fds.pop()]}
            case "bug":
                return {}["missing"]
            case "thread":
                thread = threading.Thread(target=lambda: 1 / 0)
                thread.start()
                thread.join()
            case "doom":
                self.is_empty = lambda: [][0]
        return {}

    def is_empty(self):
        return not self.fds
"""


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    (tmp_path / "shelf.py").write_text(SHELF)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SOFTUB_LOG_DIR", str(tmp_path / "logs"))
    monkeypatch.chdir(tmp_path)
    with keepers.private_keepers():
        yield tmp_path / "logs"


@pytest.fixture
def log(logs):
    return logs / f"softub-keeper-{_keeper.namespace()}-shelf.log"


def connect(**arguments):
    return _keeper.connect("shelf", "shelf:Shelf", **arguments)


def test_a_keeper_holds_a_descriptor_between_clients_and_exits_when_empty(logs):
    assert _keeper.find("shelf") is None
    with connect() as first:
        first.call({"op": "put", "text": "still here"})
    with connect() as second:
        (fd,) = second.call({"op": "take"})["fds"]
        with open(fd, "rb") as taken:
            assert os.pread(taken.fileno(), 99, 0) == b"still here"
        with pytest.raises(softub.LimitReached, match="bare"):
            second.call({"op": "take"})
        assert list(logs.iterdir())
    wait_until(lambda: not keepers.names())
    wait_until(lambda: not list(logs.iterdir()))


def test_starters_that_race_meet_one_keeper_and_learn_of_its_death(log):
    with ThreadPoolExecutor() as threads:
        connections = list(threads.map(lambda _: connect(), range(3)))
    (pid,) = {connection.pid for connection in connections}
    assert os.path.samefile(log, f"/proc/{pid}/fd/2")
    keepers.end(pid, signal.SIGKILL)
    for connection in connections:
        with connection, pytest.raises(softub.PeerLost, match="shelf"):
            connection.call({"op": "take"})


def test_a_failure_to_start_reaches_the_starter():
    with pytest.raises(softub.InvalidSetting, match="no shelf today"):
        connect(fault="refuse")
    with pytest.raises(softub.Error, match="No module named 'absent'"):
        _keeper.connect("shelf", "absent:Shelf")


def test_a_crash_at_the_start_is_reported_and_logged(log):
    with pytest.raises(softub.Error, match="'shelf' died at its start"):
        connect(fault="abort")
    assert "Fatal Python error: Aborted" in log.read_text()


def test_what_python_says_before_there_is_a_log_reaches_the_starter(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "many")
    with pytest.raises(softub.Error, match=r"died at its start: .*PYTHONHASHSEED"):
        connect()


def test_a_keeper_starts_though_python_says_more_than_a_pipe_holds(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(2, bytes(1 << 20))")
    with connect() as keeper:
        assert keeper.call({"op": "nothing"}) == {"fds": []}


def test_a_child_that_is_not_ready_in_time_is_given_up_and_ended(tmp_path):
    (tmp_path / "idle.py").write_text("import signal; signal.pause()")
    with Child("the idler", "idle") as child, pytest.raises(softub.Timeout, match="the idler"):
        child.start({}, timeout=0.05)
    assert child.process.returncode == -signal.SIGKILL


def test_failures_leave_a_trace_in_a_private_log_of_bounded_size(log):
    with connect() as keeper:
        with pytest.raises(softub.Error, match="KeyError"):
            keeper.call({"op": "bug"})
        assert "in handle" in log.read_text()
        os.truncate(log, 16 << 20)
        keeper.call({"op": "thread"})
        assert log.stat().st_size < 10_000
        keeper.call({"op": "doom"})
    wait_until(lambda: not keepers.names())
    wait_until(lambda: "IndexError" in log.read_text())
    assert "ZeroDivisionError" in log.read_text()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (log.parent, log)] == [0o700, 0o600]


def test_a_flood_of_one_entry_is_cut_short_and_hides_no_other(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    caplog.handler.addFilter(limit := _log.RateLimit())

    def fail(action, times):
        for number in range(times):
            with _log.logged(action, ValueError):
                raise ValueError(number)

    try:
        fail("flood", 100)
        fail("differ", 1)
        monkeypatch.setattr(_log, "_REFILL", 1e-9)
        fail("flood", 1)
    finally:
        caplog.handler.removeFilter(limit)
    assert caplog.messages == [
        *(f"could not flood: {number}" for number in range(20)),
        "could not differ: 0",
        "could not flood: 0 (after 80 like it that were not logged)",
    ]


def test_logs_of_daemons_that_have_ended_go_once_they_are_empty_or_old(logs):
    logs.mkdir(0o700)
    for name in ("softub-recent.log", "softub-old.log", "mine.log"):
        (logs / name).write_text("trouble")
    for name in ("softub-old.log", "mine.log"):
        os.utime(logs / name, (0, time.time() - 8 * 86_400))
    (logs / "softub-killed.log").touch()
    connect().close()
    wait_until(lambda: {log.name for log in logs.iterdir()} == {"softub-recent.log", "mine.log"})


def test_a_folder_that_others_can_write_to_gets_no_log(logs, monkeypatch):
    logs.mkdir()
    logs.chmod(0o777)
    with pytest.raises(softub.InvalidSetting, match=r"SOFTUB_LOG_DIR.*only this user"):
        connect()
    # Nobody chose the default, so it does not stop a daemon.
    monkeypatch.delenv("SOFTUB_LOG_DIR")
    monkeypatch.setattr(_log, "_DEFAULT_FOLDER", str(logs))
    with _log.log_file("shelf") as file:
        assert file.name == os.devnull
    assert not list(logs.iterdir())


def test_one_client_too_many_is_refused_until_another_leaves():
    with connect(max_clients=2) as first, ExitStack() as stack:
        stack.callback(keepers.end, first.pid)
        second = stack.enter_context(connect())
        with pytest.raises(softub.LimitReached, match="2 clients"):
            connect()
        second.close()

        def is_admitted():
            try:
                return stack.enter_context(connect())
            except softub.LimitReached:
                return None

        wait_until(is_admitted)


def test_a_forked_child_cannot_use_its_parents_connection():
    done = run_script("""
        import os
        from softub._coord import keepers

        keeper = keepers.connect("shelf", "shelf:Shelf")
        if os.fork():
            os.wait()
        print(keeper.call({"op": "nothing"}))
    """)
    assert done.stdout == "{'fds': []}\n"
    assert "inherited through fork" in done.stderr


def test_bad_requests_are_refused_and_the_keeper_goes_on():
    with connect() as keeper, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as raw:
        raw.settimeout(MAX_WAIT)
        raw.connect(_keeper.address_of("shelf"))
        assert raw.recv(999) == b'{"softub":1,"pid":%d}' % keeper.pid
        for request, complaint in [
            (b'{"softub":2}', b"version 2"),
            (b"\xff[", b"not a message"),
            (b"", b"not a message"),
            (b" " * 140_000, b"over 131,072 bytes"),
            (b'{"softub":1,"op":"take"}', b"bare"),
        ]:
            raw.send(request)
            assert complaint in raw.recv(999)
        socket.send_fds(raw, [b'{"softub":1,"op":"take"}'], [raw.fileno()])
        assert b"more descriptors" in raw.recv(999)
