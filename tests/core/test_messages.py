"""Sends and receives, and the writes that carry something extra."""

from dataclasses import replace

import pytest
from support.homes import Home, pattern
from support.processes import wait_until

import softub


def test_messages_of_every_size_arrive_in_order(home, inbox, jetty):
    sizes = [0, 1, 1023, 1025, 8192, 8193, 65535, 65536]
    home.post_recvs(*[65536] * len(sizes))
    for size in sizes:
        jetty.post_send(inbox, pattern(size, size), immediate=size or None)
    done = jetty.wait(len(sizes))
    assert [(c.ok, c.operation, c.nbytes) for c in done] == [(True, "send", n) for n in sizes]
    assert home.received(len(sizes)) == [(bytes(pattern(n, n)), n or None) for n in sizes]


def test_a_send_waits_for_a_receive_and_holds_up_no_other_jetty(home, remote, inbox, jetty):
    jetty.post_send(inbox, b"first")
    jetty.post_send(inbox, b"second")
    wait_until(lambda: home.counters()["receiver_not_ready"] > 0)
    assert remote.atomic("add", 0, 1, width=16) == 0
    assert jetty.poll() == []
    home.post_recvs(10, 10)
    assert all(c.ok for c in jetty.wait(2))
    assert home.received(2) == [(b"first", None), (b"second", None)]


def test_a_send_gives_up_on_a_receiver_that_is_never_ready(spawn, path):
    home = spawn().make(Home)
    with softub.open(path=path, timeout=1) as device:
        inbox, jetty = device.import_jetty(home.jetty_ticket()), device.create_jetty()
        jetty.post_send(inbox, b"unwanted")
        assert isinstance(jetty.wait()[0].error, softub.ReceiverNotReady)
        home.post_recvs(10)
        jetty.post_send(inbox, b"wanted")
        assert jetty.wait()[0].ok
    assert home.received() == [(b"wanted", None)]


@pytest.mark.parametrize("size", [11, 60_000])
def test_a_message_longer_than_its_receive_fails_at_both_ends(home, inbox, jetty, size):
    home.post_recvs(size - 1, 4)
    jetty.post_send(inbox, bytes(size))
    jetty.post_send(inbox, b"next")
    failed, following = jetty.wait(2)
    assert isinstance(failed.error, softub.RequestFailed)
    assert "too short" in str(failed.error)
    assert following.ok
    (error, _), (message, _) = home.received(2)
    assert "post longer receives" in str(error)
    assert message == b"next"


def test_a_wrong_token_or_a_closed_jetty_takes_no_message(device, home, inbox, jetty):
    ticket = home.jetty_ticket()
    home.post_recvs(10)
    jetty.post_send(device.import_jetty(replace(ticket, token_value=ticket.token_value ^ 1)), b"no")
    jetty.post_send(inbox, b"yes")
    assert [type(c.error) for c in jetty.wait(2)] == [softub.AccessDenied, type(None)]
    assert home.received() == [(b"yes", None)]
    home.close("jetty")
    jetty.post_send(inbox, b"late")
    assert "the Jetty is closed" in str(jetty.wait()[0].error)


class Watcher(Home):
    def on_immediate(self, size):
        self.jetty.post_recv(bytearray())
        (done,) = self.jetty.wait()
        return self.peek(size, 8), done.operation, done.immediate

    def on_notify(self, size):
        wait_until(self.word)
        return self.peek(size, 8), self.word()


@pytest.mark.parametrize("size", [0, 100, 40_000, 1_000_001])
def test_an_immediate_or_a_notify_word_follows_its_data(spawn, device, memory, jetty, size):
    home, value = spawn().make(Watcher, memory), (1 << 64) - 2
    remote, inbox = device.import_segment(home.grant()), device.import_jetty(home.jetty_ticket())

    home.start("on_immediate", size)
    jetty.post_write(remote, pattern(size, 1), 8, immediate=(inbox, value))
    assert home.process.result() == (bytes(pattern(size, 1)), "recv", value)

    home.start("on_notify", size)
    jetty.post_write(remote, pattern(size, 2), 8, notify=(remote, 0, value))
    assert home.process.result() == (bytes(pattern(size, 2)), value)
    assert [(c.ok, c.nbytes) for c in jetty.wait(2)] == [(True, size)] * 2


def test_a_notify_word_needs_its_own_right_and_range(device, home, remote, jetty):
    read_only = device.import_segment(home.grant("r"))
    for target, offset in ((read_only, 0), (remote, remote.size)):
        jetty.post_write(remote, b"data", 8, notify=(target, offset, 1))
        (done,) = jetty.wait()
        assert isinstance(done.error, softub.AccessDenied)
        assert "notify word" in str(done.error)
    assert not any(home.peek())


@pytest.mark.parametrize("size", [64, 1024])
def test_a_masked_write_stores_only_the_chosen_bytes(home, remote, jetty, size):
    mask, data = int.from_bytes(pattern(size // 8)), pattern(size, 1)
    home.poke(b"." * 3000)
    jetty.post_write(remote, data, 1024, mask=mask)
    assert jetty.wait()[0].nbytes == size
    chosen = bytes(data[n] if mask >> n & 1 else ord(".") for n in range(size))
    assert home.peek(size + 2, 1023) == b"." + chosen + b"."
