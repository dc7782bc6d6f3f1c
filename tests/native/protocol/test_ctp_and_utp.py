"""The transports that have no acks."""

import pytest
from support import spec_packets as spec
from support.bench import US
from support.virtual_pair import MTU, UNEVEN_LINKS, finish, pattern

from softub import PeerLost, RequestFailed

DATA = pattern(3 * MTU + 5)


@pytest.mark.parametrize("delays", [[1 * US], UNEVEN_LINKS])
def test_ctp_carries_ordered_work_one_packet_to_a_segment(make_pair, mode, delays):
    pair = make_pair(delays=delays)
    inbox, target = pair.inbox()
    jetty = pair.jetty(mode, "ctp")
    out, message = bytearray(len(DATA)), bytearray(5)
    jetty.post_send(target, b"hello")
    jetty.post_write(pair.remote, DATA)
    jetty.post_read(pair.remote, out)
    jetty.post_atomic(pair.remote, "swap", 0, 0, width=1)
    pair.network.run_for(20 * US)
    assert pair.memory[: len(DATA)] == bytes(len(DATA))

    inbox.post_recv(message)
    assert finish(jetty, 4)[-1].value == DATA[0]
    assert (out, message) == (DATA, b"hello")
    assert {frame["transport.mode"] for frame in pair.frames} == {spec.CTP}
    writes = [frame for frame in pair.frames if frame.opcode == spec.WRITE]
    assert len({frame["transaction.tassn"] for frame in writes}) == 4


def test_ctp_resends_nothing(pair):
    pair.drop_nth("request", 0)
    jetty = pair.jetty("roi", "ctp")
    jetty.post_write(pair.remote, b"x")
    assert isinstance(jetty.wait()[0].error, PeerLost)
    assert len(pair.frames) == 1


@pytest.mark.parametrize(("transport", "number"), [("utp", spec.UTP), ("ctp", spec.CTP)])
def test_uno_completes_once_sent_and_gets_no_answer(pair, transport, number):
    inbox, target = pair.inbox()
    messages = [bytearray(1), bytearray(1)]
    for message in messages:
        inbox.post_recv(message)
    pair.drop_nth("request", 1)
    jetty = pair.jetty("uno", transport)
    for data in (b"a", b"b", b"c", b"d"):
        jetty.post_send(target, data)
    finish(jetty, 4)
    pair.network.run_for(1000 * US)
    assert messages == [b"a", b"c"]
    assert [frame["transport.mode"] for frame in pair.frames] == [number] * 4
    assert pair.home.counters()["receiver_not_ready"] == 1


@pytest.mark.parametrize("transport", ["utp", "ctp"])
def test_a_message_must_fit_one_packet(pair, transport):
    _, target = pair.inbox()
    jetty = pair.jetty("uno", transport)
    jetty.post_send(target, bytes(MTU))
    jetty.post_send(target, bytes(MTU + 1))
    assert [type(done.error) for done in jetty.wait(2)] == [type(None), RequestFailed]


@pytest.mark.parametrize("transport", ["utp", "ctp"])
def test_a_uno_stream_may_last_longer_than_the_timeout(make_pair, transport):
    pair = make_pair(timeout=100 * US, tapped=False)
    _, target = pair.inbox()
    jetty = pair.jetty("uno", transport)
    for _ in range(2000):
        jetty.post_send(target, DATA[:MTU])
    finish(jetty, 2000)
    assert pair.network.now > pair.profile.timeout
