"""What a ticket does not allow is refused, and changes no byte."""

from dataclasses import replace

import pytest
from support.homes import pattern

import softub

SIZE = 1 << 20
REQUESTS = {
    "write": ("w", lambda remote: remote.write(b"12345678")),
    "long write": ("w", lambda remote: remote.write(b"x" * remote.size)),
    "read": ("r", lambda remote: remote.read(8)),
    "long read": ("r", lambda remote: remote.read(remote.size)),
    "fetch_add": ("a", lambda remote: remote.fetch_add(0, 1)),
    "wide swap": ("a", lambda remote: remote.atomic("swap", 0, 1, width=32)),
}


@pytest.fixture
def untouched(home):
    home.poke(bytes(pattern(SIZE)))
    before = home.checksum()
    yield
    assert home.checksum() == before


def assert_denied(remote, rights="rwa", match=None):
    for right, request in REQUESTS.values():
        if right in rights:
            with pytest.raises(softub.AccessDenied, match=match):
                request(remote)


@pytest.mark.parametrize("field", ["token_value", "id"])
def test_a_wrong_token(device, home, untouched, field):
    ticket = home.grant()
    remote = device.import_segment(replace(ticket, **{field: getattr(ticket, field) ^ 1}))
    assert_denied(remote, match="token is wrong")
    assert home.counters()["access_denied"] >= len(REQUESTS)


def test_a_refused_read_leaves_its_buffer_alone(device, home, untouched):
    ticket = home.grant()
    out = bytearray(SIZE)
    with pytest.raises(softub.AccessDenied):
        device.import_segment(replace(ticket, token_value=ticket.token_value ^ 1)).read_into(out)
    assert not any(out)


@pytest.mark.parametrize("right", "rwa")
def test_a_missing_right(device, home, untouched, right):
    ticket = home.grant("rwa".replace(right, ""))
    assert_denied(device.import_segment(ticket), right, match=f"one with '{right}'")
    assert_denied(device.import_segment(replace(ticket, access="rwa")), right)


@pytest.mark.parametrize("right", "rwa")
def test_one_right_is_enough_for_its_requests(device, home, right):
    remote = device.import_segment(home.grant(right))
    for needed, request in REQUESTS.values():
        if needed == right:
            request(remote)
    assert any(home.peek()) == (right != "r")


def test_outside_the_range(remote, untouched):
    for offset in (-8, SIZE - 7, SIZE, 1 << 40, (1 << 63) - 8, 1 << 64, -(1 << 64)):
        with pytest.raises(softub.AccessDenied, match="outside the 1,048,576 bytes"):
            remote.write(b"12345678", offset)
        with pytest.raises(softub.AccessDenied, match="outside"):
            remote.read(8, offset)
    for request in (
        lambda: remote.write(bytes(SIZE), 1),
        lambda: remote.read(1 << 60),
        lambda: remote.fetch_add(SIZE, 1),
        lambda: remote.compare_swap(-8, 0, 1),
    ):
        with pytest.raises(softub.AccessDenied, match="outside"):
            request()


def test_part_of_a_segment_is_granted_to_the_byte(device, home):
    remote = device.import_segment(home.grant(offset=4099, nbytes=100))
    remote.write(b"x" * 100)
    assert remote.size == 100
    assert remote.read(100) == b"x" * 100
    assert home.peek(102, 4098) == b"\0" + b"x" * 100 + b"\0"


def test_the_home_holds_a_widened_ticket_to_its_range(device, home, untouched):
    ticket = home.grant(offset=4096, nbytes=20_000)
    for before in (0, 4096):
        remote = device.import_segment(replace(ticket, address=ticket.address - before, size=SIZE))
        for offset, size in ((-1, 1), (-1, 2), (19_999, 2), (20_000, 1), (0, 20_001)):
            with pytest.raises(softub.AccessDenied):
                remote.write(b"x" * size, before + offset)
            with pytest.raises(softub.AccessDenied):
                remote.read(size, before + offset)
        with pytest.raises(softub.AccessDenied):
            remote.fetch_add(before + 20_000, 1)


def test_a_revoked_ticket(device, home, untouched):
    ticket, other = home.grant(), device.import_segment(home.grant())
    remote = device.import_segment(ticket)
    remote.read(8)

    home.revoke(str(ticket))
    home.revoke(ticket)

    assert_denied(remote, match="revoked")
    assert_denied(device.import_segment(ticket), match="revoked")
    assert other.read(8) == home.peek(8)


def test_a_closed_segment(home, remote, untouched):
    home.close("segment")
    assert_denied(remote, match="segment is closed")


def test_rotation_locks_out_one_holder_and_keeps_the_other(device, home):
    first = home.grant()
    second = home.rotate(first)
    old, kept = device.import_segment(first), device.import_segment(second)
    assert first.id == second.id
    assert (old.fetch_add(0, 1), kept.fetch_add(0, 1)) == (0, 1)

    third = home.rotate(second)

    assert_denied(old)
    new = device.import_segment(third)
    assert (kept.fetch_add(0, 1), new.fetch_add(0, 1)) == (2, 3)
    with pytest.raises(softub.InvalidTicket, match="no longer valid"):
        home.rotate(first)
    home.revoke(third)
    assert_denied(new)
    assert kept.fetch_add(0, 1) == 4


def test_a_refusal_does_not_stop_the_requests_after_it(device, home, remote, jetty):
    read_only = device.import_segment(home.grant("r"))
    for n, target in enumerate((remote, read_only, remote)):
        jetty.post_write(target, b"x", n)
    done = jetty.wait(3)
    assert [c.ok for c in done] == [True, False, True]
    assert isinstance(done[1].error, softub.AccessDenied)
    assert home.peek(3) == b"x\0x"


def test_a_segment_grants_only_what_it_has():
    with softub.open() as device:
        segment = device.alloc(100, access="r")
        assert segment.grant().access == "r"
        with pytest.raises(ValueError, match="allows only 'r'"):
            segment.grant("rw")
        with pytest.raises(ValueError, match="access must be"):
            segment.grant("read")
        for part in ({"offset": -1}, {"offset": 100}, {"nbytes": 0}, {"offset": 1, "nbytes": 100}):
            with pytest.raises(ValueError, match="cannot grant"):
                segment.grant(**part)


def test_revoking_a_strangers_ticket_is_an_error():
    with softub.open() as device, softub.open() as other:
        segment = device.alloc(8)
        for owner in (device.alloc(8), other.alloc(8), device.create_jetty()):
            with pytest.raises(softub.InvalidTicket, match="segment of this device"):
                segment.revoke(owner.grant())
