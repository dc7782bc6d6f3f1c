"""Opening, closing and losing channels."""

import dataclasses
from ipaddress import IPv6Address

import pytest
from support import spec_packets as spec
from support.bench import MS, US
from support.virtual_pair import HOME, UNEVEN_LINKS, USER, finish, pattern

from softub import PeerLost


def test_set_up_is_a_hello_and_a_welcome_on_jetty_0(make_pair):
    pair = make_pair(connect=False)
    pair.user.import_segment(pair.ticket)
    assert [frame.kind for frame in pair.frames] == ["hello", "welcome", "request", "ack"]
    assert [frame["transport.mode"] for frame in pair.frames[:2]] == [spec.UTP] * 2


def test_jetties_share_one_channel(pair):
    for mode in ("roi", "rot", "rol"):
        jetty = pair.jetty(mode)
        jetty.post_write(pair.user.import_segment(pair.segment.grant()), b"x")
        finish(jetty)
    assert pair.user.counters()["channels_opened"] == 1


@pytest.mark.parametrize(("user", "home"), [(1024, 8192), (8192, 4096), (8192, 8192)])
def test_both_directions_use_the_smaller_mtu(make_pair, user, home):
    pair = make_pair(mtu=user, home={"mtu": home})
    data = pattern(20_000)
    pair.remote.write(data)
    assert pair.remote.read(len(data)) == data
    for kind in ("request", "response"):
        assert max(len(frame["payload"]) for frame in pair.sent(kind)) == min(user, home)


def test_a_channel_is_selective_only_if_both_ends_offer_it(make_pair):
    pair = make_pair(selective=False, home={"selective": True})
    pair.drop_nth("request", 0)
    pair.remote.write(pattern(20_000))
    assert [frame.kind for frame in pair.sent("nak", "sack")] == ["nak"]


@pytest.mark.parametrize("kind", ["hello", "welcome"])
@pytest.mark.parametrize("delays", [[1 * US], UNEVEN_LINKS])
def test_a_lost_set_up_message_is_repeated(make_pair, kind, delays):
    pair = make_pair(connect=False, delays=delays)
    pair.drop_nth(kind, 0, 2)
    pair.user.import_segment(pair.ticket).write(b"x")
    assert any(frame.dropped for frame in pair.frames)
    assert pair.total("channels_opened") == 2 * len(delays)


def test_a_hello_of_another_version_is_refused(make_pair):
    pair = make_pair(connect=False)

    def from_the_future(frame):
        if frame.kind == "hello":
            pair.inject(HOME, frame.fields | {"payload": b"\2" + frame["payload"][1:12]})
        return frame.kind == "hello"

    pair.drop(from_the_future)
    with pytest.raises(PeerLost, match="another version"):
        pair.user.import_segment(pair.ticket)
    assert pair.total("channels_opened") == 0


def test_a_hello_with_an_impossible_offer_is_dropped_and_counted(make_pair):
    pair = make_pair(connect=False)
    pair.user.import_segment(pair.ticket)
    (hello,) = pair.sent("hello")
    offer = hello["payload"]
    for garbled in (offer[:-1], offer[:16] + bytes(2) + offer[18:], b"\1\7" + offer[2:]):
        pair.inject(HOME, hello.fields | {"payload": garbled})
    assert pair.home.counters()["malformed"] == 3


def test_a_hello_for_another_eid_is_refused_at_once(make_pair):
    pair = make_pair(connect=False)
    other = str(IPv6Address(int(IPv6Address(pair.ticket.eid)) ^ 1 << 100))
    pair.network.locate(int(IPv6Address(other)), HOME)
    with pytest.raises(PeerLost, match="another device"):
        pair.user.import_segment(dataclasses.replace(pair.ticket, eid=other))
    assert pair.network.now < 1 * US


def test_a_successor_is_not_taken_for_the_old_device(pair):
    pair.home.close()
    with pair.network.open(HOME) as successor:
        with pytest.raises(PeerLost, match="no longer knows this channel"):
            pair.remote.write(b"x")
        with pytest.raises(PeerLost, match="another device"):
            pair.remote.write(b"x")
        pair.user.import_segment(successor.register(bytearray(1)).grant()).write(b"x")
        assert pair.network.now < 10 * US


