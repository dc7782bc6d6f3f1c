import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.observing import is_readable
from support.processes import MAX_WAIT

import softub


@pytest.fixture(autouse=True)
def _receives(receiver):
    for _ in range(8):
        receiver.post_recv(bytearray(1))


def test_arming_asks_for_one_wake_up(receiver, send):
    assert send(receiver).ok
    assert not is_readable(receiver)
    receiver.arm()
    assert is_readable(receiver)
    receiver.poll()
    receiver.arm()
    assert not is_readable(receiver)
    assert send(receiver).ok
    assert is_readable(receiver)


def test_a_sleeping_sender_is_woken(jetty, remote):
    for number in range(50):
        jetty.post_write(remote, b"x", wr_id=number)
        jetty.arm()
        assert is_readable(jetty, MAX_WAIT)
        assert [done.wr_id for done in jetty.poll()] == [number]


@pytest.mark.parametrize("within", [None, 3600])
def test_a_count_holds_the_wake_up_back(receiver, send, within):
    receiver.arm(3, within=within)
    assert [send(receiver).ok and is_readable(receiver) for _ in range(3)] == [False, False, True]


def test_fewer_will_do_after_the_period(receiver, send):
    receiver.arm(3, within=0.05)
    assert not is_readable(receiver, 0.06)
    start = time.monotonic()
    assert send(receiver).ok
    assert is_readable(receiver, MAX_WAIT)
    assert time.monotonic() - start >= 0.05


def test_only_solicited_messages_wake_a_receiver_that_says_so(jetty, remote, inbox, receiver, send):
    receiver.arm(solicited=True)
    assert send(receiver).ok
    assert not is_readable(receiver)
    assert send(receiver, solicited=True).ok
    assert is_readable(receiver)
    assert len(receiver.poll()) == 2
    receiver.arm(solicited=True)
    jetty.post_write(remote, b"x", immediate=(inbox, 1), solicited=True)
    assert is_readable(receiver, MAX_WAIT)


def test_the_devices_descriptor_is_readable_while_there_are_events(device):
    assert (is_readable(device), device.events(timeout=0.01)) == (False, [])
    device.inject("event=port_down;event=port_active")
    assert is_readable(device)
    assert device.events() == [softub.Event("port_down"), softub.Event("port_active")]
    assert not is_readable(device)


def test_waiting_for_events_ends_with_one_or_with_the_device(device):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(device.events, MAX_WAIT)
        device.inject("event=dev_fatal")
        assert waiting.result() == [softub.Event("dev_fatal")]
        waiting = pool.submit(device.events, MAX_WAIT)
        device.close()
        assert isinstance(waiting.exception(), softub.Closed)
