"""One UBFM after another, on the same store."""

import json
import random

import pytest
from support import managed
from support.managed import CLOS, assert_bytes_move, endpoints, links, ubfm_counters

import softub
from softub._coord import Url
from softub.fabric import Store
from softub.fabric._node._blocks import Staged


def leading(store):
    assert store.lead("test", 0)
    return store


def assigned(fabric):
    found = fabric.describe()
    return found["nodes"], found["endpoints"], found["routes"]


@pytest.mark.parametrize("node", [None, 2], ids=["on the same node", "on another"])
def test_a_successor_takes_over_under_load(tmp_path, monkeypatch, node):
    first = leading(Store(Url.parse(f"{tmp_path}/state.db")))
    fabric, backend = managed.start(CLOS, store=first)
    fabric.allow("store", "web")
    user, home = fabric.open("host0", name="web"), fabric.open("host3", name="store")
    data = random.Random(1).randbytes(4 << 20)
    segment = home.alloc(len(data))
    ticket = segment.grant()
    fabric.publish(home, "weights", ticket, to="web")
    before = assigned(fabric)

    jetty = user.create_jetty()
    jetty.post_write(user.import_segment(ticket), data)
    fabric.sleep(5e-6)
    backend.stop_manager()
    first.close()
    fabric.sleep(5e-6)
    second = leading(Store(Url.parse(f"{tmp_path}/state.db")))
    with monkeypatch.context() as patch:
        patch.setattr(Staged, "install", lambda *_: pytest.fail("a table was written again"))
        backend.start_manager(second, node=node)
        fabric.settle()
    assert jetty.poll() == []

    assert [done.ok for done in jetty.wait(1, timeout=1)] == [True]
    assert segment.buffer == data
    assert user.counters()["retransmits"] == 0
    assert assigned(fabric) == before
    assert fabric.describe()["ubfm"]["term"] == 2
    assert fabric.fetch(user, "weights") == ticket
    # Events now go to the successor.
    fabric.link_down("leaf1", "spine1")
    fabric.sleep(0.01)
    assert not links(fabric)["leaf1", "spine1"]["up"]
    fabric.close()
    second.close()


def test_a_successor_catches_up_with_what_happened_while_none_ran():
    store = leading(Store())
    fabric, backend = managed.start(CLOS, store=store)
    user, home = fabric.open("host0"), fabric.open("host3", name="store")
    backend.stop_manager()
    assert_bytes_move(user, home)
    with pytest.raises(softub.Timeout, match="manager did not answer"):
        fabric.open("host1")
    home.close()
    fabric.link_down("leaf0", "spine0")
    fabric.sleep(1)

    backend.start_manager(store)
    fabric.sleep(0.01)
    assert endpoints(fabric)["store"]["node"] is None
    assert ubfm_counters(fabric)["unanswered"] == 0
    moved = fabric.open("host2", name="store")
    assert moved.eid == home.eid
    assert_bytes_move(user, moved)


def test_names_keep_their_eids_when_the_whole_fabric_restarts():
    store = leading(Store())
    fabric, _ = managed.start(CLOS, store=store)
    unnamed, named = fabric.open("host3"), fabric.open("host3", name="store")
    fabric.close()
    fabric, _ = managed.start(CLOS, store=store)
    assert list(endpoints(fabric)) == ["store"]
    assert fabric.open("host0", name="store").eid == named.eid != unnamed.eid


def test_a_manager_with_an_empty_store_takes_back_the_entities_it_does_not_know():
    fabric, backend = managed.start(CLOS)
    forgotten = fabric.open("host3")
    backend.start_manager()
    fabric.settle()
    assert fabric.describe()["endpoints"] == []
    assert backend.part.agents[3].space.entities.registered == {}
    assert_bytes_move(fabric.open("host0"), fabric.open("host3"))
    forgotten.close()


def test_endpoints_of_hosts_that_the_topology_has_lost_are_let_go():
    store = leading(Store())
    fabric, backend = managed.start("mesh:4", store=store)
    devices = fabric.open("host3", name="store"), fabric.open("host3")
    fabric.publish(devices[0], "prices", devices[0].alloc(8).grant())
    backend.stop_manager()
    fabric.close()
    fabric, _ = managed.start("mesh:2", store=store)
    assert [(name, each["node"]) for name, each in endpoints(fabric).items()] == [("store", None)]


def test_a_label_passes_from_a_holder_that_is_out_of_reach():
    fabric, _ = managed.start(CLOS)
    first, second = fabric.open("host3"), fabric.open("host0")
    fabric.publish(first, "prices", first.alloc(8).grant())
    fabric.unplug("host3")
    fabric.settle()
    fabric.publish(second, "prices", ticket := second.alloc(8).grant())
    fabric.plug("host3")
    fabric.settle()
    assert fabric.fetch(first, "prices") == ticket


def test_an_edited_topology_overrules_a_stored_access_list(tmp_path):
    store, file = leading(Store()), tmp_path / "pod.toml"

    def list_after_restart(rule, **changes):
        file.write_text(f'shape = "{CLOS}"\nendpoints.store.allow = ["{rule}"]')
        fabric, _ = managed.start(file, store=store)
        with fabric:
            for name, peers in changes.items():
                fabric.allow(name, peers)
            with fabric.open("host0", name="store"):
                return endpoints(fabric)["store"]["allow"]

    assert list_after_restart("web", store=None) is None
    assert list_after_restart("web") is None
    assert list_after_restart("trainer") == ["trainer"]


def test_another_eid_plan_is_refused(tmp_path):
    store, file = leading(Store()), tmp_path / "pod.toml"
    managed.start(CLOS, store=store)[0].close()
    before = store.load()
    file.write_text(f'shape = "{CLOS}"\neids.prefix = "fd77::"')
    with pytest.raises(softub.InvalidSetting, match="under another plan"):
        managed.start(file, store=store)
    assert store.load() == before


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"ubfm": json.dumps({"version": 2})}, "format version 2"),
        ({"ubfm": "{"}, "damaged"),
        ({"endpoint/1": "[]"}, "damaged"),
    ],
)
def test_state_that_cannot_be_read_is_refused_and_left_alone(stored, message):
    store = leading(Store())
    store.put(stored)
    before = store.load()
    with pytest.raises(softub.Error, match=message):
        managed.start(CLOS, store=store)
    assert store.load() == before