@pytest.mark.parametrize("goodbye_is_lost", [False, True])
def test_an_idle_channel_closes_and_opens_again(make_pair, mode, goodbye_is_lost):
    pair = make_pair(idle_timeout=200 * MS)
    pair.drop(lambda frame: goodbye_is_lost and frame.kind == "close")
    jetty = pair.jetty(mode)
    for number in (1, 2):
        jetty.post_atomic(pair.remote, "add", 0, 1)
        assert finish(jetty)[0].value == number - 1
        pair.network.run_for(199 * MS)
        assert pair.total("channels_closed") == 2 * number - 2
        pair.network.run_for(102 * MS)
        assert pair.total("channels_closed") == 2 * number
    assert pair.total("peers_lost") == 0


@pytest.mark.parametrize("silenced", [USER, HOME])
def test_all_work_toward_a_silent_peer_fails_at_the_timeout(pair, mode, silenced):
    start = pair.network.now
    pair.drop(lambda frame: frame.sender == silenced)
    jetty = pair.jetty(mode)
    jetty.post_read(pair.remote, bytearray(200_000))
    jetty.post_write(pair.remote, pattern(200_000), fence=True)
    jetty.post_atomic(pair.remote, "add", 0, 1)
    assert [type(done.error) for done in jetty.wait(3)] == [PeerLost] * 3
    assert pair.network.now - start == pytest.approx(pair.profile.timeout, rel=0.001)

    pair.heal()
    jetty.post_write(pair.remote, b"back")
    finish(jetty)


def lose_all_from_the_ack_of_an_answer_on(pair):
    pair.drop(lambda frame: len(pair.sent("response")) > (frame.kind == "response"))
    assert pair.remote.fetch_add(0, 1) == 0
    pair.network.run_for(pair.profile.timeout + MS)
    assert len(pair.sent("response")) > 2
    pair.frames.clear()


def test_an_outage_that_cost_only_acks_fails_no_later_request(pair):
    for _ in range(2):
        lose_all_from_the_ack_of_an_answer_on(pair)
        pair.heal()
        pair.network.run_for(pair.profile.timeout)
        assert pair.frames == []
        assert pair.remote.fetch_add(0, 2**64 - 1) == 1
        pair.network.run_for(MS)
        pair.frames.clear()
    assert pair.total("channels_closed") == 0


def test_a_home_forgets_a_user_that_never_acknowledged_its_answer(pair):
    lose_all_from_the_ack_of_an_answer_on(pair)
    pair.network.run_for(pair.profile.idle_timeout + pair.profile.timeout)
    assert pair.home.counters()["channels_closed"] == 1


def test_answers_that_never_arrive_end_a_user_who_probes_seldom(make_pair):
    pair = make_pair(ack_every=1, timeout=800 * MS, home={"timeout": 20 * MS})
    pair.drop(lambda frame: frame.kind == "response")
    jetty = pair.jetty()
    jetty.post_read(pair.remote, bytearray(8))
    assert isinstance(jetty.wait(1, timeout=0.8)[0].error, PeerLost)


def test_a_peer_that_dies_between_its_ack_and_its_answer_is_lost(make_pair):
    pair = make_pair(ack_every=1)
    pair.drop(lambda frame: frame.sender == HOME and pair.sent("ack"))
    with pytest.raises(PeerLost, match="did not answer"):
        pair.remote.read(8)
    assert pair.network.now == pytest.approx(pair.profile.timeout, rel=0.001)
    assert len(pair.sent("request")) == 1


def test_a_peer_that_never_answers_a_hello_is_lost(make_pair):
    pair = make_pair(connect=False)
    pair.home.close()
    with pytest.raises(PeerLost, match="did not answer"):
        pair.user.import_segment(pair.ticket)
    assert pair.network.now == pair.profile.timeout
