"""What sets up over TCP or through a store, on a keyed fabric."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest
from support import keepers, urma_programs
from support.processes import MAX_WAIT
from support.ranks import FolderStore

import softub
from softub._core._key import Key
from softub.collectives import Group
from softub.memory import Pool
from softub.transfer import TransferEngine
from softub.transfer._engine import TransferNotify

TICKET = b"softub-1-"


def test_sealed_text_is_good_only_whole_and_in_its_place(key):
    fabric_key = Key.read(key)
    sealed = fabric_key.seal("here", "héllo")
    assert fabric_key.unseal("here", sealed, "it") == "héllo"
    assert sealed != fabric_key.seal("here", "héllo")
    changed = sealed[:60] + "AB"[sealed[60] == "A"] + sealed[61:]
    for place, text in (("there", sealed), ("here", changed), ("here", sealed[:30])):
        with pytest.raises(softub.KeyMismatch):
            fabric_key.unseal(place, text, "it")
    with pytest.raises(softub.InvalidSetting, match="version '2'"):
        fabric_key.unseal("here", sealed.replace("-1-", "-2-"), "it")


@pytest.fixture
def engine():
    """Gives an engine, its name, and an array that it has registered."""
    with ExitStack() as stack:

        def start(key):
            made = stack.enter_context(TransferEngine(key=key, path="wire", timeout=30))
            assert made.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
            array = np.zeros(4096, np.uint8)
            assert made.register_memory(array.ctypes.data, array.size) == 0
            return made, f"127.0.0.1:{made.get_rpc_port()}", array

        yield start


@contextmanager
def recorded(port):
    """Gives the name of a relay to that TCP port, and each connection's lines."""
    connections = []

    def relay():
        with suppress(OSError):
            while True:
                with (
                    server.accept()[0] as near,
                    socket.create_connection(("127.0.0.1", port)) as far,
                ):
                    connections.append(lines := [])
                    with near.makefile("rb") as asked, far.makefile("rb") as answered:
                        for line in asked:
                            far.sendall(line)
                            lines += [line, answered.readline()]
                            near.sendall(lines[-1])

    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=relay)
        thread.start()
        try:
            yield f"127.0.0.1:{server.getsockname()[1]}", connections
        finally:
            server.shutdown(socket.SHUT_RDWR)
            thread.join()


@pytest.mark.parametrize("keyed", [False, True])
def test_an_engines_handshake_shows_tickets_and_replays_only_without_a_key(engine, key, keyed):
    (home, _, target), (user, _, source) = (engine(key if keyed else "") for _ in range(2))
    source[:] = 7
    with recorded(home.get_rpc_port()) as (name, connections):
        addresses = source.ctypes.data, target.ctypes.data, source.size
        notify = TransferNotify("done", "once")
        assert user.transfer_sync(name, *addresses, user.TransferOpcode.Write, notify) == 0
    assert (target == 7).all()
    assert any(TICKET in line for lines in connections for line in lines) == (not keyed)
    assert len(home.get_notifies()) == 1

    with socket.create_connection(("127.0.0.1", home.get_rpc_port()), MAX_WAIT) as again:
        again.sendall(b"".join(connections[-1][::2]))
        answers = again.makefile("rb").readlines()
    # With a key, that one line is its greeting.
    assert [TICKET in line for line in answers] == [not keyed]


def test_an_engine_with_another_key_learns_nothing(engine, mismatch, caplog):
    theirs, ours, cause = mismatch
    (home, name, target), (user, _, source) = engine(theirs), engine(ours)
    assert user.transfer_sync_write(name, source.ctypes.data, target.ctypes.data, 8) < 0
    assert cause in caplog.text
    assert home.devices[0].counters()["packets_received"] == 0


def test_an_engine_beyond_loopback_takes_a_key(hosts, spawn, key):
    process = hosts[0].adopt(spawn())
    assert process.call(initialize, hosts[0].address, "") == -1
    assert process.call(initialize, hosts[0].address, str(key)) == 0


