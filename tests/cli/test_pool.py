"""`softub pool`."""

import json

import pytest
from support import keepers
from support.pools import MIB
from support.processes import wait_until

from softub._coord import _keeper
from softub.memory import Pool


@pytest.mark.slow
def test_an_operator_lends_lists_and_drains(cli, tmp_path, pool_apart):
    def run(*arguments):
        return json.loads(cli.output("pool", *arguments, "--json"))

    with Pool() as pool:
        cli.env |= {"SOFTUB_KEEPER": _keeper.namespace(), "SOFTUB_POOL_STORE": tmp_path / "pool.db"}
        assert run("lend", "4MiB", "--name", "a")["size"] == 4 * MIB
        region = pool.alloc("2MiB", "weights")
        region.write(b"kept", MIB)
        assert "a number and a unit" in cli.failure("pool", "lend", "much", status=2)
        assert "no other lender has room" in cli.failure("pool", "drain", "a")
        assert run("quota", "default", "1.5GiB")["quota"] == 1536 * MIB
        assert run("list") == pool.describe()
        rows = [line.split() for line in cli.output("pool", "list").splitlines()]
        assert ["weights", "ready", "2MiB", "1", "default", "-", "cpu", "a"] in rows
        assert ["default", "2MiB", "1.5GiB"] in rows

        assert run("hot", "weights")["pages"] == [{"offset": MIB, "accesses": 1}]
        pool.lend("4MiB", "b")
        assert cli.output("pool", "drain", "a") == "a has left the pool default.\n"
        assert region.hot_pages() == [(MIB, 1)]
        assert region.read(4, MIB) == b"kept"
        pool.alloc(1, "spare")
        assert run("delete", "spare")["deleted"] == "spare"
        assert run("drain", "b", "--force")["deleted"] == ["weights"]
        wait_until(lambda: not keepers.names())
