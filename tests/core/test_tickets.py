"""Tickets as text: how they travel, get damaged, and keep their secret."""

import pickle
from dataclasses import replace

import pytest

import softub


@pytest.fixture
def device():
    with softub.open() as device:
        yield device


@pytest.fixture
def ticket(device):
    return device.alloc(100).grant("rw")


def test_a_ticket_survives_the_ways_that_text_travels(device, ticket):
    text = str(ticket)
    assert pickle.loads(pickle.dumps(ticket)) == ticket
    for copy in (
        f" {text}\r\n",
        f'"{text}"',
        f"\ufeff{text}",
        f"{text[:60]}\n  {text[60:]}",
        text.upper(),
        text.encode(),
    ):
        assert softub.Ticket.parse(copy) == ticket
        assert device.import_segment(copy).size == 100


def test_any_changed_or_missing_character_is_noticed(device, ticket):
    text = str(ticket)
    for at, was in enumerate(text):
        for typo in ("", "1" if was == "0" else "0", "é", "\0", "\udc80", was * 2):
            with pytest.raises(softub.InvalidTicket):
                device.import_segment(text[:at] + typo + text[at + 1 :])


def test_the_damage_is_named(device, ticket):
    text = str(ticket)
    for damaged, cause in (
        ("", "an empty string"),
        ("hello", "not a ticket"),
        (b"\xff\xfe", "not a ticket"),
        (repr(ticket), r"use str\(ticket\)"),
        (text[:-5], "cut short"),
        (text + text, "too long"),
        (text[:-8] + "zzzzzzzz", "checksum"),
        (text.replace("-1-", "-3-"), "version 3"),
        (replace(ticket, size=0), "make no sense"),
        (replace(ticket, size=-1), "make no sense"),
        (replace(ticket, eid="home"), "make no sense"),
        (device.create_jetty().grant(), "use import_jetty"),
    ):
        with pytest.raises(softub.InvalidTicket, match=cause):
            device.import_segment(damaged)
    with pytest.raises(TypeError, match="got NoneType"):
        device.import_segment(None)
    with pytest.raises(TypeError, match=r"got Segment.*grant\(\)"):
        device.import_segment(device.alloc(8))


def test_no_repr_or_message_shows_a_token_value(path):
    with softub.open(path=path) as device:
        segment, jetty = device.alloc(8), device.create_jetty()
        ticket = segment.grant()
        remote, inbox = device.import_segment(ticket), device.import_jetty(jetty.grant())
        segment.revoke(ticket)
        jetty.post_write(remote, b"x")
        shown = [device, segment, jetty, ticket, jetty.grant(), remote, inbox, *jetty.wait()]
        for mistake in (
            lambda: remote.write(b"x"),
            lambda: segment.rotate(ticket),
            lambda: device.import_jetty(ticket),
            lambda: device.import_segment(str(ticket)[:-1]),
            lambda: jetty.post_write(str(ticket), b"x"),
        ):
            with pytest.raises((softub.Error, TypeError, ValueError)) as raised:
                mistake()
            shown.append(raised.value)
        for value in (ticket.token_value, jetty.grant().token_value):
            for spelling in (str(value), f"{value:,}", f"{value:08x}"):
                assert spelling not in repr(shown)
