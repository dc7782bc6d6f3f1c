"""A lender as a service: in the foreground, on its port, at a signal, and short of descriptors."""

import os
import random
import resource
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from support import keepers
from support.cli import cli  # noqa: F401
from support.homes import pattern
from support.keys import KeyFile
from support.lenders import Foreground
from support.pools import MIB, Borrower, kill, lenders, listing, locked, paused, really_held, used
from support.processes import MAX_WAIT, wait_until

import softub
from softub._coord import _keeper
from softub.memory import PoolExhausted
from softub.memory._pool._directory import _history

DATA = bytes(pattern(2 * MIB, 1))
LOST_DATA = 3
slow = pytest.mark.slow


@pytest.fixture
def serve(cli, tmp_path):  # noqa: F811
    return Foreground.starter(cli, tmp_path)


def stored(pool, name, **options):
    with pool.alloc(len(DATA), name, **options) as region:
        region.write(DATA)


def read(pool, name):
    with pool.open(name) as region:
        return region.read(len(DATA))


def free_port():
    """One that the kernel gives to no other test's socket, while no lender has it."""
    ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    for port in random.SystemRandom().sample(range(1024, max(ephemeral, 8192)), 100):
        with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    pytest.fail("found no free port")


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=slow)], ids=["term", "int"]
)
def test_a_foreground_lender_says_when_it_is_ready_and_drains_at_a_signal(
    pool, serve, tmp_path, number
):
    ready = tmp_path / "ready"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(MAX_WAIT)
        a = serve("a", "4MiB", "--ready-file", ready, NOTIFY_SOCKET=systemd.getsockname())
        assert systemd.recv(99) == b"READY=1"
        assert ready.exists()
        assert lenders(pool)["a"]["pid"] == a.process.pid
        region = pool.alloc(len(DATA))
        region.write(DATA)
        pool.lend("4MiB", "b")

        assert a.stop(number) == 0
        assert systemd.recv(99) == b"STOPPING=1"
    assert not ready.exists()
    assert used(pool) == {"b": 2}
    assert region.read(len(DATA)) == DATA
    for entry in ("'a' lends 4 MiB of cpu", "'b'", "draining", "copied 2,097,152 bytes", "ended"):
        assert entry in a.log


def test_a_background_lender_drains_at_sigterm(pool):
    pool.lend("4MiB", "a")
    stored(pool, "weights")
    pool.lend("4MiB", "b")
    keepers.end(lenders(pool)["a"]["pid"])
    assert used(pool) == {"b": 2}
    assert read(pool, "weights") == DATA


@slow
def test_a_foreground_lender_is_resized_and_drained_like_any_other(make_pool, serve, tmp_path):
    a = serve("a", "4MiB")
    (tmp_path / "alias.db").symlink_to(tmp_path / "pool.db")
    pool = make_pool(store=tmp_path / "alias.db")
    pool.lend("8MiB", "a")
    assert [(each["pid"], each["size"]) for each in pool.describe()["lenders"]] == [
        (a.process.pid, 8 * MIB)
    ]
    twin = serve("a", "4MiB", wait=False)
    assert twin.wait() == 1
    assert f"process {a.process.pid}" in twin.log
    pool.drain("a")
    assert a.wait() == 0


@slow
def test_with_no_room_a_lender_serves_on_until_there_is_some(pool, serve):
    a = serve("a", "2MiB")
    stored(pool, "weights")
    pool.lend("1MiB", "small")
    # As `timeout` and systemd send them.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGTERM):
        a.process.send_signal(number)
    a.await_entry("up to 300 s to hand over the rest, since no other lender that answers has room")
    assert "only copy of: weights" in a.log
    assert read(pool, "weights") == DATA
    pool.lend("2MiB", "small")
    assert a.wait() == 0
    assert read(pool, "weights") == DATA


@slow
@pytest.mark.parametrize("by", ["grace", "second signal"])
def test_what_has_no_other_copy_moves_first_and_the_rest_is_named(pool, serve, by):
    a = serve("a", "10MiB", **{"SOFTUB_TIMEOUT": "2"} if by == "grace" else {})
    stored(pool, "only")
    pool.alloc("4MiB", "large")
    pool.lend("2MiB", "b")
    stored(pool, "twice", copies=2)
    pool.lend("2MiB", "c")
    a.process.terminate()
    if by == "second signal":
        a.await_entry("waiting up to")
        a.process.terminate()
    assert a.wait() == LOST_DATA
    assert "could not move, and are lost: large\n" in a.log
    assert read(pool, "only") == read(pool, "twice") == DATA
    assert listing(pool, "large")["state"] == "lost"


