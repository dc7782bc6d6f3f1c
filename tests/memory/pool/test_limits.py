"""What a pool refuses, and what it does when it runs short."""

import itertools

import pytest
from support.pools import MIB

import softub
from softub._coord import _jetty
from softub._core import _executor
from softub.memory._pool import _pool
from softub.memory._pool._borrower import _reservation
from softub.memory._pool._peers import _access_counts


def test_a_batch_has_a_limit_and_past_it_writes_nothing(pool, monkeypatch):
    monkeypatch.setattr(_executor, "MAX_PIECES", 3)
    pool.lend("1MiB")
    region = pool.alloc(8)
    region.write_many([(0, b"a")] * 3)
    for call in (region.write_many, region.read_many):
        with pytest.raises(softub.LimitReached, match="at most 3 pieces"):
            call(itertools.repeat((0, bytearray(b"b"))))
    assert region.read(1) == b"a"


def test_regions_and_quotas_have_limits(pool, monkeypatch):
    monkeypatch.setattr(_reservation, "MAX_REGIONS", 1)
    monkeypatch.setattr(_pool, "MAX_QUOTAS", 1)
    pool.lend("4MiB")
    with pool.alloc(1), pytest.raises(softub.LimitReached, match="it has 1 regions"):
        pool.alloc(1)
    pool.alloc(1)
    pool.set_quota("a", 1)
    pool.set_quota("a", 2)
    with pytest.raises(softub.LimitReached, match="at most 1 quotas"):
        pool.set_quota("b", 1)


def test_a_lender_keeps_counts_only_for_pages_that_it_has(pool):
    pool.lend("2MiB")
    region = pool.alloc("2MiB")
    (lender,) = pool._state().lenders.values()
    ((replica,),) = (stripe.copies for stripe in region._client.stripes)
    _access_counts.report(
        pool._health, lender, [(replica.id, page, 7) for page in (-1, 1, 2, 1 << 40)]
    )
    assert region.hot_pages() == [(MIB, 7)]


def test_a_borrower_that_cannot_start_a_thread_still_answers(pool, make_pool, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    pool.lend("1MiB")
    region, other = pool.alloc(8), make_pool()
    monkeypatch.setattr(_jetty, "in_background", refuse)
    for _ in range(2):
        assert other._rpc.call(pool._me, "report", 10, holder=region._client.holder.id) == {}


def test_what_two_copies_rule_out_is_a_path_that_cannot_be_had(pool):
    for name in "ab":
        pool.lend("1MiB", name)
    region = pool.alloc("1MiB", copies=2)
    with pytest.raises(softub.PathUnavailable, match="two copies"):
        region.map(kind="shared")
    with region.map(kind="explicit") as window:
        with pytest.raises(softub.PathUnavailable, match="two copies"):
            window.uncached.read(1)
        assert window.kind == "explicit"
