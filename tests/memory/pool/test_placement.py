"""Layouts, with no process."""

from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from softub.memory._pool._peers._placement import candidates, destination, lay_out, spread
from softub.memory._pool._records._state import (
    PAGE,
    LenderRecord,
    Peer,
    State,
    new_lender_id,
    pages,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.integers(1, 300 * PAGE), st.integers(1, 2), st.lists(st.integers(1, 200), max_size=6))
def test_a_layout_is_found_whenever_one_fits(size, copies, rooms):
    offers = [(f"lender{n}", room) for n, room in enumerate(rooms)]
    stripes = lay_out(size, copies, offers)
    # No lender can usefully hold more than one copy of everything.
    assert (stripes is None) == (sum(min(r, pages(size)) for r in rooms) < copies * pages(size))
    if stripes is None:
        return

    end, taken = 0, Counter()
    for stripe in stripes:
        assert stripe.offset == end
        assert end % PAGE == 0
        assert len({piece.lender for piece in stripe.copies}) == copies
        taken.update({piece.lender: pages(stripe.nbytes) for piece in stripe.copies})
        end += stripe.nbytes
    assert end == size
    assert all(taken[name] <= room for name, room in offers)
    assert taken.keys() == {name for name, _ in offers[: len(taken)]}


def test_a_huge_region_has_longer_stripes_not_more():
    assert len(lay_out(1 << 40, 1, [("a", 1 << 30)])) == 128


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.integers(1, 300 * PAGE), st.integers(1, 2), st.lists(st.integers(1, 200), max_size=6))
def test_gpu_memory_is_one_stripe_whenever_lenders_have_the_room(size, copies, halves):
    state, length = State(), pages(size, "cuda")
    for hops, half in enumerate(halves):
        for device in "cpu", "cuda:0":
            peer = Peer(new_lender_id(device), "", "", "", hops, "")
            state.lenders[peer.id] = LenderRecord(device, peer, 2 * half)
    offers = candidates(state, "cuda", None, lambda _, peer: peer.pid, whole=length)
    stripes = lay_out(size, copies, offers, "cuda")
    assert (stripes is None) == (sum(min(2 * half, length) for half in halves) < copies * length)
    if stripes is None:
        return

    assert (len(stripes) == 1) == (sum(2 * half >= length for half in halves) >= copies)
    assert sum(stripe.nbytes for stripe in stripes) == size
    taken = Counter()
    for stripe in stripes:
        taken.update({piece.lender: stripe.footprint for piece in stripe.copies})
    assert taken.total() == copies * length
    for key, count in taken.items():
        assert state.lenders[key].kind == "cuda"
        assert count <= state.lenders[key].pages


def pool_of(*lenders):
    """Each is a host, a node and its room. They are named by number, and the first is nearest."""
    state = State()
    for n, (host, node, room) in enumerate(lenders):
        state.lenders[str(n)] = LenderRecord(str(n), Peer(str(n), "", host, "", n, node), room)
    return state


def by_pid(_, peer):
    return peer.pid


def two_copies(state, length, silent=()):
    offers = candidates(state, "cpu", None, by_pid, silent=silent)
    return lay_out(length * PAGE, 2, spread(state, offers, length, 2, silent))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.integers(1, 150), st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 200))))
def test_copies_share_a_host_only_where_the_others_have_no_room(length, lenders):
    stripes = two_copies(pool_of(*((host, "", room) for host, room in lenders)), length)
    rooms = Counter()
    for host, room in lenders:
        rooms[host] += min(room, length)
    assert (stripes is None) == (rooms.total() < 2 * length)
    if stripes is None:
        return

    taken, together = Counter(), 0
    for stripe in stripes:
        first, second = (int(replica.lender) for replica in stripe.copies)
        assert first != second
        taken.update({first: stripe.footprint, second: stripe.footprint})
        together += stripe.footprint * (lenders[first][0] == lenders[second][0])
    assert all(count <= lenders[n][1] for n, count in taken.items())
    assert together == max(0, 2 * length - sum(min(room, length) for room in rooms.values()))


# Each is further from the first, and fails less often with it.
LADDER = [("m-1-1", "x"), ("m-1-1", "x"), ("m-1-1", "y"), ("m-1-2", "x"), ("n-1-1", "x")]


def test_a_machine_comes_before_a_container_and_that_before_a_node():
    for last in range(1, len(LADDER)):
        state = pool_of(*((*place, 8) for place in LADDER[: last + 1]))
        (stripe,) = two_copies(state, 4)
        assert [replica.lender for replica in stripe.copies] == ["0", str(last)]
        degraded = replace(stripe, copies=stripe.copies[:1])
        assert destination(state, degraded, None, by_pid) == str(last)


def test_a_silent_host_is_not_waited_for_to_keep_copies_apart():
    state = pool_of(("a", "", 8), ("a", "", 8), ("b", "", 8))
    (stripe,) = two_copies(state, 4, silent={"2"})
    assert [replica.lender for replica in stripe.copies] == ["0", "1"]


def test_a_drain_keeps_a_copy_off_the_host_of_the_other():
    state = pool_of(("a", "", 8), ("b", "", 8), ("a", "", 8), ("b", "", 8))
    (stripe,) = two_copies(state, 4)
    for leaving, expected in (("0", "2"), ("1", "3")):
        for key, lender in list(state.lenders.items()):
            state.lenders[key] = replace(lender, draining=key == leaving)
        assert destination(state, stripe, None, by_pid) == expected
    # A stripe with one copy has nothing to keep away from.
    assert destination(state, replace(stripe, copies=stripe.copies[1:]), None, by_pid) == "0"