@slow
def test_a_second_copy_with_no_room_is_dropped_once_the_other_answers(pool, serve):
    a = serve("a", "2MiB")
    pool.lend("2MiB", "b")
    region = pool.alloc(len(DATA), "twice", copies=2)
    region.write(DATA)
    with paused(pool, "b"):
        a.process.terminate()
        a.await_entry("only copy of: twice")
    assert a.wait() == 0
    assert "keep one copy: twice" in a.log
    assert used(pool) == {"b": 2}
    region.write(DATA[::-1])
    serve("a", "2MiB")
    wait_until(lambda: listing(pool, "twice")["state"] == "ready")
    kill(pool, "b")
    assert read(pool, "twice") == DATA[::-1]


@slow
@pytest.mark.parametrize("leaving", "ab")
def test_a_lender_that_drops_its_copy_leaves_no_atomic_in_doubt(pool, serve, leaving):
    lenders = {name: serve(name, "2MiB") for name in "ab"}
    region, process = pool.alloc(len(DATA), "twice", copies=2), lenders[leaving].process
    seen = []

    def count(_):
        with pool.open("twice") as own:
            while process.poll() is None:
                seen.append(own.fetch_add(0, 1))

    with ThreadPoolExecutor(8) as threads:
        counting = threads.map(count, range(8))
        wait_until(lambda: len(seen) > 200)
        process.terminate()
        list(counting)
    assert "keep one copy: twice" in lenders[leaving].log
    assert sorted(seen) == list(range(region.fetch_add(0, 0)))


@slow
def test_lenders_that_are_all_stopped_at_once_do_not_wait_for_each_other(pool, serve):
    everyone = [serve(name, "2MiB") for name in "abc"]
    stored(pool, "twice", copies=2)
    stored(pool, "once")
    for each in everyone:
        each.process.terminate()
    assert LOST_DATA in [each.wait() for each in everyone]
    assert any("no other lender of such memory stays" in each.log for each in everyone)
    assert [listing(pool, name)["state"] for name in ("once", "twice")] == ["lost", "lost"]


@slow
def test_a_lender_drains_although_the_directory_is_lost_as_it_waits(pool, serve, tmp_path):
    a = serve("a", "2MiB")
    stored(pool, "weights")
    pool.lend("1MiB", "b")
    a.process.terminate()
    a.await_entry("is draining")
    for file in sorted(tmp_path.glob("pool.db*"), reverse=True):
        file.unlink(missing_ok=True)
    a.await_entry("waiting up to")
    pool.lend("2MiB", "c")
    assert a.wait() == 0
    assert read(pool, "weights") == DATA


@slow
def test_a_stopped_borrower_holds_up_only_its_own_region(pool, serve, spawn):
    a = serve("a", "4MiB")
    stored(pool, "held")
    stored(pool, "idle")
    borrower = spawn().make(Borrower)
    borrower.open("held")
    borrower.map()
    borrower.store(b"new")
    pool.lend("4MiB", "b")
    with borrower.process.stopped():
        a.process.terminate()
        a.await_entry("only copy of: held\n")
        assert f"process {borrower.process.pid}" in a.log
    assert a.wait() == 0
    assert (read(pool, "held"), read(pool, "idle")) == (b"new" + DATA[3:], DATA)


@slow
@pytest.mark.parametrize("obstacle", ["borrower", "directory"])
def test_a_second_signal_ends_a_lender_whatever_it_waits_for(pool, serve, spawn, obstacle):
    a = serve("a", "2MiB")
    borrower = spawn().make(Borrower)
    borrower.alloc("2MiB", "held")
    borrower.map()
    pool.lend("2MiB", "b")
    with borrower.process.stopped() if obstacle == "borrower" else locked(pool):
        a.process.terminate()
        a.await_entry("waiting up to")
        assert a.stop() == LOST_DATA


