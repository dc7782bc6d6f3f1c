"""What each retransmission scheme does about chosen losses."""

import itertools

import pytest
from support.bench import NS, US
from support.virtual_pair import HOME, MTU, SCHEMES, finish, pattern

DATA = pattern(12 * MTU)


def write(pair):
    """Return which packet of DATA each transmission was."""
    pair.remote.write(DATA)
    assert pair.memory[: len(DATA)] == DATA
    packets = pair.sent("request")
    return [frame.psn - packets[0].psn for frame in packets]


def drop_psn(pair, psn, times):
    seen = itertools.count()
    pair.drop(lambda frame: (frame.kind, frame.psn) == ("request", psn) and next(seen) < times)


@pytest.fixture
def long_pair(make_pair):
    """A pair whose link holds all of DATA, so that resends come after every first transmission."""
    return lambda **profile: make_pair(delays=[2 * US], first_psn=99, **profile)


def test_nothing_is_resent_on_a_clean_link(long_pair, scheme):
    assert write(long_pair(**scheme)) == [*range(12)]


def test_fast_go_back_n_sends_one_tpnak_and_resends_from_it(long_pair):
    pair = long_pair(**SCHEMES["go-back-n-fast"])
    pair.drop_nth("request", 3)
    assert write(pair) == [*range(12), *range(3, 12)]
    assert [frame.psn for frame in pair.sent("nak", "sack")] == [103]
    assert pair.total("timeouts") == pair.total("placed_early") == 0


def test_go_back_n_by_timeout_keeps_early_packets_and_says_nothing(long_pair):
    pair = long_pair(**SCHEMES["go-back-n-timeout"])
    pair.drop_nth("request", 3)
    # The window has shrunk to four packets, and the first of them closes the only gap.
    assert write(pair) == [*range(12), 3, 4, 5, 6]
    assert pair.sent("nak", "sack") == []
    assert pair.total("timeouts") == 1


@pytest.mark.parametrize(("name", "timeouts"), [("selective-fast", 0), ("selective-timeout", 1)])
def test_selective_resends_only_the_holes(long_pair, name, timeouts):
    pair = long_pair(**SCHEMES[name])
    pair.drop_nth("request", 2, 5, 6)
    assert write(pair) == [*range(12), 2, 5, 6]
    assert pair.sent("nak") == []
    assert pair.total("timeouts") == timeouts


def test_the_sack_bitmap_starts_at_the_last_packet_in_order(long_pair):
    pair = long_pair()
    pair.drop_nth("request", 1)
    write(pair)
    sack = pair.sent("sack")[1]
    assert (sack.psn, sack["transport.max_received_psn"]) == (100, 103)
    assert sack["payload"] == bytes([0b1101]) + bytes(7)


def test_the_sack_bitmap_grows_with_the_gap(make_pair):
    pair = make_pair(delays=[20 * US], mtu=1024, congestion_window=False)
    pair.drop_nth("request", 0)
    pair.remote.write(pattern(1 << 20))
    assert {len(frame["payload"]) for frame in pair.sent("sack")} == {8, 16, 32, 64, 128}
    assert pair.total("retransmits") == 1


def test_a_lost_tail_is_recovered_by_the_timeout(long_pair, scheme):
    pair = long_pair(**scheme)
    pair.drop_nth("request", 10, 11)
    assert write(pair) == [*range(12), 10, 11]
    assert pair.total("timeouts") == 1


@pytest.mark.parametrize("name", ["selective-fast", "go-back-n-fast"])
def test_after_one_loss_a_lost_tail_needs_no_timeout(long_pair, name):
    pair = long_pair(**SCHEMES[name])
    pair.drop_nth("request", 3)
    write(pair)
    start = pair.network.now
    pair.drop_nth("request", *range(2, 12))
    write(pair)
    assert pair.total("timeouts") == 0
    assert pair.network.now - start < pair.profile.min_rto / 2


def test_a_lost_resend_is_resent(long_pair, scheme):
    pair = long_pair(**scheme)
    drop_psn(pair, 103, times=3)
    assert write(pair).count(3) == 4


def test_new_data_behind_a_lost_resend_reveals_it(long_pair):
    pair = long_pair()
    drop_psn(pair, 103, times=2)
    pair.remote.write(pattern(1 << 20))
    assert (pair.total("retransmits"), pair.total("timeouts")) == (2, 0)


def test_lost_answers_do_not_repeat_an_atomic(long_pair, scheme, mode):
    pair = long_pair(**scheme)
    start = pair.network.now
    pair.drop(lambda frame: frame.sender == HOME and frame.time < start + 300 * US)
    jetty = pair.jetty(mode)
    jetty.post_atomic(pair.remote, "add", 0, 1)
    assert finish(jetty)[0].value == 0
    assert pair.home.counters()["duplicates"] > 0
    assert pair.remote.fetch_add(0, 0) == 1


def test_a_later_ack_covers_a_lost_one(long_pair, scheme):
    pair = long_pair(ack_every=1, **scheme)
    pair.drop_nth("ack", *range(11))
    assert write(pair) == [*range(12)]


def test_early_packets_are_placed_but_the_last_one_waits(long_pair):
    pair = long_pair(fast_retransmit=False)
    pair.drop_nth("request", 1)
    jetty = pair.jetty()
    jetty.post_write(pair.remote, DATA)
    pair.network.run_for(10 * US)
    assert pair.memory[: len(DATA)] == DATA[:MTU] + bytes(MTU) + DATA[2 * MTU : -MTU] + bytes(MTU)
    assert pair.total("placed_early") == 9
    finish(jetty)
    assert pair.memory[: len(DATA)] == DATA


def test_early_read_responses_are_placed(long_pair):
    pair = long_pair()
    pair.memory[: len(DATA)] = DATA
    pair.drop_nth("response", 1)
    assert pair.remote.read(len(DATA)) == DATA
    assert pair.user.counters()["placed_early"] == 10


@pytest.mark.parametrize("delays", [[20 * NS], [5 * US, 20 * NS], [20 * NS, 5 * US]])
@pytest.mark.parametrize("size", [3 * MTU, 65 << 10, 200_000])
def test_the_last_byte_lands_last(make_pair, mode, delays, size):
    pair = make_pair(delays=delays)
    jetty = pair.jetty(mode)
    jetty.post_write(pair.remote, b"")  # so that ROT has its context
    finish(jetty)
    pair.drop_nth("request", 1)
    jetty.post_write(pair.remote, b"\1" * size, order="no")
    pair.run_until(lambda: pair.memory[size - 1])
    assert pair.memory[:size] == b"\1" * size


def test_a_sender_keeps_within_the_agreed_reorder_window(make_pair):
    pair = make_pair(delays=[20 * US], congestion_window=False, home={"reorder_window": 128})
    pair.drop_nth("request", 0)
    jetty = pair.jetty()
    jetty.post_write(pair.remote, pattern(1 << 20))
    pair.network.run_for(30 * US)
    assert len(pair.sent("request")) == 128
    finish(jetty)
    assert pair.total("unexpected") == 0
