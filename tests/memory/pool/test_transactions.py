"""The directory's transactions on every store: what they read, and when they conflict."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

import pytest
from support.stores import started

from softub._coord import StoreSilent
from softub._core import Key, create_key
from softub.memory import PoolExhausted, QuotaExceeded, RegionExists
from softub.memory._pool._borrower._reservation import reserve
from softub.memory._pool._peers._site import Site
from softub.memory._pool._records._state import (
    PAGE,
    LenderRecord,
    Move,
    Peer,
    RegionRecord,
    Replica,
    State,
    new_id,
)

ME = Peer("me", "::1", "host", "host", 1, "")
names = (f"pool{n}" for n in itertools.count())


@pytest.fixture(
    scope="module",
    params=["sqlite", *(pytest.param(each, marks=pytest.mark.slow) for each in ("etcd", "redis"))],
)
def store(request, tmp_path_factory):
    with started(request.param, tmp_path_factory.mktemp("store")) as url:
        yield url


@pytest.fixture
def site(store):
    return Site(next(names), store, 60)


@pytest.fixture
def connect(site, tmp_path):
    """Opens the directory, with a key, as another process would."""
    create_key(str(path := tmp_path / "key"), "aes-256-gcm", 1 << 30)
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            closing(site.directory(Key.read(path), **options))
        )


def lend(pages, key, state):
    state.lenders[key] = LenderRecord(key, ME._replace(id=key), pages)


def taking(site, pages, name=None):
    wanted = RegionRecord(new_id(), name, "tenant", pages * PAGE, 1, ME, 60, ())
    return partial(reserve, site, wanted, "cpu", {}, set())


def interrupted(directory, edit, other):
    """Run `other` between the first try's reads and its commit. Return the number of tries."""
    tries = []

    def slow(state):
        edit(state)
        tries.append(tries or other())

    directory.change(slow)
    return len(tries)


def assert_indexes_agree(directory):
    whole, plain = directory.snapshot(), State()
    plain.regions.update(whole.regions)
    for state in directory.read(), whole:
        assert +state.used() == plain.used()
        assert state.total("count").total() == len(plain.regions)
        assert state.charged("tenant")["tenant"] == plain.charged()["tenant"]
        for name in "abcd":
            assert state.named(name) == plain.named(name)


def test_a_new_process_reads_the_same_few_keys_in_a_pool_of_any_size(site, connect):
    def texts_read():
        directory, count = connect(), 0
        metadata = directory._metadata

        def counting(method, size, *arguments):
            nonlocal count
            count += size(result := method(*arguments))
            return result

        metadata.get = partial(counting, metadata.get, lambda text: 1)
        metadata.list = partial(counting, metadata.list, len)
        metadata.changes = partial(counting, metadata.changes, lambda each: len(each.texts))
        region = directory.change(taking(site, 1, "mine"))
        assert directory.read().named("mine") == region
        directory.change(lambda state: state.regions.pop(region.id))
        directory.mark_lost("spare")
        directory.change(partial(lend, 0, "spare"))
        return count

    directory = connect()
    directory.change(lambda state: (lend(4096, "a", state), lend(0, "spare", state)))
    directory.change(lambda state: state.quotas.update(tenant=1 << 40))
    directory.change(taking(site, 1))
    few = texts_read()
    directory.change(lambda state: [taking(site, 1, f"r{n}")(state) for n in range(200)])
    assert texts_read() == few


