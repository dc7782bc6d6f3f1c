"""Messages that find no receive."""

import pytest
from support.bench import MS, US
from support.virtual_pair import MTU, UNEVEN_LINKS, finish, pattern

from softub import ReceiverNotReady


def test_a_refused_send_is_resent_after_the_wait_that_the_target_names(pair, mode):
    inbox, target = pair.inbox()
    jetty = pair.jetty(mode)
    jetty.post_send(target, b"x")
    pair.network.run_for(1 * US)
    inbox.post_recv(bytearray(1))
    finish(jetty)

    layer, kind = ("transport", "refusal") if mode == "rol" else ("transaction", "taack")
    refusal = pair.sent(kind)[0]
    first, second = pair.sent("request")
    assert refusal[f"{layer}.response.status"] == 1
    wait = 2 * US << refusal[f"{layer}.response.info"]
    assert wait <= second.time - refusal.time < wait + 1 * US
    assert (first["transaction.retry"], second["transaction.retry"]) == (0, 1)
    assert first["transaction.tassn"] == second["transaction.tassn"]


@pytest.mark.parametrize("delays", [[1 * US], UNEVEN_LINKS])
def test_messages_keep_their_order_as_receives_trickle_in(make_pair, scheme, mode, delays):
    pair = make_pair(delays=delays, **scheme)
    inbox, target = pair.inbox()
    jetty = pair.jetty(mode)
    messages = [pattern(1 + number * 2000, number) for number in range(8)]
    for message in messages:
        jetty.post_send(target, message)
    outs = [bytearray(len(message)) for message in messages]
    for out in outs:
        pair.network.run_for(100 * US)
        inbox.post_recv(out)
    finish(jetty, 8)
    assert outs == messages
    assert pair.total("receiver_not_ready") > 0


def test_so_stays_behind_a_refusal_that_is_heard_late(pair):
    inbox, target = pair.inbox()
    jetty = pair.jetty("rol")
    start = pair.network.now
    pair.drop(lambda frame: frame.kind == "response" and frame.time < start + 200 * US)
    jetty.post_send(target, b"x")
    jetty.post_atomic(pair.remote, "swap", 0, 1)
    pair.network.run_for(1 * US)
    inbox.post_recv(bytearray(1))
    jetty.post_atomic(pair.remote, "swap", 0, 2)
    assert [done.value for done in finish(jetty, 3)] == [None, 0, 1]


def test_a_waiting_message_holds_up_no_other_jetty(pair, mode):
    _, target = pair.inbox()
    jetty = pair.jetty(mode)
    jetty.post_send(target, pattern(3 * MTU))
    pair.remote.write(pattern(100_000))
    assert pair.network.now < 10 * US
    assert jetty.poll() == []


@pytest.mark.parametrize("warm", [False, True])
def test_a_message_is_given_up_at_the_timeout_and_the_rest_goes_on(make_pair, mode, warm):
    pair = make_pair(delays=UNEVEN_LINKS)
    inbox, target = pair.inbox()
    jetty = pair.jetty(mode)
    if warm:
        jetty.post_write(pair.remote, b"")
        finish(jetty)
    jetty.post_send(target, b"unwanted")
    jetty.post_write(pair.remote, b"after")
    pair.network.run_for(pair.profile.timeout - 1 * MS)
    assert pair.memory[:5] == bytes(5)

    assert [type(done.error) for done in jetty.wait(2)] == [ReceiverNotReady, type(None)]
    assert pair.network.now < pair.profile.timeout + 5 * MS
    assert pair.memory[:5] == b"after"
    out = bytearray(8)
    inbox.post_recv(out)
    jetty.post_send(target, b"wanted")
    finish(jetty)
    assert out == b"wanted\0\0"


@pytest.mark.parametrize("mode", ["rol", "rot"])
def test_messages_in_a_row_share_one_timeout(pair, mode):
    _inbox, target = pair.inbox()
    jetty = pair.jetty(mode)
    for _ in range(10):
        jetty.post_send(target, b"unwanted")

    assert [type(done.error) for done in jetty.wait(10)] == [ReceiverNotReady] * 10
    assert pair.profile.timeout <= pair.network.now < 2 * pair.profile.timeout


def test_a_slow_receiver_renews_the_timeout_with_each_message(pair, mode):
    inbox, target = pair.inbox()
    jetty = pair.jetty(mode)
    for _ in range(5):
        jetty.post_send(target, b"wanted")
    for _ in range(5):
        pair.network.run_for(pair.profile.timeout // 2)
        inbox.post_recv(bytearray(8))

    assert all(done.ok for done in jetty.wait(5))
