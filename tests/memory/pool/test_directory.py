import pytest

from softub._coord import StoreError


def test_an_allocation_that_failed_cannot_arrive_later(pool):
    pool.lend("1MiB")
    metadata, delayed = pool._directory._metadata, []

    def time_out(*transaction):
        delayed.append(transaction)
        del metadata.transact
        raise StoreError("timed out")

    metadata.transact = time_out
    with pytest.raises(StoreError):
        pool.alloc("1MiB", "region")
    assert not metadata.transact(*delayed[0])
    pool.alloc("1MiB", "region")


def test_notes_are_shared_and_lie_outside_the_root(pool, make_pool):
    pool._directory.change(lambda state: state.notes.update({"a/b": [1, "c"]}))
    assert make_pool()._state().notes["a/b"] == [1, "c"]
    assert list(pool._directory._metadata.list()) == ["revision"]
    pool._directory.change(lambda state: state.notes.pop("a/b"))
    assert "a/b" not in make_pool()._state().notes