def initialize(address, key):
    with TransferEngine(key=key) as engine:
        return engine.initialize(address, "P2PHANDSHAKE", "tcp", "")


def sum_between(folder, keys):
    def rank(number):
        with (
            softub.open(key=keys[number], path="wire", timeout=30) as device,
            Group(device, number, 2, FolderStore(folder), timeout=30) as group,
        ):
            values = np.full(4, number + 1.0)
            group.all_reduce(values)
            group.barrier()
            return values.tolist()

    folder.mkdir()
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(rank, range(2)))


@pytest.mark.parametrize("keyed", [False, True])
def test_a_rendezvous_store_is_legible_only_without_a_key(tmp_path, key, keyed):
    assert sum_between(tmp_path / "store", [key if keyed else ""] * 2) == [[3.0] * 4] * 2
    cards = [path.read_bytes() for path in (tmp_path / "store").iterdir()]
    assert [b"identities" in card for card in cards] == [not keyed] * 2
    assert not any(TICKET in card for card in cards)


def test_a_rank_with_another_key_is_named(tmp_path, mismatch):
    theirs, ours, cause = mismatch
    with pytest.raises(softub.KeyMismatch, match=f"rank 1 {cause}"):
        sum_between(tmp_path / "store", [ours, theirs])


def test_a_pool_lends_only_to_holders_of_its_key(tmp_path, key, other_key, monkeypatch):
    store = tmp_path / "pool.db"
    monkeypatch.setenv("SOFTUB_PATH", "wire")
    monkeypatch.chdir(tmp_path)
    with (
        keepers.private_keepers(),
        Pool(store=store, key=key.path.name, tenant="secretive") as pool,
    ):
        pool.lend("4MiB")
        pool.alloc("1MiB", "shared").write(b"lent")
        for wrong, cause in ((other_key, "another fabric key"), ("", "this end has none")):
            with pytest.raises(softub.KeyMismatch, match=f"pool's store.*{cause}"):
                Pool(store=store, key=wrong)
        with Pool(store=store, key=key) as second:
            assert second.open("shared").read(4) == b"lent"
            assert second.device.counters()["key_exchanges"] > 0
        stored = b"".join(path.read_bytes() for path in tmp_path.glob("pool.db*"))
        assert b"softub-sealed-1-" in stored
        assert b"secretive" not in stored


def command(*args, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "softub", *map(str, args)],
        text=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options,
    )


def test_perf_waits_for_a_client_that_has_its_key(key, other_key):
    with command("perf", "--listen", "-P", 0, "--key", key, "--timeout", 30) as server:
        try:
            port = server.stderr.readline().split(":")[-1].strip()
            test = ["perf", "write_lat", "-n", 5, "--path", "wire", "-S", "127.0.0.1", "-P", port]
            for given, cause in ((other_key, "another fabric key"), ("", "this end has none")):
                assert cause in command(*test, "--key", given).communicate()[1]
                assert server.stderr.readline().startswith("Still waiting")
            assert command(*test, "--key", key).communicate()[1] == ""
            assert "Checks passed" in server.communicate(timeout=MAX_WAIT)[0]
        finally:
            server.kill()


@pytest.mark.parametrize("same", [True, False])
def test_a_c_program_takes_its_key_from_the_variable(tmp_path, key, other_key, same):
    program = urma_programs.build(tmp_path / "writer", [urma_programs.PROGRAMS / "write_once.c"])
    with softub.open(key=key) as home:
        segment = home.alloc(8)
        ticket = segment.grant()
        target = (ticket.eid, ticket.id, ticket.token_value, ticket.address)
        done = subprocess.run(
            [program, *map(str, target)],
            env=urma_programs.environment("wire")
            | {"SOFTUB_KEY": os.fspath(key if same else other_key)},
            capture_output=True,
            text=True,
            timeout=MAX_WAIT,
        )
        assert (done.returncode, bytes(segment.buffer)) == (
            (0, b"from C.\0") if same else (9, bytes(8))
        )
        assert ("the peer has another fabric key" in done.stderr) == (not same)