@slow
@pytest.mark.parametrize("successor", ["foreground", "background"])
def test_a_successor_waits_for_its_name_and_its_port(pool, serve, successor):
    address = f"127.0.0.1:{free_port()}"
    old = serve("a", "2MiB", "--address", address)
    stored(pool, "weights")
    pool.lend("1MiB", "b")
    old.process.terminate()
    old.await_entry("draining after a signal")
    new = serve("a", "2MiB", "--address", address, wait=False, foreground=successor == "foreground")
    new.await_entry("lend as 'a' waits")
    pool.lend("2MiB", "b")
    assert old.wait() == 0
    started = new.await_start()
    assert (started["address"], started["state"]) == (address, "lending")
    assert started["pid"] != old.process.pid
    assert read(pool, "weights") == DATA


def test_lend_asks_a_new_keeper_if_the_last_exits_after_its_greeting(pool, monkeypatch):
    pool.lend("1MiB", "a")
    old, connect = lenders(pool)["a"]["pid"], _keeper.connect

    def connect_and_end(*arguments, **options):
        keeper = connect(*arguments, **options)
        if keeper.pid == old:
            keepers.end(old)
        return keeper

    monkeypatch.setattr(_keeper, "connect", connect_and_end)
    pool.lend("2MiB", "a")
    (new,) = pool.describe()["lenders"]
    assert (new["state"], new["size"]) == ("lending", 2 * MIB)
    assert new["pid"] != old


@pytest.mark.parametrize("port", ["same", "other"])
def test_lend_succeeds_a_lender_that_has_yet_to_see_that_it_was_drained(pool, port):
    pool.lend("1MiB", "a", port=(first := free_port()))
    (key,) = pool._state().lenders
    pool._directory.change(lambda state: _history.dismiss(state, key))
    pool.lend("2MiB", "a", port=(second := first if port == "same" else free_port()))
    assert lenders(pool)["a"]["address"] == f"127.0.0.1:{second}"
    stored(pool, "weights")
    assert read(pool, "weights") == DATA


@pytest.mark.parametrize("force", [False, True])
def test_a_drained_lender_ends_although_its_directory_is_deleted_at_once(
    make_pool, serve, tmp_path, force
):
    (folder := tmp_path / "store").mkdir()
    a = serve("a", "2MiB", "--store", folder / "pool.db")
    make_pool(store=folder / "pool.db").drain("a", force=force)
    shutil.rmtree(folder)
    assert a.wait() == 0


@slow
def test_a_lender_is_process_1_of_a_container_that_is_killed_and_replaced(
    hosts, serve, spawn, tmp_path
):
    here, there = hosts
    key = str(KeyFile(tmp_path / "fabric.key"))
    container = [*here.prefix, "unshare", "--pid", "--mount-proc", "--kill-child"]

    def start(name, port):
        address = f"{here.address}:{port}"
        lender = serve(name, "2MiB", "--address", address, "--key", key, inside=container)
        assert (lender.description["pid"], lender.description["address"]) == (1, address)
        parent = lender.process.pid
        return lender, int(Path(f"/proc/{parent}/task/{parent}/children").read_text())

    os.kill(start("a", 4801)[1], signal.SIGKILL)
    a, pid = start("a", 4801)
    borrower = there.adopt(spawn()).make(Borrower, {"address": there.address, "key": key})
    borrower.alloc(len(DATA))
    borrower.write(DATA)
    start("b", 4802)
    os.kill(pid, signal.SIGTERM)
    assert a.wait() == 0
    assert borrower.read(len(DATA)) == DATA


@slow
def test_a_lender_has_the_port_that_it_was_given_or_says_why_not(pool, serve, tmp_path):
    address = f"127.0.0.1:{(port := free_port())}"
    first = serve("a", "1MiB", foreground=False, SOFTUB_ADDRESS=address)
    assert first.description["address"] == address
    for again in (None, port):
        pool.lend("2MiB", "a", port=again)
    assert lenders(pool)["a"]["pid"] == first.description["pid"]
    for name, other in (("a", free_port()), ("b", port)):
        with pytest.raises(softub.InvalidSetting, match=address):
            pool.lend("1MiB", name, port=other)
    with pytest.raises(ValueError, match="65,535"):
        pool.lend("1MiB", "b", port=1 << 16)

    refused = serve("b", "1MiB", "--address", address, wait=False)
    assert refused.wait() == 1
    assert address in refused.log
    (notes := tmp_path / "notes").write_text("mine")
    assert serve("b", "1MiB", "--ready-file", notes, wait=False).wait() == 1
    assert notes.read_text() == "mine"
    assert serve("b", "much", wait=False).wait() == 2
    assert list(lenders(pool)) == ["a"]


