"""A pause of either end, or of the metadata server, costs time and nothing else."""

import ctypes
import itertools
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.engines import SIZE, Peer, cause
from support.etcd import Etcd, call, encoded
from support.processes import MAX_WAIT, wait_until

import softub
from softub._core import Buffer
from softub.transfer import TransferEngine, TransferNotify, TransferOpcode

pytestmark = pytest.mark.slow

NOTE = TransferNotify("request", "done")


class Caller(Peer):
    def write_and_notify(self, where, length=SIZE):
        name, base = where
        return self.engine.transfer_sync(name, self.base, base, length, TransferOpcode.Write, NOTE)

    def submit(self, where):
        return self.engine.transfer_submit_write(where[0], self.base, where[1], SIZE)

    def write_until_refused(self, where):
        while self.write(where) == 0:
            pass


@pytest.fixture(autouse=True)
def _no_retries(monkeypatch):
    monkeypatch.setenv("MC_RETRY_CNT", "0")


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def caller():
    made = []
    yield lambda *args, **options: made.append(Caller(*args, **options)) or made[-1]
    for each in made:
        each.engine.close()


def test_calls_at_every_stage_outlast_a_pause_of_the_target(caller, spawn, threads, caplog):
    theirs = spawn().make(Peer, devices="a,b")
    where, calls = theirs.where(), []
    single = spawn().make(Peer)
    for target, path in itertools.product((where, single.where()), ("direct", "wire")):
        stranger, introduced, known = (caller(path=path) for _ in range(3))
        assert introduced.engine.get_first_buffer_address(target[0]) == target[1]
        assert known.write(target) == 0
        calls += [(each, target) for each in (stranger, introduced, known)]
    data = os.urandom(SIZE)
    for each in theirs, single:
        each.process.stop()

    for ours, _ in calls:
        ours.memory[:SIZE] = data
    outcomes = [threads.submit(ours.write_and_notify, target) for ours, target in calls]
    batches = [(ours, ours.submit(target)) for ours, target in calls[2::3]]
    time.sleep(8)
    assert not any(outcome.done() for outcome in outcomes)
    assert f"still waiting for '{where[0]}'" in caplog.text
    for each in theirs, single:
        each.process.resume()

    assert [outcome.result(MAX_WAIT) for outcome in outcomes] == [0] * len(calls)
    assert not any(ours.engine.get_batch_transfer_status([batch]) for ours, batch in batches)
    for each in theirs, single:
        assert each.bytes() == data
        assert each.call("get_notifies") == [NOTE] * 6


def test_an_initiator_that_was_paused_for_over_the_grace_goes_on(spawn):
    theirs = spawn().make(Peer, devices="a,b")
    where = theirs.where()
    stranger, known = (spawn().make(Caller, path="wire", timeout=4) for _ in range(2))
    assert known.write(where) == 0
    theirs.process.stop()
    for ours in stranger, known:
        ours.start("write_and_notify", where)
    time.sleep(0.3)

    for ours in stranger, known:
        ours.process.stop()
    time.sleep(5)
    for ours in stranger, known:
        ours.process.resume()
    time.sleep(1)
    theirs.process.resume()

    assert [ours.process.result() for ours in (stranger, known)] == [0, 0]
    assert theirs.call("get_notifies") == [NOTE] * 2


