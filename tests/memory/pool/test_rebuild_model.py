"""Random histories of changes, pauses, backups and losses, against a model of what should be."""

import random
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

from softub._coord import IN_MEMORY
from softub._core import Key
from softub.memory._pool._directory import _history
from softub.memory._pool._directory._directory import Directory
from softub.memory._pool._lender import _rebuild
from softub.memory._pool._lender._witness import Witness
from softub.memory._pool._peers._site import Site
from softub.memory._pool._records._errors import Later
from softub.memory._pool._records._state import (
    PAGE,
    LenderRecord,
    Move,
    Peer,
    RegionRecord,
    Replica,
    Stripe,
    new_id,
    new_lender_id,
)


class Lender:
    """It frees what its witness does not list, as a real one does."""

    def __init__(self, world):
        self.id, self.by_id = new_lender_id("cpu"), {}
        self.peer = Peer(self.id, "::1", "host", "host", 1, "")

        def join(state):
            state.lenders[self.id] = LenderRecord(self.id, self.peer, 1000)
            _history.admit(state, self.id)
            return state

        directory, site = world.directory(), Site("model", "/nowhere", 300)
        witness = Witness(site, directory, self.id, self, directory.change(join))
        self.witness = world.stack.enter_context(closing(witness))

    def reconcile(self):
        state = self.witness.read()
        listed = {each.id for *_, stripe in state.stripes() for each in stripe.reserved}
        self.by_id = {key: region for key, region in self.by_id.items() if key in listed}

    def take(self, region, replica):
        self.reconcile()
        self.witness.claim(region)
        self.by_id[replica.id] = region


class World:
    def __init__(self, seed, stack):
        self.random, self.stack = random.Random(seed), stack
        self.metadata = IN_MEMORY.open("/pool/")
        self.client = self.directory()
        self.lenders, self.paused, self.backups = {}, set(), [[]]
        self.model = SimpleNamespace(regions={}, settings={})
        for _ in range(3):
            self.join()

    def directory(self):
        return Directory(self.metadata, "model", Key.read(""), "model", 300, resident=True)

    def awake(self):
        awake = [each for key, each in self.lenders.items() if key not in self.paused]
        return self.random.sample(awake, len(awake))

    def settle(self):
        for lender in self.awake():
            lender.reconcile()

    def pick(self):
        """A region that the directory lists as it should."""
        listed = self.client.snapshot().regions
        same = [each for key, each in self.model.regions.items() if listed.get(key) == each]
        return self.random.choice(same) if same else None

    def put(self, region):
        self.client.change(lambda state: state.regions.update({region.id: region}))
        self.model.regions[region.id] = region

    def join(self):
        if len(self.lenders) < 5:
            lender = Lender(self)
            self.lenders[lender.id] = lender

    def alloc(self):
        def stripe(index):
            copies = tuple(Replica(new_id(), each.id) for each in self.awake()[:2])
            return Stripe(index * PAGE, PAGE, copies)

        key, stripes = new_id(), (stripe(0), stripe(1))
        region = RegionRecord(key, key, "t", 2 * PAGE, 2, self.awake()[0].peer, 300, stripes)
        self.put(region)
        for replica in (replica for each in stripes for replica in each.copies):
            self.lenders[replica.lender].take(key, replica)
        self.put(replace(region, ready=True))

    def delete(self):
        if region := self.pick():
            self.client.change(lambda state: state.regions.pop(region.id))
            del self.model.regions[region.id]

    def change_copies(self):
        """Drop the copy of a paused lender, or else move one."""
        if (region := self.pick()) is None:
            return
        first, second = region.stripes
        awake = tuple(each for each in first.copies if each.lender not in self.paused)
        targets = [e for e in self.awake() if all(p.lender != e.id for p in first.copies)]
        # Only a lender that has yet to wake may know of a later change.
        if not awake or self.client.snapshot().identity.awaited:
            return
        if awake == first.copies and targets:
            move = Move(awake[0], Replica(new_id(), targets[0].id))
            self.put(replace(region, stripes=(replace(first, move=move), second)))
            targets[0].take(region.id, move.target)
            awake = (move.target, *awake[1:])
        self.put(replace(region, stripes=(replace(first, copies=awake), second)))

    def set(self):
        table, key = self.random.choice(["quotas", "notes"]), self.random.choice("xyz")
        value = self.random.choice([None, self.random.randrange(1, 1000)])

        def edit(state):
            getattr(state, table).pop(key, None)
            getattr(state, table).update({key: value} if value else {})

        if not self.client.snapshot().identity.awaited:
            self.client.change(edit)
            self.model.settings[table, key] = value

    def stamp(self):
        with suppress(Later):
            self.awake()[0].witness._stamp()

    def pause(self):
        """One at least stays awake, though not always the same."""
        self.paused = set(self.random.sample(sorted(self.lenders), self.random.randrange(3)))

    def back_up(self):
        self.backups.append(self.metadata._memory.execute("SELECT * FROM pools").fetchall())

    def lose(self):
        with self.metadata._memory as database:
            database.execute("DELETE FROM pools")
            rows = self.random.choice([[], *self.backups[-3:]])
            database.executemany("INSERT INTO pools VALUES (?, ?, ?)", rows)
        # So that it may be one with an old state that comes first.
        self.pause()

    def check_held(self):
        for region in self.model.regions.values():
            for replica in (each for stripe in region.stripes for each in stripe.copies):
                assert replica.id in self.lenders[replica.lender].by_id


@pytest.mark.parametrize("seed", range(20))
def test_the_directory_comes_back_to_what_should_be(seed, monkeypatch):
    monkeypatch.setattr(_rebuild, "_BATCH", 4)
    with ExitStack() as stack:
        world = World(seed, stack)
        actions = [world.alloc, world.change_copies, world.pause] * 2
        actions += [world.delete, world.set, world.stamp, world.join, world.back_up, world.lose]
        for action in [*world.random.choices(actions, k=60), world.lose]:
            action()
            world.settle()
            world.check_held()
        world.paused.clear()
        for _ in range(3):
            world.settle()
        state, model = world.client.snapshot(), world.model
        assert dict(state.regions) == model.regions
        assert {at: getattr(state, at[0]).get(at[1]) for at in model.settings} == model.settings
        assert (state.lenders.keys(), state.identity.awaited) == (world.lenders.keys(), set())
        held = {key for lender in world.lenders.values() for key in lender.by_id}
        assert held == {each.id for *_, stripe in state.stripes() for each in stripe.copies}
