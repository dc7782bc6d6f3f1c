"""Tickets handed out on Jetty 1."""

import pytest

import softub
import softub.sim


@pytest.fixture(params=["direct", "wire", "virtual"])
def devices(request):
    if request.param == "virtual":
        with softub.sim.start("star:hosts=2") as fabric:
            yield fabric.open("host0"), fabric.open("host1")
    else:
        with softub.open(path=request.param) as user, softub.open(path=request.param) as home:
            yield user, home


def test_a_published_ticket_is_fetched_until_it_is_taken_back(devices):
    user, home = devices
    segment = home.register(bytearray(b"weights"))
    with pytest.raises(softub.AccessDenied, match="no ticket as 'modèle'"):
        user.fetch(home.eid, "modèle")
    home.publish("modèle", segment.grant("r"))
    for _ in range(100):
        ticket = user.fetch(home.eid, "modèle")
    assert user.import_segment(ticket).read(7) == b"weights"
    with pytest.raises(softub.AccessDenied, match="no ticket as 'other'"):
        user.fetch(home.eid, "other")
    home.publish("modèle", None)
    with pytest.raises(softub.AccessDenied):
        user.fetch(home.eid, "modèle")


def test_labels_and_tickets_are_checked(devices):
    _, home = devices
    ticket = home.alloc(8).grant()
    for label in ("", "x" * 257):
        with pytest.raises(ValueError, match="from 1 to 256 bytes"):
            home.publish(label, ticket)
    with pytest.raises(softub.InvalidTicket):
        home.publish("a", "not a ticket")
