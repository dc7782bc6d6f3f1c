"""Layouts, with no process."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from softub.memory._pool._placement import candidates, lay_out
from softub.memory._pool._state import PAGE, LenderRecord, Peer, State, new_lender_id, pages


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
