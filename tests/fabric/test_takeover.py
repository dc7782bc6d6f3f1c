"""One UBFM after another, on the same store."""

import json
import random

import pytest
from support import managed
from support.managed import CLOS, assert_bytes_move, endpoints, links, ubfm_counters

import softub
from softub.fabric._blocks import Staged
from softub.fabric._store import MemoryStore, SqliteStore


def leading(store):
    assert store.lead("test", 0)
    return store


def assigned(fabric):
    found = fabric.describe()
    return found["nodes"], found["endpoints"], found["routes"]


@pytest.mark.parametrize("node", [None, 2], ids=["on the same node", "on another"])
def test_a_successor_takes_over_under_load(tmp_path, monkeypatch, node):
    first = leading(SqliteStore(tmp_path / "state.db"))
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
    second = leading(SqliteStore(tmp_path / "state.db"))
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
    store = leading(MemoryStore())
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
    store = leading(MemoryStore())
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


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"ubfm": json.dumps({"version": 2})}, "format version 2"),
        ({"ubfm": "{"}, "damaged"),
        ({"endpoint/1": "[]"}, "damaged"),
    ],
)
def test_state_that_cannot_be_read_is_refused_and_left_alone(stored, message):
    store = leading(MemoryStore())
    store.put(stored)
    before = store.load()
    with pytest.raises(softub.Error, match=message):
        managed.start(CLOS, store=store)
    assert store.load() == before
