"""EIDs, partitions, access lists and tickets."""

import dataclasses
import json
from ipaddress import IPv6Address

import pytest
from support import managed
from support.managed import CLOS, assert_bytes_move, endpoints, total

import softub
import softub.sim
from softub._topology._loading._load import load_topology
from softub._topology._model import EidPlan, EndpointRule
from softub.fabric import Store
from softub.fabric._node._entities import MAX_TICKETS


@pytest.fixture
def fabric():
    with softub.sim.start(CLOS) as fabric:
        yield fabric


def started(**changes):
    return softub.sim.start(dataclasses.replace(load_topology(CLOS), **changes))


def assert_nothing_gets_through(user, home):
    with home.alloc(64) as segment:
        with pytest.raises((softub.PeerLost, softub.AccessDenied)):
            user.import_segment(segment.grant()).write(b"\xff" * 64)
        assert segment.buffer == bytes(64)


def test_eids_follow_the_plan():
    with started(eids=EidPlan(0xFD12 << 112, node_bits=8, entity_bits=16)) as fabric:
        devices = [fabric.open(host) for host in ("host0", "host2", "host2")]
        assert [str(IPv6Address(d.eid)) for d in devices] == ["fd12::1:1", "fd12::3:1", "fd12::3:2"]
        assert [each["cna"] for each in fabric.describe()["endpoints"]] == [0x41, 0xC1, 0xC2]
        assert_bytes_move(devices[1], devices[2])
        assert_bytes_move(devices[0], devices[2])


def test_a_name_keeps_its_eid_when_it_restarts_or_moves(fabric):
    user, home = fabric.open("host0"), fabric.open("host3", name="store")
    eid = home.eid
    for host in ("host3", "host1", "host2"):
        assert_bytes_move(user, home)
        home.close()
        home = fabric.open(host, name="store")
        assert (home.eid, endpoints(fabric)["store"]["node"]) == (eid, host)
    assert_bytes_move(user, home)
    assert_bytes_move(home, user)


def test_a_ticket_does_not_outlive_its_home(fabric):
    user, home = fabric.open("host0"), fabric.open("host3", name="store")
    ticket = home.alloc(64).grant()
    home.close()
    successor = fabric.open("host3", name="store")
    segment = successor.alloc(64)
    segment.grant()
    with pytest.raises(softub.AccessDenied):
        user.import_segment(ticket).write(b"stale")
    assert segment.buffer == bytes(64)


def test_a_name_in_use_is_refused(fabric):
    home = fabric.open("host3", name="store")
    with pytest.raises(softub.InvalidSetting, match="in use on host3"):
        fabric.open("host0", name="store")
    assert_bytes_move(fabric.open("host0"), home)


def test_a_name_is_taken_from_a_node_that_is_out_of_reach(fabric):
    user, stranded = fabric.open("host0"), fabric.open("host3", name="store")
    fabric.unplug("host3")
    moved = fabric.open("host1", name="store")
    assert moved.eid == stranded.eid
    fabric.plug("host3")
    fabric.settle()
    assert_nothing_gets_through(stranded, user)
    stranded.close()
    fabric.settle()
    assert endpoints(fabric)["store"]["node"] == "host1"
    assert_bytes_move(user, moved)


def test_a_closed_endpoint_is_forgotten_unless_it_has_a_name(fabric):
    named, unnamed = fabric.open("host0", name="store"), fabric.open("host0")
    named.close()
    unnamed.close()
    fabric.sleep(1e-3)
    assert [(e["name"], e["node"]) for e in fabric.describe()["endpoints"]] == [("store", None)]
    assert fabric.open("host0").eid not in (named.eid, unnamed.eid)


def test_a_node_has_63_entities_and_reuses_them(fabric):
    devices = [fabric.open("host0") for _ in range(63)]
    assert len({device.eid for device in devices}) == 63
    with pytest.raises(softub.LimitReached, match="63 Entities"):
        fabric.open("host0")
    devices[20].close()
    assert_bytes_move(fabric.open("host0"), devices[62])


def test_when_eids_run_out_the_name_longest_away_loses_its_own():
    with started(eids=EidPlan(entity_bits=2)) as fabric:
        a, b, c = (fabric.open("host0", name=name) for name in "abc")
        with pytest.raises(softub.LimitReached, match="raise its entity_bits"):
            fabric.open("host0")
        for device in (b, a):
            device.close()
            fabric.settle()
        d = fabric.open("host0", name="d")
        assert (d.eid, set(endpoints(fabric))) == (b.eid, {"a", "c", "d"})
        assert_bytes_move(c, d)


