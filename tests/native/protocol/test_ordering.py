"""NO, RO, SO and fence, where the network would otherwise reorder."""

import pytest
from support.bench import US
from support.virtual_pair import MTU, UNEVEN_LINKS, finish, pattern


@pytest.fixture
def pair(make_pair):
    return make_pair(delays=UNEVEN_LINKS)


def warm_jetty(pair, mode):
    """A ROT Jetty sends one request at a time until it has its context."""
    jetty = pair.jetty(mode)
    jetty.post_write(pair.remote, b"")
    finish(jetty)
    pair.network.run_for(20 * US)
    pair.frames.clear()
    return jetty


def landings(pair, jetty, orders):
    """Post a write for each mark, losing the first packet, and return what is seen to change."""
    pair.drop_nth("request", 0)
    for index, order in enumerate(orders):
        jetty.post_write(pair.remote, b"\1" * 2 * MTU, index * 2 * MTU, order=order)
    states = set()

    def all_landed():
        state = tuple(pair.memory[index * 2 * MTU] for index in range(len(orders)))
        states.add(state)
        return all(state)

    pair.run_until(all_landed)
    return states


@pytest.mark.parametrize("first", ["ro", "so"])
def test_so_waits_for_earlier_ro_and_so(pair, mode, first):
    assert (0, 1) not in landings(pair, warm_jetty(pair, mode), [first, "so"])


@pytest.mark.parametrize("second", ["no", "ro"])
def test_no_and_ro_wait_for_nothing(pair, mode, second):
    assert (0, 1) in landings(pair, warm_jetty(pair, mode), ["so", second])


def test_no_overtakes_a_waiting_so(pair, mode):
    assert (0, 0, 1) in landings(pair, warm_jetty(pair, mode), ["ro", "so", "no"])


def test_in_roi_so_does_not_wait_for_no(pair):
    assert (0, 1) in landings(pair, warm_jetty(pair, "roi"), ["no", "so"])


def test_a_chain_of_so_swaps_runs_in_order(pair, mode):
    jetty = warm_jetty(pair, mode)
    for number in range(1, 21):
        jetty.post_atomic(pair.remote, "swap", 0, number)
    assert [done.value for done in finish(jetty, 20)] == [*range(20)]


@pytest.mark.parametrize(
    ("mode", "sent_at_once", "channels"), [("roi", 1, 1), ("rot", 8, 2), ("rol", 8, 1)]
)
def test_who_keeps_the_order(pair, mode, sent_at_once, channels):
    jetty = warm_jetty(pair, mode)
    pair.drop(lambda frame: True)
    for _ in range(8):
        jetty.post_write(pair.remote, b"x")
    pair.network.run_for(1 * US)
    assert len(pair.frames) == sent_at_once
    assert len({frame["transport.source_tpn"] for frame in pair.frames}) == channels


def test_rot_asks_for_a_context_and_then_names_it(pair):
    jetty = pair.jetty("rot")
    jetty.post_write(pair.remote, b"x")
    jetty.post_write(pair.remote, b"y")
    finish(jetty, 2)
    (first, second), (grant, answer) = pair.sent("request"), pair.sent("taack")
    assert first["transaction.wants_context"] == grant["transaction.grants_context"] == 1
    assert second["transaction.requester"] == 2
    assert second["transaction.requester_id"] == grant["transaction.tassn"]
    assert answer["transaction.requester_id"] == first["transaction.requester_id"]


def test_rot_keeps_order_when_the_target_has_no_context_left(pair):
    holders = [pair.jetty("rot", depth=1) for _ in range(4096)]
    for holder in holders:
        holder.post_write(pair.remote, b"")
    for holder in holders:
        finish(holder)
    jetty = warm_jetty(pair, "rot")
    assert (0, 1) not in landings(pair, jetty, ["ro", "so"])
    finish(jetty, 2)
    assert not any(frame["transaction.grants_context"] for frame in pair.frames)

    holders[0].close()
    pair.network.run_for(20 * US)
    jetty.post_write(pair.remote, b"")
    finish(jetty)
    assert pair.sent("taack")[-1]["transaction.grants_context"]


@pytest.mark.parametrize("size", [8, 3 * MTU])
@pytest.mark.parametrize(("order", "fence"), [("so", False), ("no", True)])
def test_a_resent_read_response_does_not_show_a_later_write(pair, mode, size, order, fence):
    jetty = warm_jetty(pair, mode)
    pair.memory[:size] = pattern(size)
    out = bytearray(size)
    pair.drop_nth("response", 0)
    jetty.post_read(pair.remote, out, order=order)
    jetty.post_write(pair.remote, bytes(size), order=order, fence=fence)
    finish(jetty, 2)
    assert out == pattern(size)


def test_a_fence_holds_back_everything_behind_it_but_waits_for_no_write(pair, mode):
    jetty = warm_jetty(pair, mode)
    pair.drop(lambda frame: True)
    jetty.post_write(pair.remote, b"a", order="no")
    jetty.post_read(pair.remote, bytearray(1), order="no", fence=True)
    jetty.post_write(pair.remote, b"b", order="no", fence=True)
    jetty.post_write(pair.remote, b"c", order="no")
    pair.network.run_for(20 * US)
    assert [frame["payload"] for frame in pair.frames] == [b"a", b""]
    pair.heal()
    finish(jetty, 4)
