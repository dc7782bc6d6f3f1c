"""Layouts, with no process."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from softub.memory._pool._placement import lay_out
from softub.memory._pool._state import PAGE, pages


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
