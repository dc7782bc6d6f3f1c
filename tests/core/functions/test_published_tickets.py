"""Tickets handed out on Jetty 1."""

from ipaddress import IPv6Address

import pytest
from support.homes import Home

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


class Asker:
    def __init__(self, eid):
        device = softub.open()
        ping = softub.Ticket(kind="jetty", eid=IPv6Address(eid).exploded, id=5, token_value=0)
        self.remote, self.jetty = device.import_jetty(ping), device.create_jetty()

    def ask(self):
        self.jetty.post_send(self.remote, b"")


def test_an_asker_that_is_stopped_delays_no_other_answer(spawn):
    home = spawn().make(Home)
    eid = home.grant().eid
    asker = spawn().make(Asker, eid)
    home.process.stop()
    asker.ask()
    asker.process.stop()
    home.process.resume()
    with softub.open(timeout=2) as device:
        assert device.ping(eid) > 0
