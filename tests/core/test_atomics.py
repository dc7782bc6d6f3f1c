"""Every atomic at every width, against plain arithmetic."""

import pytest
from support.arithmetic import SIGNED, UNSIGNED, WIDTHS
from support.homes import pattern


@pytest.mark.parametrize("form", ["blocking", "posted", "unfetched"])
def test_every_operation_and_width(home, remote, jetty, form):
    for op, model in (UNSIGNED | SIGNED).items():
        for width in WIDTHS:
            # The top bits differ, which tells signed from unsigned.
            before = bytes(pattern(width - 1, 1)) + b"\xf1"
            old = int.from_bytes(before, "little", signed=op in SIGNED)
            value = int.from_bytes(bytes(pattern(width - 1, 2)) + b"\x73", "little")
            home.poke(b"<" + before + b">", 63)

            if form == "blocking":
                returned = remote.atomic(op, 64, value, width=width)
            else:
                jetty.post_atomic(remote, op, 64, value, width=width, fetch=form == "posted")
                (done,) = jetty.wait()
                assert (done.ok, done.operation) == (True, "atomic")
                returned = done.value

            after = (model(old, value) % (1 << 8 * width)).to_bytes(width, "little")
            assert home.peek(width + 2, 63) == b"<" + after + b">", (op, width)
            if form != "unfetched":
                assert returned == int.from_bytes(before, "little"), (op, width)


def test_compare_swap_stores_only_on_a_match(home, remote):
    for width in WIDTHS:
        home.poke(bytes(64))
        top = 1 << 8 * width - 1
        assert remote.atomic("compare_swap", 0, 5, expected=top, width=width) == 0
        assert remote.atomic("compare_swap", 0, top, expected=0, width=width) == 0
        assert int.from_bytes(home.peek(64), "little") == top
    assert [remote.compare_swap(64, 0, n) for n in (7, 8)] == [0, 7]


def test_negative_values_wrap(remote):
    assert [remote.fetch_add(0, n) for n in (-1, 2, 0)] == [0, (1 << 64) - 1, 1]


def test_bad_operands_are_refused(home, remote):
    for request, cause in (
        (lambda: remote.fetch_add(4, 1), "aligned to 8"),
        (lambda: remote.fetch_add(0, 1 << 64), "does not fit in 8 bytes"),
        (lambda: remote.atomic("mul", 0, 1), "op must be one of"),
        (lambda: remote.atomic("add", 0, 1, width=3), "width must be one of"),
        (lambda: remote.atomic("compare_swap", 0, 1), "needs `expected`"),
    ):
        with pytest.raises(ValueError, match=cause):
            request()
    assert not any(home.peek())
