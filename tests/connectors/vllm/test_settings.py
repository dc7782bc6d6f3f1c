"""The connector's settings, which need no vLLM."""

import pytest

from softub import InvalidSetting
from softub.connectors.vllm._settings import Settings
from softub.memory import Pool

MIB = 1 << 20


@pytest.fixture
def pool(pool_apart):
    with Pool() as pool:
        yield pool


def test_a_misspelt_setting_is_refused():
    with pytest.raises(InvalidSetting, match="no setting 'lent'; it has lend, "):
        Settings.parse({"lent": "1GiB"})


def test_a_later_server_takes_the_room_of_later_lenders(pool):
    pool.lend("8MiB", "a", until_exit=True)
    Settings().open_store(pool).close()
    pool.lend("8MiB", "b", until_exit=True)
    with Settings().open_store(pool) as store:
        store.refresh()
        assert {shard["lender"] for shard in store.describe()["shards"]} == {"a", "b"}


def test_a_store_keeps_the_size_that_it_was_made_with(pool):
    pool.lend("16MiB", until_exit=True)
    with Settings(size="4MiB").open_store(pool), Settings().open_store(pool) as store:
        assert store.describe()["size"] == 4 * MIB
