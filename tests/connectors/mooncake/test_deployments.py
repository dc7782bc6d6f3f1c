"""Which clients share a store. All run in test hosts, where names and addresses lead nowhere."""

import os
import subprocess

import pytest
from support.etcd import Etcd
from support.keys import KeyFile
from support.processes import wait_until

pytestmark = pytest.mark.slow

VALUE = os.urandom(300_000)


@pytest.fixture
def client(client, monkeypatch):
    """With no directory, as a new user has none."""
    monkeypatch.delenv("SOFTUB_POOL_STORE")
    return client


@pytest.fixture
def key(tmp_path):
    return KeyFile(tmp_path / "key").path


@pytest.fixture
def etcd(tmp_path, hosts):
    with Etcd(tmp_path, hosts[0], hosts[0].address) as server:
        yield server.url.removeprefix("http://")


def share(first, second):
    key = os.urandom(8).hex()
    assert first.put(key, VALUE) == 0
    return second.get(key) == VALUE


def test_one_host_needs_no_setting_however_it_spells_its_master(client, hosts):
    host = hosts[0]
    masters = "127.0.0.1:50051", "localhost:50051", "0.0.0.0:50051", f"{host.address}:50051"
    first, *others = (
        client(host, local_hostname=host.address, master_server_addr=each) for each in masters
    )
    assert all(share(first, other) for other in others)
    pool = first.pool()
    assert pool["name"] == "mooncake-localhost-50051"
    assert {each["address"].partition(":")[0] for each in pool["lenders"]} == {"127.0.0.1"}
    assert first.log() == ""
    assert "only this host shares the store" in others[-1].log()


@pytest.mark.parametrize(
    "difference",
    [{"master_server_addr": "127.0.0.1:50052"}, {"master_server_addr": ""}, {"tenant_id": "a b"}],
)
def test_deployments_are_kept_apart(client, hosts, difference):
    first, second = client(hosts[0]), client(hosts[0], **difference)
    assert not share(first, second)
    assert not share(second, first)


@pytest.mark.parametrize(
    ("setting", "value", "missing"),
    [
        ("master_server_address", "192.0.2.2", "SOFTUB_POOL_STORE or metadata_server"),
        ("master_server_address", "master.invalid:50051", "SOFTUB_POOL_STORE or metadata_server"),
        ("metadata_server", "http://192.0.2.2:8080/metadata", "one etcd or Redis"),
        ("metadata_server", "redis://me:sesame@192.0.2.2:6379", "on each, set SOFTUB_KEY"),
    ],
)
def test_settings_for_several_hosts_never_give_each_its_own(client, hosts, setting, value, missing):
    refused = client(hosts[0], works=False, **{setting: value})
    assert f"{setting} names another host" in refused.log()
    assert missing in refused.log()
    assert "sesame" not in refused.log()


def test_a_file_keeps_such_settings_to_one_host(client, hosts, tmp_path):
    settings = {"master_server_addr": "192.0.2.2:50051", "SOFTUB_POOL_STORE": tmp_path / "pool.db"}
    assert share(client(hosts[0], **settings), client(hosts[0], **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"metadata_server": "{etcd}"},
        {"metadata_server": "etcd://{etcd}", "local_hostname": "localhost"},
        {"metadata_server": "http://192.0.2.1:8080/metadata", "SOFTUB_POOL_STORE": "{etcd}"},
        {"master_server_addr": "etcd://{etcd}"},
        {"metadata_server": "{etcd}", "master_server_addr": "master.invalid:50051"},
    ],
)
def test_two_hosts_need_a_directory_and_a_key(client, hosts, etcd, key, settings):
    given = {"master_server_addr": "192.0.2.1:50051", "SOFTUB_KEY": key}
    given |= {name: value.format(etcd=etcd) for name, value in settings.items()}
    first = client(hosts[0], **{"local_hostname": f"{hosts[0].address}:1234"} | given)
    second = client(hosts[1], **{"local_hostname": hosts[1].address} | given, global_segment_size=0)
    assert share(first, second)
    assert share(second, first)
    (lender,) = second.pool()["lenders"]
    address, port = lender["address"].split(":")
    assert address == hosts[0].address
    assert 12300 <= int(port) <= 14300


def test_redis_is_a_directory_too(client, hosts, key, tmp_path):
    command = ["redis-server", "--bind", hosts[0].address, "--requirepass", "sesame", "--save", ""]
    given = {"metadata_server": f"redis://:sesame@{hosts[0].address}:6379", "SOFTUB_KEY": key}
    with subprocess.Popen([*hosts[0].prefix, *command], cwd=tmp_path) as server:
        try:
            wait_until(lambda: hosts[0].run("ss -Hltn sport = :6379"))
            assert share(*(client(host, master_server_addr="", **given) for host in hosts))
        finally:
            server.kill()


def test_a_master_on_loopback_is_that_hosts(client, hosts, etcd, key):
    given = {"metadata_server": etcd, "SOFTUB_KEY": key}
    first, second = (client(host, local_hostname=host.address, **given) for host in hosts)
    assert not share(first, second)
    assert "only if theirs is 192.0.2.2, with port 50051" in second.log()
    assert share(first, client(hosts[1], master_server_addr="192.0.2.1:50051", **given))