@pytest.mark.parametrize("copies", [1, 2])
def test_an_allocation_among_many_lenders_reads_the_totals_of_a_few(site, connect, copies):
    def peer(n):
        return ME._replace(id=f"l{n}", eid=f"::ffff:192.0.2.{n + 1}", host=f"machine{n}-net-pid")

    def join(state):
        state.lenders.update({f"l{n}": LenderRecord(f"l{n}", peer(n), 4) for n in range(40)})

    def take(directory, host, pages, copies):
        wanted = RegionRecord(new_id(), None, "tenant", pages * PAGE, copies, peer(host), 60, ())
        return directory.change(partial(reserve, site, wanted, "cpu", {}, set()))

    (first := connect()).change(join)
    for host in range(40):
        assert take(first, host, 1, 1).lenders == {f"l{host}"}
    directory, accounts = connect(), []
    directory.read()
    listing = directory._metadata.list
    directory._metadata.list = lambda prefix: accounts.extend(found := listing(prefix)) or found
    region = take(directory, 7, 2, copies)
    assert (region.stripes[0].copies[0].lender, len(region.lenders)) == ("l7", copies)
    assert 1 <= len(accounts) <= 3

    # What the few cannot hold goes to any, down to the last page.
    take(directory, 7, 120 - 2 * copies, 1)
    with pytest.raises(PoolExhausted):
        take(directory, 7, 1, 1)
    assert set(directory.snapshot().used().values()) == {4}


def test_a_process_that_has_the_directory_to_itself_reads_nothing_twice(site, connect):
    directory, other, asked = connect(), connect(), []
    directory.change(partial(lend, 64, "a"))
    for name in "ab":
        directory.change(taking(site, 1, name))
    get = directory._metadata.get
    directory._metadata.get = lambda key: asked.append(key) or get(key)
    region = directory.read().named("a")
    directory.change(lambda state: state.regions.pop(region.id))
    assert directory.read().named("a") is None
    assert set(asked) == {"revision"}

    # Another's change, although it does not get in the way, ends what was known.
    second = directory.read().named("b")
    delete = partial(other.change, lambda state: state.regions.pop(second.id))
    assert interrupted(directory, lambda state: state.notes.update(note=1), delete) == 1
    assert directory.read().named("b") is None
    assert_indexes_agree(directory)


@pytest.mark.parametrize(("reads", "writes"), [(85, 1000), (85, 1100), (110, 40)])
def test_a_change_may_both_read_and_write_many_keys(site, connect, reads, writes):
    def edit(state):
        assert not any(f"absent{n}" in state.notes for n in range(reads))
        for n in range(writes):
            state.put_note(f"note{n}", n)

    (directory := connect()).change(partial(lend, 64, "a"))
    directory.change(edit)
    assert sum(key.startswith("note") for key in directory.snapshot().notes) == writes


def test_a_change_is_not_repeated_for_one_to_another_region(site, connect):
    one, other = connect(), connect()
    one.change(partial(lend, 64, "a"))
    first, second = (one.change(taking(site, 1)) for _ in range(2))

    def ready(region, state):
        state.regions[region.id] = replace(state.regions[region.id], ready=True)

    assert (
        interrupted(one, partial(ready, first), lambda: other.change(partial(ready, second))) == 1
    )
    assert [each.ready for each in one.snapshot().regions.values()] == [True, True]


@pytest.mark.parametrize(
    ("error", "pages", "name"),
    [(PoolExhausted, 40, None), (QuotaExceeded, 20, None), (RegionExists, 1, "a")],
)
def test_room_quotas_and_names_are_not_promised_twice(site, connect, error, pages, name):
    one, other = connect(), connect()
    one.change(partial(lend, 64, "a"))
    if error is QuotaExceeded:
        one.change(lambda state: state.quotas.update(tenant=32 * PAGE))
    with pytest.raises(error):
        interrupted(one, taking(site, pages, name), lambda: other.change(taking(site, pages, name)))
    assert one.read().used() == {"a": pages}


def test_a_lender_cannot_shrink_below_what_is_taken_meanwhile(site, connect):
    one, other = connect(), connect()
    one.change(partial(lend, 64, "a"))

    def shrink(state):
        lend(state.used()["a"], "a", state)

    interrupted(one, shrink, lambda: other.change(taking(site, 3)))
    assert one.read().lenders["a"].pages == 3