@slow
def test_the_log_follows_leases_and_losses_and_has_no_secret(make_pool, serve, spawn, tmp_path):
    key = KeyFile(tmp_path / "fabric.key")
    pool = make_pool(key=str(key))
    a = serve("a", "4MiB", "--key", key)
    borrower = spawn().make(Borrower, {"key": str(key)})
    borrower.alloc("1MiB")
    borrower.process.kill()
    a.await_entry(f"the lease of process {borrower.process.pid}")
    pool.lend("1MiB", "b")
    a.await_entry("lends 1 MiB")
    kill(pool, "b")
    a.await_entry("is lost")
    assert a.stop() == 0
    assert "softub-1-" not in a.log
    assert max(Path(str(key)).read_text().split(), key=len) not in a.log


@slow
def test_a_foreground_lender_fails_with_its_fabric(serve):
    with softub.fabric.start("star:hosts=2") as fabric:
        a = serve("a", "1MiB", "--fabric", fabric.name, "--node", "host0")
    assert a.wait() == 1
    assert "has lost its fabric" in a.log


def fill(pool):
    """Allocate small regions until there is no room."""
    regions = []
    with pytest.raises(PoolExhausted, match="out of descriptors"):  # noqa: PT012
        while True:
            regions.append(pool.alloc(4096, f"r{len(regions)}"))
    return regions


@slow
def test_a_lender_that_is_out_of_descriptors_says_so_is_passed_over_and_recovers(pool, serve):
    a = serve("a", "1GiB", inside=["prlimit", "--nofile=32:96"])
    assert resource.prlimit(a.process.pid, resource.RLIMIT_NOFILE) == (96, 96)
    regions = fill(pool)
    assert len(regions) > 32
    wait_until(lambda: "hard limit of 96" in (lenders(pool)["a"]["problem"] or ""))
    assert "out of descriptors" in a.log

    # A move passes it over too, although it is the emptiest.
    pool.lend("2MiB", "b")
    stored(pool, "weights")
    pool.lend("2MiB", "c")
    pool.drain("b")
    assert listing(pool, "weights")["lenders"] == {"c": 2 * MIB}

    for region in regions:
        pool.delete(region.name)
    wait_until(lambda: lenders(pool)["a"]["problem"] is None)
    assert listing(pool, pool.alloc("4MiB").id)["lenders"] == {"a": 4 * MIB}


@slow
def test_a_lender_that_is_out_of_descriptors_still_drains(pool, serve):
    a = serve("a", "1GiB", inside=["prlimit", "--nofile=64"])
    regions = fill(pool)
    for region in regions:
        region.write(region.name.encode())
    pool.lend("1GiB", "b")
    assert a.stop() == 0
    assert all(region.read(len(region.name)).decode() == region.name for region in regions)


@slow
def test_a_lender_frees_memory_while_borrowers_have_its_last_descriptors(pool, make_pool, serve):
    a = serve("a", "1GiB", inside=["prlimit", "--nofile=64"])
    stored(pool, "weights")
    fill(pool)
    for _ in range(30):
        assert read(make_pool(), "weights") == DATA
    assert len(os.listdir(f"/proc/{a.process.pid}/fd")) >= 63
    pool.delete("weights")
    wait_until(lambda: really_held(a.process.pid) == 0)


@slow
def test_many_small_regions_move_whole_whether_or_not_they_are_open(pool, serve):
    a = serve("a", "1GiB")
    regions = [pool.alloc(4096, f"r{number}") for number in range(140)]
    for number, region in enumerate(regions):
        region.write(DATA[number:][:4096])
        if number % 4:
            region.close()
    pool.lend("100MiB", "b")
    pool.lend("40MiB", "c")
    assert a.stop() == 0
    assert used(pool) == {"b": 100, "c": 40}
    for number, region in enumerate(regions):
        with pool.open(region.name) if number % 4 else region as moved:
            assert moved.read(4096) == DATA[number:][:4096]
