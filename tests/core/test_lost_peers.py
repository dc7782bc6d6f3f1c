"""A peer that dies, stops or is replaced."""

import os
import shutil
import time
from pathlib import Path

import pytest
from support.homes import Home
from support.processes import wait_until
from support.users import User

import softub


def assert_lost(remote):
    for request in (
        lambda: remote.write(b"x"),
        lambda: remote.write(bytes(remote.size)),
        lambda: remote.read(1),
        lambda: remote.fetch_add(0, 1),
    ):
        with pytest.raises(softub.PeerLost):
            request()


def test_a_killed_peer_is_lost_and_others_are_not(spawn, device, home, remote):
    other = device.import_segment(spawn().make(Home).grant())
    ticket, address = home.grant(), home.address()

    home.process.kill()

    assert_lost(remote)
    with pytest.raises(softub.PeerLost, match=f"import of a segment on {address}.*exited"):
        device.import_segment(ticket)
    assert [other.fetch_add(0, 1) for _ in range(3)] == [0, 1, 2]


def test_a_peer_killed_in_mid_stream(spawn, path, home):
    user = spawn().make(User, home.grant(), path=path)
    user.start("stream")
    wait_until(lambda: home.peek(1) != b"\0")
    home.process.kill()
    with pytest.raises(softub.PeerLost):
        user.process.result()


def test_a_user_killed_in_mid_stream(spawn, path, home, remote):
    ticket = home.grant()
    user = spawn().make(User, ticket, path=path)
    user.start("stream")
    wait_until(lambda: home.peek(1) != b"\0")
    user.process.kill()
    home.revoke(ticket)
    remote.write(b"still here")
    assert home.peek(10) == b"still here"


def test_all_outstanding_work_fails_in_order(home, inbox, remote, jetty):
    home.process.stop()
    jetty.post_send(inbox, b"holds up the rest", wr_id=0)
    for n in range(1, 50):
        jetty.post_write(remote, bytes(remote.size), wr_id=n)
    home.process.kill()
    done = jetty.wait(50)
    assert [(c.wr_id, type(c.error)) for c in done] == [(n, softub.PeerLost) for n in range(50)]


def test_a_peer_that_closes_its_device(home, remote):
    home.close()
    assert_lost(remote)


def test_a_successor_on_the_same_port(spawn, device, home, remote, memory):
    old_ticket, address = home.grant(), home.address()
    home.process.kill()
    successor = spawn().make(Home, memory, address=address)

    device.import_segment(successor.grant()).write(b"new")

    assert_lost(remote)
    with pytest.raises(softub.PeerLost, match="new ticket"):
        device.import_segment(old_ticket)
    assert successor.peek().rstrip(b"\0") == b"new"


def test_a_peer_that_execs_is_lost_though_its_pid_lives(home, remote):
    home.process.start(os.execv, shutil.which("sleep"), ["sleep", "60"])
    command = Path(f"/proc/{home.process.pid}/cmdline")
    wait_until(lambda: command.read_bytes().startswith(b"sleep"))
    assert_lost(remote)


def test_a_stopped_peer_is_lost_after_the_timeout_until_it_resumes(spawn, path):
    home, other = spawn().make(Home, "register"), spawn().make(Home, "register")
    with (
        softub.open(path=path, timeout=1) as device,
        softub.open(path=path, timeout=3600) as patient,
    ):
        remote, healthy = (device.import_segment(end.grant()) for end in (home, other))
        ticket, jetty = home.grant(), device.create_jetty()
        theirs, waiting = patient.import_segment(ticket), patient.create_jetty()
        home.process.stop()
        waiting.post_atomic(theirs, "add", 16, 1)

        began = time.monotonic()
        # Only the Home can do an atomic on registered memory, whichever the path.
        jetty.post_atomic(remote, "add", 0, 1, wr_id="stopped")
        jetty.post_atomic(healthy, "add", 0, 1, wr_id="healthy")
        first, second = jetty.wait(2)
        assert time.monotonic() - began >= 0.99
        assert (first.wr_id, first.ok) == ("healthy", True)
        assert isinstance(second.error, softub.PeerLost)
        with pytest.raises(softub.PeerLost, match="did not answer for 1 s"):
            device.import_segment(ticket)
        assert waiting.poll() == []

        home.process.resume()
        assert waiting.wait()[0].ok
        assert remote.fetch_add(8, 1) == 0
        assert device.import_segment(ticket).fetch_add(8, 1) == 1


def test_the_default_timeout_is_five_minutes():
    with softub.open() as device:
        assert device.timeout == 300