def test_an_open_that_fails_leaves_its_name_free(fabric):
    with pytest.raises(softub.InvalidSetting):
        fabric.open("host0", name="store", inject="nonsense")
    assert_bytes_move(fabric.open("host0"), fabric.open("host1", name="store"))


@pytest.mark.parametrize("host", ["host0", "host3"])
def test_another_partition_gets_nothing_through_with_a_valid_ticket(fabric, host):
    home = fabric.open("host3", partition="red")
    outsider = fabric.open(host, partition="blue")
    assert_nothing_gets_through(outsider, home)
    assert fabric.counters("host3")["wrong_partition"] > 0
    assert_bytes_move(fabric.open(host, partition="red"), home)


def test_the_topology_rules_on_partitions_and_access():
    rules = {"store": EndpointRule("red", ("web-?",)), "web-1": EndpointRule("red")}
    with started(endpoints=rules) as fabric:
        with pytest.raises(softub.AccessDenied, match="puts that endpoint in 'red'"):
            fabric.open("host3", name="store", partition="blue")
        home = fabric.open("host3", name="store")
        assert_bytes_move(fabric.open("host0", name="web-1"), home)
        assert_nothing_gets_through(fabric.open("host0", name="web-10", partition="red"), home)


def test_an_access_list_follows_endpoints_as_they_come_and_can_be_changed(fabric):
    fabric.allow("store", ["web-*", "backup"])
    home = fabric.open("host3", name="store")
    web, other, unnamed = (fabric.open("host0", name=name) for name in ("web-1", "other", None))
    assert_bytes_move(web, home)
    assert_nothing_gets_through(other, home)
    assert_nothing_gets_through(unnamed, home)
    assert total(fabric, "not_allowed") > 0
    assert_bytes_move(home, other)

    fabric.allow("store", "other")
    assert_nothing_gets_through(web, home)
    assert_bytes_move(other, home)
    fabric.allow("store", [])
    assert_nothing_gets_through(other, home)
    fabric.allow("store", None)
    assert_bytes_move(unnamed, home)


def test_a_published_ticket_goes_only_where_policy_and_partition_allow(fabric):
    home = fabric.open("host3", name="store")
    segment = home.alloc(64)
    fabric.publish(home, "weights", segment.grant(), to="web-*")
    web = fabric.open("host0", name="web-1")
    web.import_segment(fabric.fetch(web, "weights")).write(b"hello")
    assert segment.buffer[:5] == b"hello"

    fabric.allow("store", "web-1")
    for asker in ({"name": "other"}, {}, {"name": "web-2"}, {"name": "web-3", "partition": "red"}):
        with pytest.raises(softub.AccessDenied, match="no ticket is published"):
            fabric.fetch(fabric.open("host1", **asker), "weights")


def test_a_label_belongs_to_its_publisher_until_it_withdraws_or_closes(fabric):
    home, rival = fabric.open("host3"), fabric.open("host0")
    first, second = (home.alloc(64).grant() for _ in range(2))
    fabric.publish(home, "weights", first)
    fabric.publish(home, "weights", str(second))
    with pytest.raises(softub.AccessDenied, match="another endpoint"):
        fabric.publish(rival, "weights", first)
    fabric.withdraw(rival, "weights")
    fabric.publish(fabric.open("host1", partition="red"), "weights", first)
    assert fabric.fetch(rival, "weights") == second

    fabric.withdraw(home, "weights")
    with pytest.raises(softub.AccessDenied):
        fabric.fetch(rival, "weights")
    fabric.publish(home, "weights", first)
    home.close()
    with pytest.raises(softub.AccessDenied):
        fabric.fetch(rival, "weights")
    with pytest.raises(softub.Closed):
        fabric.fetch(home, "weights")


@pytest.mark.slow
def test_an_endpoint_has_a_limit_on_its_labels(fabric):
    home = fabric.open("host0")
    ticket = home.alloc(64).grant()
    for number in range(MAX_TICKETS):
        fabric.publish(home, f"shard-{number}", ticket)
    with pytest.raises(softub.LimitReached, match="withdraw one"):
        fabric.publish(home, "more", ticket)
    fabric.withdraw(home, "shard-7")
    fabric.publish(home, "more", ticket)
    assert fabric.fetch(home, "more") == ticket


def test_a_token_value_is_neither_stored_nor_shown():
    store = Store()
    assert store.lead("test", 0)
    fabric, _ = managed.start(CLOS, store=store)
    home = fabric.open("host0")
    ticket = home.alloc(64).grant()
    fabric.publish(home, "weights", ticket)
    visible = json.dumps([store.load(), fabric.describe()])
    assert "weights" in visible
    assert f"{ticket.token_value:08x}" not in visible
    assert str(ticket.token_value) not in visible