def test_a_paused_server_delays_only_first_contact(peer, threads, tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        ours, known, new = (peer(host=f"127.0.0.1:{n}", server=etcd.url) for n in range(3))
        assert ours.write(known.where()) == 0
        etcd.stop()

        first = threads.submit(ours.write, new.where())
        assert known.engine.register_memory(known.base + SIZE, 64) == 0
        assert ours.write((known.name, known.base + SIZE), 64) == 0
        time.sleep(4)
        assert not first.done()
        etcd.resume()

        assert first.result(MAX_WAIT) == 0
        assert new.bytes() == ours.bytes()


def test_a_paused_engine_keeps_its_name_and_outlasts_its_entry(peer, spawn, threads, tmp_path):
    with Etcd(tmp_path / "etcd") as etcd, TransferEngine() as rival:
        ours = peer(host="127.0.0.1:1", server=etcd.url, path="wire")
        theirs = spawn().make(Peer, host="127.0.0.1:2", server=etcd.url)
        where = theirs.where()
        assert ours.write(where, 8) == 0
        theirs.process.stop()

        claim = threads.submit(rival.initialize, where[0], etcd.url, "ub", "")
        write = threads.submit(ours.write, where)
        time.sleep(1)
        call(etcd.url, "kv/deleterange", key=encoded("\0"), range_end=encoded("\0"))
        time.sleep(5)
        assert not claim.done()
        theirs.process.resume()

        assert (claim.result(MAX_WAIT), write.result(MAX_WAIT)) == (-1, 0)
        assert theirs.bytes() == ours.bytes()


@pytest.mark.parametrize("devices", ["a", "a,b"])
def test_the_grace_ends_every_batch_for_good(caller, spawn, devices, caplog):
    ours, theirs = caller(path="wire", timeout=1), spawn().make(Peer, devices=devices)
    where = theirs.where()
    assert ours.write(where) == ours.write(where) == 0
    before = theirs.bytes()
    ours.scramble()
    theirs.process.stop()

    # So many that a grace for each would outlast this test's wait.
    first, *others = [ours.submit(where) for _ in range(400)]
    wait_until(lambda: ours.engine.transfer_check_status(others[-1]) == -2)
    assert "no answer for 1 s (SOFTUB_TIMEOUT)" in cause(caplog)
    assert ours.engine.get_batch_transfer_status([first, *others[:-1]]) == -1

    theirs.process.resume()
    assert ours.engine.transfer_sync_read(where[0], ours.base, where[1], SIZE) == 0
    assert ours.bytes() == theirs.bytes() == before


def test_a_notification_that_failed_never_arrives(caller, spawn):
    ours, theirs = caller(path="direct", timeout=1), spawn().make(Peer)
    where = theirs.where()
    assert ours.write_and_notify(where) == 0
    theirs.process.stop()

    assert ours.write_and_notify(where) == -1

    theirs.process.resume()
    assert ours.write_and_notify(where) == 0
    time.sleep(0.2)
    assert theirs.call("get_notifies") == [NOTE] * 2


@pytest.mark.parametrize("end", ["killed", "closed"])
def test_waits_end_when_the_peer_dies_or_the_engine_closes(caller, spawn, threads, end):
    theirs = spawn().make(Peer, devices="a,b")
    where = theirs.where()
    stranger, *known = caller(), caller(path="wire"), caller(path="direct")
    assert [ours.write(where) for ours in known] == [0, 0]
    theirs.process.stop()
    outcomes = [threads.submit(ours.write_and_notify, where) for ours in (stranger, *known)]
    time.sleep(2)

    if end == "killed":
        theirs.process.kill()
    else:
        for ours in stranger, *known:
            ours.engine.close()

    assert [outcome.result(MAX_WAIT) for outcome in outcomes] == [-1] * 3


@pytest.mark.parametrize("call", ["sync", "async"])
def test_a_write_that_closing_fails_never_lands(caller, spawn, threads, call):
    ours, theirs = caller(path="wire"), spawn().make(Peer)
    where = theirs.where()
    assert ours.write(where, 8) == 0
    before = theirs.bytes()
    theirs.process.stop()
    sent = threads.submit(ours.write if call == "sync" else ours.submit, where)
    wait_until(lambda: ours.counter("requests")[0] > 2)

    threads.submit(ours.engine.close)
    if call == "sync":
        assert sent.result(MAX_WAIT) == -1
    else:
        wait_until(lambda: ours.engine.transfer_check_status(sent.result()) == -1)

    theirs.process.resume()
    time.sleep(0.3)
    assert theirs.bytes() == before


class Fixed(Peer):
    """Has zeroed memory at the same address in every process, as a restarted server may."""

    ADDRESS = 0x6000_0000_0000

    def __init__(self, **options):
        super().__init__(**options)
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        at, size = ctypes.c_void_p(self.ADDRESS), ctypes.c_size_t(SIZE)
        self.base = libc.mmap(
            at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long()
        )
        self.memory = Buffer.at(self.base, SIZE).view()
        assert self.engine.register_memory(self.base, SIZE) == 0


@pytest.mark.parametrize("stage", ["first contact", "mid-transfer"])
def test_a_write_is_never_replayed_into_a_successor(spawn, tmp_path, stage):
    options = {"host": "127.0.0.1:1", "server": str(tmp_path / "names.db"), "path": "wire"}
    ours, first = spawn().make(Caller, **options | {"host": "127.0.0.1:2"}), spawn()
    where = first.make(Fixed, **options).where()
    if stage == "mid-transfer":
        assert ours.write(where) == 0
    first.stop()
    ours.start("write", where)
    time.sleep(0.3)

    # So that the successor is there by the time that the death is noticed.
    ours.process.stop()
    first.kill()
    second = spawn().make(Fixed, **options)
    assert second.where() == where
    time.sleep(1)
    ours.process.resume()

    assert ours.process.result() == -1
    assert second.bytes() == bytes(SIZE)
    assert ours.write(where) == 0
    assert second.bytes() == ours.bytes()


def test_a_write_is_never_replayed_into_memory_that_was_registered_anew(peer, spawn):
    ours, theirs = spawn().make(Caller, path="wire"), peer()
    assert ours.write(theirs.where(), 8) == 0
    theirs.engine.devices[0].inject("event=port_down")
    ours.start("write", theirs.where())
    time.sleep(0.3)

    assert theirs.engine.unregister_memory(theirs.base) == 0
    theirs.memory[:SIZE] = bytes(SIZE)
    assert theirs.engine.register_memory(theirs.base, SIZE) == 0
    theirs.engine.devices[0].inject("event=port_active")

    assert ours.process.result() == -1
    assert theirs.bytes() == bytes(SIZE)


RELEASES = {
    "unregister": lambda home: home.engine.unregister_memory(home.base),
    "free": lambda home: home.engine.free_managed_buffer(home.base, home.size),
    "close": lambda home: home.engine.close() or 0,
}


def release_under_a_stopped_copy(peer, spawn, threads, how, **options):
    """Returns the Home, the stopped writer, and the future of the call that waits for it."""
    size = 16 << 20
    writer = spawn().make(Caller, size, path="direct")
    for _ in range(20):
        home = peer(size, managed=how == "free", path="direct", **options)
        writer.start("write_until_refused", home.where())
        time.sleep(0.2)
        writer.process.stop()
        outcome = threads.submit(RELEASES[how], home)
        time.sleep(0.3)
        if not outcome.done():
            return home, writer, outcome
        writer.process.resume()
        writer.process.result()
    raise AssertionError("the writer was never stopped in mid-copy")


@pytest.mark.parametrize("how", RELEASES)
def test_giving_memory_up_waits_for_a_peer_that_is_paused_in_mid_copy(
    peer, spawn, threads, how, caplog
):
    home, writer, outcome = release_under_a_stopped_copy(peer, spawn, threads, how)
    if how == "close":
        time.sleep(5.5)  # which is longer than a device waits
        wait_until(lambda: "still waiting for a peer on this host" in caplog.text)
    else:
        assert home.engine.allocate_managed_buffer(8) != 0
    assert not outcome.done()

    writer.process.resume()

    assert outcome.result(MAX_WAIT) == 0
    if how != "free":
        home.memory[: home.size] = bytes(home.size)
        writer.process.result()
        assert home.bytes() == bytes(home.size)


@pytest.mark.parametrize("how", RELEASES)
def test_giving_memory_up_fails_after_the_grace(peer, spawn, threads, how, caplog):
    home, writer, outcome = release_under_a_stopped_copy(peer, spawn, threads, how, timeout=1)

    if how == "close":
        with pytest.raises(softub.Timeout, match="keep the memory unused"):
            outcome.result(MAX_WAIT)
        assert home.engine.get_rpc_port() == -1
    else:
        assert outcome.result(MAX_WAIT) == -1
        assert "keep the memory unused" in cause(caplog)
        writer.process.kill()
        assert RELEASES[how](home) == 0


@pytest.mark.parametrize(("how", "size"), [("unregister", SIZE), ("free", SIZE), ("free", 8 << 20)])
def test_giving_memory_up_waits_for_the_batches_that_use_it(peer, spawn, threads, how, size):
    ours, theirs = peer(size, managed=how == "free", path="wire"), spawn().make(Peer)
    name, base = theirs.where()
    unused = ours.engine.allocate_managed_buffer(size)
    assert ours.write((name, base), 8) == 0
    theirs.process.stop()
    batch = ours.engine.batch_transfer_async_read(name, [ours.base + 64], [base], [4096])

    assert threads.submit(ours.engine.free_managed_buffer, unused, size).result(MAX_WAIT) == 0
    outcome = threads.submit(RELEASES[how], ours)
    time.sleep(0.3)
    assert not outcome.done()
    theirs.process.resume()

    assert outcome.result(MAX_WAIT) == 0
    assert ours.engine.transfer_check_status(batch) == 1


@pytest.mark.parametrize("paused", ["peer", "server"])
def test_a_submission_does_not_wait_for_first_contact(caller, spawn, threads, tmp_path, paused):
    with Etcd(tmp_path / "etcd") as etcd:
        ours = caller(host="127.0.0.1:1", server=etcd.url)
        theirs = spawn().make(Peer, host="127.0.0.1:2", server=etcd.url)
        where, process = theirs.where(), etcd if paused == "server" else theirs.process
        process.stop()

        batches = threads.submit(lambda: [ours.submit(where) for _ in range(400)]).result(MAX_WAIT)

        assert all(batches)
        assert ours.engine.transfer_check_status(batches[0]) == 0
        process.resume()
        assert ours.engine.get_batch_transfer_status(batches) == 0
        assert theirs.bytes() == ours.bytes()
        ours.engine.close()


def test_a_long_wait_says_once_for_whom_and_why(caller, spawn, threads, caplog):
    ours, theirs = caller(path="wire"), spawn().make(Peer)
    where = theirs.where()
    assert ours.write(where, 8) == 0
    theirs.process.stop()

    outcomes = [threads.submit(ours.write, where) for _ in range(3)]
    wait_until(lambda: caplog.messages)
    theirs.process.resume()

    assert [outcome.result(MAX_WAIT) for outcome in outcomes] == [0] * 3
    (said,) = caplog.messages
    assert f"still waiting for '{where[0]}'" in said
    assert "takes connections, but does not answer" in said


def test_a_rail_whose_round_trip_is_longer_than_the_wait_for_it_still_works(monkeypatch):
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", str(MAX_WAIT))
    with Peer(4096, faults="delay=1.6s") as source, Peer(4096) as target:
        assert source.write(target.where()) == 0
        assert target.bytes() == source.bytes()