def test_marking_a_lender_lost_cancels_a_move_that_starts_meanwhile(site, connect):
    one, other = connect(), connect()
    one.change(partial(lend, 1, "a"))
    region = one.change(taking(site, 1))
    one.change(partial(lend, 1, "b"))
    (stripe,) = region.stripes
    moving = replace(stripe, move=Move(stripe.copies[0], Replica("new", "b")))
    start = partial(other.change, lambda state: state.set_stripe(region.id, 0, moving))
    interrupted(one, lambda state: state.mark_lost("b"), start)
    assert one.read().regions[region.id] == region
    assert_indexes_agree(one)


@pytest.mark.parametrize("quota", [None, 70])
def test_racers_take_exactly_what_there_is(site, connect, quota):
    directory = connect()
    directory.change(lambda state: (lend(60, "a", state), lend(30, "b", state)))
    if quota:
        directory.change(lambda state: state.quotas.update(tenant=quota * PAGE))

    def take_all(mine):
        for count in itertools.count():
            try:
                mine.change(taking(site, 1))
            except (PoolExhausted, QuotaExceeded):
                return count

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(take_all, [connect() for _ in range(8)])) == (quota or 90)
    used = directory.snapshot().used()
    assert used["a"] <= 60
    assert used["b"] <= 30
    assert_indexes_agree(directory)


@pytest.mark.parametrize("seed", range(3))
def test_indexes_and_a_lenders_view_follow_any_changes(site, connect, seed):
    rng, one, other, lender = random.Random(seed), connect(), connect(), connect(resident=True)
    one.change(lambda state: (lend(64, "a", state), lend(40, "b", state)))

    def free(choice, state):
        for region in filter(None, [state.named(choice)]):
            del state.regions[region.id]

    def some_edit():
        name, quota = rng.choice("abcd"), rng.choice([50, 200]) * PAGE
        return rng.choice(
            [
                *[taking(site, rng.choice([1, 1, 2, 30]), rng.choice([name, None]))] * 4,
                *[partial(free, name)] * 3,
                lambda state: state.quotas.update(tenant=quota),
                lambda state: state.quotas.pop("tenant", None),
            ]
        )

    seen = lender.snapshot()
    for _ in range(25):
        with suppress(PoolExhausted, QuotaExceeded, RegionExists):
            interrupted(one, some_edit(), partial(other.change, some_edit()))
        assert_indexes_agree(one)
        now, fresh = lender.snapshot(), connect().snapshot()
        assert (dict(now.regions), now.quotas) == (dict(fresh.regions), fresh.quotas)
        assert now.changed_since(seen) == set(now.regions) ^ set(seen.regions)
        assert all(now.used()[key] <= each.pages for key, each in now.lenders.items())
        seen = now


def test_a_change_by_softub_0_1_is_noticed_and_indexed(site, connect):
    one, old = connect(), connect()
    one.change(partial(lend, 64, "a"))
    gone = one.change(taking(site, 8, "a"))
    made = replace(gone, id="made", name="b")

    def as_the_release_does():
        text = old._entries.encode("regions/made", made)
        changes = {f"regions/{gone.id}": None, "regions/made": text, "revision": f"1:{new_id()}"}
        assert old._metadata.transact({}, changes)

    assert interrupted(one, taking(site, 1, "c"), as_the_release_does) == 2
    assert (one.read().named("a"), one.read().named("b")) == (None, made)
    assert_indexes_agree(one)


@pytest.mark.parametrize("arrives", ["before", "after"])
def test_a_commit_that_gets_no_answer_applies_once(site, connect, arrives):
    directory, delayed = connect(), []
    directory.change(partial(lend, 64, "a"))
    metadata = directory._metadata

    def time_out(*transaction):
        del metadata.transact
        delayed.append(transaction)
        assert arrives == "after" or metadata.transact(*transaction)
        raise StoreSilent("timed out")

    metadata.transact = time_out
    region = directory.change(taking(site, 1, "a"))
    assert dict(directory.snapshot().regions) == {region.id: region}
    directory.change(lambda state: state.regions.pop(region.id))
    assert not metadata.transact(*delayed[0])
