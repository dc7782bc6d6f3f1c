"""Windows whose memory is taken away."""

import threading

import numpy as np
import pytest
from support.homes import pattern
from support.processes import wait_until
from support.windows import MIB, PAGE, Mapper, as_array, filled_home, mapped

import softub

CALLS = {
    "flush": lambda window: window.flush(),
    "invalidate": lambda window: window.invalidate(),
    "prefetch": lambda window: window.prefetch(0, 1),
    "own": lambda window: window.own("read").__enter__(),
}


@pytest.mark.parametrize("first", CALLS)
def test_after_revocation_the_next_call_raises(home, connect, kind, first):
    ticket = home.grant()
    remote = connect(ticket, kind)
    window = mapped(remote, kind=kind)
    assert window.buffer[0] == pattern(MIB)[0]
    home.revoke(ticket)
    for call in (CALLS[first], *CALLS.values()):
        with pytest.raises(softub.AccessDenied, match=r"window has failed.*revoked"):
            call(window)
    window.close()
    with pytest.raises(softub.AccessDenied, match="revoked"):
        remote.map(kind=kind)


def test_a_revoked_user_neither_sees_nor_changes_the_next_tenants_bytes(home, connect, kind):
    ticket = home.grant()
    window = connect(ticket, kind).map(kind=kind)
    kept = connect(home.grant(), kind).map(kind=kind)
    window.prefetch(0, PAGE)
    array = as_array(window)
    home.revoke(ticket)
    home.poke(b"S" * MIB)

    assert array[:PAGE].data == (bytes(PAGE) if kind == "shared" else pattern(MIB)[:PAGE])
    assert not array[PAGE:].any()
    array[:] = 1
    with pytest.raises(softub.AccessDenied):
        window.close()
    with kept.own("read"):
        assert home.peek() == kept.buffer == b"S" * MIB


def test_revocation_under_a_thread_that_keeps_storing(home, connect):
    ticket = home.grant()
    array, stop = as_array(connect(ticket, "shared").map()), threading.Event()

    def store():
        while not stop.is_set():
            array.fill(1)

    thread = threading.Thread(target=store)
    thread.start()
    try:
        wait_until(lambda: home.peek(1, MIB - 1) == b"\1")
        home.revoke(ticket)
        home.poke(b"S" * MIB)
        array.fill(1)
    finally:
        stop.set()
        thread.join()
    assert home.peek() == b"S" * MIB


def test_revocation_waits_for_a_shared_window_to_be_given_up(new_home, spawn):
    home = new_home(timeout=0.2)
    tickets = [home.grant(), home.grant()]
    stopped, dead = (spawn().make(Mapper, ticket, timeout=30) for ticket in tickets)
    for mapper, ticket in zip((stopped, dead), tickets, strict=True):
        mapper.process.stop()
        with pytest.raises(softub.Timeout):
            home.revoke(ticket)
    stopped.process.resume()
    dead.process.kill()

    def revoked():
        try:
            return [home.revoke(ticket) for ticket in tickets]
        except softub.Timeout:
            return False

    wait_until(revoked)
    stopped.store(b"late")
    assert home.peek() == pattern(MIB)


@pytest.mark.parametrize("end", ["kill", "close"])
def test_a_home_that_has_gone(spawn, connect, kind, end):
    home = spawn().make(filled_home)
    window = connect(home.grant(), kind).map(kind=kind)
    window.prefetch(0, PAGE)
    array = as_array(window)
    home.process.kill() if end == "kill" else home.close()
    seen = array.copy()
    assert ((seen == 0) | (seen == np.array(pattern(MIB)))).all()
    errors = softub.PeerLost if end == "kill" else (softub.PeerLost, softub.AccessDenied)
    with pytest.raises(errors, match="window has failed"):
        window.flush()
    assert not array[PAGE:].any()


def test_zeros_from_a_silent_home_are_never_written_back(spawn, connect):
    home = spawn().make(filled_home)
    remote = connect(home.grant(), timeout=1)
    window = remote.map(max_resident=MIB // 8)
    array = as_array(window)
    array[:4] = 7
    home.process.stop()
    assert array[-1] == 0
    home.process.resume()
    array[PAGE:] += 1
    with pytest.raises(softub.PeerLost, match="did not answer for 1 s"):
        window.flush()
    with pytest.raises(softub.Closed, match="window that has failed"):
        remote.write(array[:8])
    assert array[:4].tolist() == [7] * 4
    assert home.peek() == pattern(MIB)


def test_a_home_that_leaves_after_the_last_use_is_no_error(home, connect, kind):
    with connect(home.grant(), kind).map(kind=kind) as window:
        with window.own("write"):
            window.buffer[0] = 1
        home.close()
    assert home.peek(1) == b"\1"


def test_a_failure_in_a_block_is_raised_as_it_ends(home, connect, kind):
    ticket = home.grant()
    window = connect(ticket, kind).map(kind=kind)
    with pytest.raises(softub.AccessDenied), window.own("write"):
        home.revoke(ticket)


def test_an_injected_failure_strikes_a_fetch(home, connect):
    remote = connect(home.grant())
    window = remote.map()
    remote._device.inject("status=rem_data_poison")
    assert window.buffer[:8] == bytes(8)
    with pytest.raises(softub.RequestFailed, match="poisoned"):
        window.invalidate()
