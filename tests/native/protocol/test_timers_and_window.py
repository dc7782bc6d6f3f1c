"""The retransmission timeout and the congestion window."""

from itertools import pairwise

import pytest
from support.bench import MS, US
from support.virtual_pair import MTU, finish, pattern

from softub import PeerLost


def first_timeout(pair):
    for _ in range(20):
        pair.remote.write(b"x")
    pair.frames.clear()
    pair.drop_nth("request", 0)
    pair.remote.write(b"x")
    original, resend = pair.sent("request")
    return resend.time - original.time


def test_the_timeout_follows_the_round_trip(make_pair):
    near, far = (first_timeout(make_pair(delays=[delay])) for delay in (1 * US, 21 * US))
    assert far - near == pytest.approx(40 * US, rel=0.05)


def test_a_round_trip_longer_than_the_first_timeout_is_learned(make_pair, scheme):
    pair = make_pair(delays=[500 * US], **scheme)
    for _ in range(50):
        pair.remote.write(b"x")
    learning = pair.total("retransmits")
    for _ in range(20):
        pair.remote.write(b"x")
    assert pair.total("retransmits") == learning > 0


def test_timeouts_double_up_to_a_ceiling(pair):
    pair.drop(lambda frame: True)
    with pytest.raises(PeerLost):
        pair.remote.write(b"x")
    gaps = [b.time - a.time for a, b in pairwise(pair.sent("request"))]
    ceiling = pair.profile.timeout / 8
    assert gaps[-1] == pytest.approx(ceiling, rel=0.01)
    for gap, following in pairwise(gaps[1:]):
        assert following == pytest.approx(min(2 * gap, ceiling), rel=0.01)


def test_the_back_off_ends_with_the_outage(pair):
    start = pair.network.now
    pair.drop(lambda frame: frame.time < start + 10 * MS)
    pair.remote.write(b"x")
    assert first_timeout(pair) < 2 * pair.profile.min_rto


def flight(pair):
    """The packets that the user sends before it can have heard anything back."""
    pair.frames.clear()
    jetty = pair.jetty()
    jetty.post_write(pair.remote, pattern(1 << 20))
    pair.network.run_for(39 * US)
    count = len(pair.sent("request"))
    finish(jetty)
    return count


def test_the_window_starts_small_and_grows_to_the_smaller_offer(make_pair):
    pair = make_pair(delays=[20 * US], home={"window": 128 * MTU})
    assert flight(pair) == 32
    assert flight(pair) == pytest.approx(128, abs=2)


def test_the_losses_of_one_window_shrink_it_once(make_pair):
    pair = make_pair(delays=[20 * US], window=128 * MTU)
    flight(pair)
    pair.drop_nth("request", 1, 3, 5)
    pair.remote.write(pattern(12 * MTU))
    assert pair.total("window_reductions") == 1
    assert flight(pair) == pytest.approx(96, abs=2)


def test_a_timeout_shrinks_the_window_to_a_few_packets(make_pair):
    pair = make_pair(delays=[20 * US])
    pair.drop_nth("request", 0)
    pair.remote.write(b"x")
    assert flight(pair) == 4


@pytest.mark.parametrize("seed", range(4))
def test_heavy_loss_does_not_make_the_timeout_run_away(make_pair, scheme, seed):
    faults = f"loss=0.19,reorder=0.05,seed={seed}"
    pair = make_pair(delays=[3 * US], mtu=1024, faults=faults, tapped=False, **scheme)
    for _ in range(3):
        pair.remote.write(bytes(1 << 20))
    assert pair.network.now < 2 * pair.profile.min_rto * pair.total("faults_lost")
