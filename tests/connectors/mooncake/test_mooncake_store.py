"""What `mooncake.store` does that Mooncake's own cannot be asked about."""

import random
import signal

import pytest
from support import keepers
from support.mooncake_stores import Client
from support.processes import run_script, stop, wait_until

from softub.memory import Pool

pytestmark = pytest.mark.slow

VALUE = random.Random(1).randbytes(100_000)
KEYS = [f"key {number}" for number in range(20)]


def lenders(client):
    return [each["pid"] for each in client.pool()["lenders"]]


@pytest.mark.parametrize("ending", ["close", "forget", "kill"])
def test_a_clients_memory_and_objects_go_with_it(client, ending):
    guest = client(global_segment_size=0)
    assert "has no lender" in guest.log()
    assert guest.put("key", VALUE) == -200
    for _ in range(2):
        owner = client()
        assert owner.get("key") == b""
        wait_until(lambda: guest.put("key", VALUE) == 0)
        assert owner.get("key") == VALUE
        getattr(owner.process if ending == "kill" else owner, ending)()
        assert ending != "close" or not guest.is_exist("key")
        wait_until(lambda: not (lenders(guest) or guest.is_exist("key")))
        assert guest.pool()["regions"] == []


def test_a_paused_client_still_lends(client):
    owner = client()
    guest = client(global_segment_size=0)
    with owner.process.stopped():
        assert (guest.put("key", VALUE), guest.get("key")) == (0, VALUE)


@pytest.mark.unsanitized
def test_a_forked_child_does_not_take_the_memory_away(client):
    owner = client()
    assert (owner.put("key", VALUE), owner.close_in_a_child(), owner.get("key")) == (0, 0, VALUE)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(("variable", "replicas"), [("2", 1), ("", 2)])
def test_two_copies_outlast_either_lender(client, victim, variable, replicas):
    reader, writer = client(), client(SOFTUB_MOONCAKE_COPIES=variable)
    assert [writer.put_with(key, VALUE, replica_num=replicas) for key in KEYS] == [0] * len(KEYS)
    assert reader.batch_is_exist(KEYS) == [1] * len(KEYS)
    stop(pid := lenders(writer)[victim])
    try:
        assert reader.get_batch(KEYS) == [VALUE] * len(KEYS)
    finally:
        keepers.end(pid, signal.SIGKILL)
    assert reader.get_batch(KEYS) == [VALUE] * len(KEYS)
    assert (reader.close(), writer.close()) == (0, 0)


def test_a_client_sees_at_once_what_a_newcomer_has_put(client):
    first, second = client(), client()
    assert second.put_batch(KEYS, [VALUE] * len(KEYS)) == 0
    assert first.batch_is_exist(KEYS) == [1] * len(KEYS)


def test_clients_that_start_together_can_all_put_at_once(pool_apart, spawn):
    with Pool(name="mooncake-localhost-50051") as pool:
        pool.lend("1GiB")
    processes = [spawn() for _ in range(6)]
    for process, key in zip(processes, KEYS, strict=False):
        process.start(join_and_put, key)
    assert [process.result() for process in processes] == [(0, VALUE)] * 6


def join_and_put(key):
    store = Client(global_segment_size=0)
    return store.put(key, VALUE), store.get(key)


def test_a_bad_key_fails_alone(client):
    store, keys = client(), ["first", "k" * 769, "", "last"]
    assert store.put_batch(keys, [VALUE] * 4) == -600
    assert store.get_batch(keys) == [VALUE, b"", b"", VALUE]
    assert store.batch_remove(keys) == [0, -600, -600, 0]
    assert "768" in store.log()


def test_a_client_that_is_not_set_up_says_so_and_finds_nothing(client):
    store = client(works=False, SOFTUB_MOONCAKE_COPIES=3)
    assert "SOFTUB_MOONCAKE_COPIES must be 1 or 2" in store.log()
    assert (store.put("key", VALUE), store.remove_all(), store.health_check()) == (-600, -600, 1)
    assert (store.is_exist("key"), store.get("key"), store.close()) == (0, b"", 0)
    assert "not set up" in store.log()


def test_a_second_setup_is_refused_and_loses_nothing(client):
    store = client()
    store.put("key", VALUE)
    assert store.setup("localhost", "", 1 << 24, 1 << 24, "tcp", "", "") == -600
    assert store.get("key") == VALUE


def test_it_uses_the_device_of_an_engine(pool_apart):
    done = run_script("""
        import softub.transfer
        softub.transfer.replace_mooncake()
        from mooncake.engine import TransferEngine
        from mooncake.store import MooncakeDistributedStore

        engine, store = TransferEngine(), MooncakeDistributedStore()
        engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "")
        store.setup("127.0.0.1", "P2PHANDSHAKE", 1 << 24, 1, "rdma", "", "", engine.get_engine())
        print(store.put("key", b"value"), store.get("key"))
        print(store.get_hostname() == engine.devices[0].address, store.close())
        print(engine.allocate_managed_buffer(4096) > 0)
    """)
    assert done.stdout.split() == ["0", "b'value'", "True", "0", "True"], done.stderr


def test_a_dummy_client_uses_the_lenders_of_the_pool_named_mooncake(pool_apart):
    done = run_script("""
        import softub.memory, softub.transfer
        softub.transfer.replace_mooncake()
        from mooncake.store import MooncakeDistributedStore

        softub.memory.Pool(name="mooncake").lend("16MiB")
        store = MooncakeDistributedStore()
        print(store.setup_dummy(1 << 20, 1 << 20, "127.0.0.1:50052"))
        print(store.put("key", b"value"), store.get("key"))
    """)
    assert done.stdout.split() == ["0", "0", "b'value'"], done.stderr
