"""Every atomic at every width, against a model."""

import itertools

import pytest
from support import spec_packets as spec
from support.arithmetic import SIGNED, UNSIGNED, WIDTHS
from support.virtual_pair import finish, pattern


def model(op, old, value, width):
    limit = 1 << 8 * width
    if op in UNSIGNED:
        return UNSIGNED[op](old, value) % limit
    return SIGNED[op](old, value, key=lambda n: n - limit * (n >= limit // 2))


def edges(width):
    """Values that carry across every limb, or differ only in sign."""
    limit = 1 << 8 * width
    return [0, 1, limit // 2 - 1, limit // 2, limit - 1, int.from_bytes(pattern(width))]


def guarded(value, width):
    return b"\xa5" * 64 + value.to_bytes(width, "little") + b"\xa5" * (128 - width)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("fetch", [True, False])
def test_arithmetic(make_pair, width, fetch):
    pair = make_pair(tapped=False)
    jetty = pair.jetty()
    for op, old, value in itertools.product([*UNSIGNED, *SIGNED], edges(width), edges(width)):
        pair.memory[:192] = guarded(old, width)
        jetty.post_atomic(pair.remote, op, 64, value, width=width, fetch=fetch)
        (done,) = finish(jetty)
        assert pair.memory[:192] == guarded(model(op, old, value, width), width), (op, old, value)
        assert not fetch or done.value == old


@pytest.mark.parametrize("width", WIDTHS)
def test_compare_swap(pair, width):
    for old, expected in itertools.product(edges(width), repeat=2):
        pair.memory[:192] = guarded(old, width)
        assert pair.remote.atomic("compare_swap", 64, 5, expected=expected, width=width) == old
        assert pair.memory[:192] == guarded(5 if old == expected else old, width)


def test_the_request_carries_the_new_value_and_then_the_expected_one(pair):
    pair.remote.atomic("compare_swap", 0, 0x0102, expected=0x0304, width=2)
    assert pair.frames[0]["payload"] == b"\2\1\4\3"


def test_atomic_store_is_answered_without_the_old_value(pair):
    jetty = pair.jetty()
    jetty.post_atomic(pair.remote, "add", 0, 1, fetch=False)
    finish(jetty)
    (response,) = pair.sent("response")
    assert (response.opcode, response["payload"]) == (spec.ATOMIC_RESPONSE, b"")
