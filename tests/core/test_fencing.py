"""Real processes: a pause costs time, and a request that has failed never lands."""

import asyncio
import threading
import time

import pytest
from support.homes import Home, pattern
from support.keys import KeyFile
from support.processes import MAX_WAIT, run_script, wait_until
from support.users import User

import softub


def give_up(device, remote):
    with pytest.raises(softub.PeerLost):
        remote.fetch_add(0, 1)


def close_the_jetty(device, remote):
    with device.create_jetty() as jetty:
        jetty.post_atomic(remote, "add", 0, 1)


def close_the_device(device, remote):
    with device:
        (jetty := device.create_jetty()).post_atomic(remote, "add", 0, 1)
        assert jetty.poll() == []


def cancel_the_task(device, remote):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(remote.atomic_async("add", 0, 1), 0.01))


@pytest.mark.parametrize("end", [give_up, close_the_jetty, close_the_device, cancel_the_task])
@pytest.mark.parametrize("way", ["ring", "wire", "keyed"])
def test_a_stopped_home_does_not_execute_what_has_failed(spawn, tmp_path, way, end):
    key = str(KeyFile(tmp_path / "key").path) if way == "keyed" else ""
    settings = {"path": "auto" if way == "ring" else "wire", "key": key}
    # Atomics on registered memory are packets on either path.
    home = spawn().make(Home, "register", **settings)
    with softub.open(timeout=0.6, **settings) as device:
        remote = device.import_segment(home.grant())
        remote.fetch_add(0, 5)
        with home.process.stopped():
            end(device, remote)
    with softub.open(**settings) as device:
        assert device.import_segment(home.grant()).fetch_add(0, 0) == 5


@pytest.mark.slow
@pytest.mark.parametrize("who", ["home", "user"])
def test_a_pause_in_mid_stream_loses_and_repeats_nothing(spawn, path, who):
    home = spawn().make(Home, "register")
    user = spawn().make(User, home.grant(), path=path)
    user.start("count", 20_000)
    wait_until(home.word)
    with {"home": home, "user": user}[who].process.stopped():
        time.sleep(6)
    assert user.process.result() == list(range(20_000))


def test_an_initiators_own_pause_is_not_held_against_its_peer(spawn):
    home = spawn().make(Home)
    user = spawn().make(User, home.grant(), path="wire", timeout=2)
    with home.process.stopped():
        user.start("count", 1)
        time.sleep(0.1)
        with user.process.stopped():
            time.sleep(2.1)
        time.sleep(0.1)
    assert user.process.result() == [0]


def test_a_peer_that_is_killed_while_stopped_is_not_waited_for(spawn, path):
    home = spawn().make(Home, "register")
    with softub.open(path=path) as device:
        assert device.timeout > MAX_WAIT
        remote, jetty = device.import_segment(home.grant()), device.create_jetty()
        home.process.stop()
        jetty.post_atomic(remote, "add", 0, 1)
        time.sleep(0.3)
        home.process.kill()
        assert isinstance(jetty.wait(1, MAX_WAIT)[0].error, softub.PeerLost)


def test_imports_and_pings_keep_their_callers_deadline(spawn, path):
    home = spawn().make(Home)
    ticket = home.grant()
    with softub.open(path=path) as device:
        with home.process.stopped():
            with pytest.raises(softub.Timeout, match=r"import of a segment on .* in 0.05 s"):
                device.import_segment(ticket, timeout=0.05)
            with pytest.raises(softub.Timeout):
                device.ping(ticket.eid, timeout=0.05)
        device.import_segment(ticket, timeout=MAX_WAIT).write(b"x")
        assert home.peek(1) == b"x"


@pytest.mark.slow
def test_a_long_wait_names_the_silent_peer_once(spawn, path):
    home = spawn().make(Home)
    ticket, address = home.grant(), home.address()
    script = """
        import contextlib, sys, softub

        with contextlib.suppress(softub.Timeout):
            softub.open(path=sys.argv[1]).import_segment(sys.argv[2], timeout=7)
    """
    with home.process.stopped():
        (line,) = run_script(script, path, str(ticket)).stderr.splitlines()
    assert line.startswith(f"softub: {address} has not answered for ")
    assert "given up after 300 s (SOFTUB_TIMEOUT)" in line


@pytest.mark.slow
def test_a_home_stopped_in_mid_packet_does_not_finish_it_over_a_direct_write(spawn, tmp_path):
    # With a key, the Home spends most of its time between reading packets and storing them.
    size, key = 1 << 16, str(KeyFile(tmp_path / "key").path)
    home = spawn().make(Home, size=size, key=key)
    with softub.open(path="wire", timeout=0.2, key=key) as far, softub.open(key=key) as near:
        direct = near.import_segment(home.grant())
        for turn in range(25):
            wire, old, new = (
                far.import_segment(home.grant()),
                pattern(size),
                pattern(size, turn + 1),
            )

            def stream(wire=wire, old=old):
                with pytest.raises(softub.PeerLost):
                    wire.write_many([(0, old)] * 200_000)

            received = home.counters()["bytes_received"]
            (failing := threading.Thread(target=stream)).start()
            wait_until(lambda n=received: home.counters()["bytes_received"] > n + size)
            time.sleep(0.005)
            with home.process.stopped():
                failing.join()
                (later := threading.Thread(target=direct.write, args=[new])).start()
                later.join(0.05)
            later.join()
            far.ping(home.grant().eid)
            assert home.peek() == new
