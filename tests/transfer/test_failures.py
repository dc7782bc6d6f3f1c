"""Several devices, and peers or links that fail."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.engines import SIZE, Peer, cause
from support.processes import run_script, wait_until

import softub
from softub.transfer import _endpoints

TWO = {"devices": "mlx5_0, mlx5_1", "path": "wire"}


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    monkeypatch.setenv("MC_SLICE_SIZE", "65536")


def test_slices_are_spread_evenly_over_the_devices(peer):
    ours, theirs = peer(**TWO), peer(**TWO)

    assert ours.write(theirs.where()) == 0

    assert theirs.bytes() == ours.bytes()
    # Half of the 16 slices, and one request to connect.
    assert ours.counter("requests") == [9, 9]
    assert min(theirs.counter("bytes_received")) >= SIZE // 2


def test_short_transfers_take_the_devices_in_turn(peer):
    ours, theirs = peer(path="wire"), peer(**TWO)
    for _ in range(10):
        assert ours.write(theirs.where(), 1000) == 0
    assert min(theirs.counter("bytes_received")) >= 5000


@pytest.mark.parametrize("rule", ["status=ack_timeout,count=all", "event=port_down"])
@pytest.mark.parametrize("broken", [0, 1])
def test_what_fails_on_one_device_is_retried_on_the_other(peer, path, broken, rule):
    ours, theirs = (peer(**TWO | {"path": path}) for _ in range(2))
    ours.engine.devices[broken].inject(rule)

    assert ours.write(theirs.where()) == 0

    assert theirs.bytes() == ours.bytes()
    # The direct path has no use for a second device while the first works.
    assert ours.counter("requests_failed")[broken] > 0 or (path, broken) == ("direct", 1)


@pytest.mark.slow
def test_a_silent_device_of_the_peer_is_avoided_until_it_answers_again(peer):
    ours, theirs = peer(**TWO, timeout=0.5), peer(**TWO)
    assert ours.write(theirs.where()) == 0
    ours.scramble()
    theirs.engine.devices[1].inject("event=port_down")

    assert ours.write(theirs.where()) == 0
    assert theirs.bytes() == ours.bytes()
    assert ours.counter("requests_failed")[1] >= 8

    theirs.engine.devices[1].inject("event=port_active")
    wanted = theirs.counter("bytes_received")[1] + SIZE // 2
    wait_until(
        lambda: ours.write(theirs.where()) == 0 and theirs.counter("bytes_received")[1] >= wanted
    )


@pytest.mark.parametrize(("failures", "result"), [(2, 0), (3, -1)])
def test_mc_retry_cnt_bounds_the_retries(peer, path, monkeypatch, failures, result):
    monkeypatch.setenv("MC_RETRY_CNT", "2")
    ours, theirs = peer(path=path), peer(path=path)
    ours.engine.devices[0].inject(f"status=ack_timeout,count={failures}")

    assert ours.write(theirs.where(), 100) == result
    assert (theirs.bytes(0, 100) == ours.bytes(0, 100)) == (result == 0)
    assert ours.write(theirs.where()) == 0


def test_a_lossy_wire_changes_no_byte(peer):
    faults = "loss=0.05,reorder=0.05,duplicate=0.05,corrupt=0.02,seed=1"
    ours, theirs = peer(**TWO, faults=faults), peer(**TWO, faults=faults)

    assert ours.write(theirs.where()) == 0

    assert theirs.bytes() == ours.bytes()
    assert sum(ours.counter("retransmits")) > 0


def test_a_killed_peer_fails_at_once_and_says_so(peer, spawn, path, caplog):
    ours, theirs = peer(path=path, timeout=1), spawn().make(Peer, path=path)
    where = theirs.where()
    assert ours.write(where) == 0

    theirs.process.kill()

    assert ours.write(where) == -1
    assert f"cannot write to '{where[0]}': nothing listens" in cause(caplog)
    assert ours.engine.send_probe(where[0]) == -102


@pytest.mark.parametrize("end", ["freed", "killed"])
def test_memory_that_a_peer_has_left_is_not_kept_mapped(peer, spawn, monkeypatch, end):
    def shared_bytes():
        lines = [
            line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd" in line
        ]
        bounds = (line.split()[0].split("-") for line in lines)
        return sum(int(stop, 16) - int(start, 16) for start, stop in bounds)

    monkeypatch.setattr(_endpoints, "_SWEEP_INTERVAL", 0.01)
    size = 16 << 20
    ours, theirs = peer(path="direct"), spawn().make(Peer, size, managed=True, path="direct")
    where = theirs.where()
    assert ours.write(where) == 0
    before = shared_bytes()

    if end == "freed":
        assert theirs.call("free_managed_buffer", where[1], size) == 0
    else:
        theirs.process.kill()

    wait_until(lambda: shared_bytes() <= before - size)
    assert ours.write(where) == -1


@pytest.mark.slow
def test_mc_transfer_timeout_ends_transfers_to_a_stopped_peer(peer, spawn, monkeypatch, caplog):
    # The devices would wait for an hour, so only that setting can end a transfer.
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "3600")
    waiter, other = peer(path="wire", timeout=3600), peer(path="wire")
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "5")
    ours = peer(path="wire", timeout=3600)
    theirs = spawn().make(Peer, path="wire")
    name, base = theirs.where()
    assert waiter.write((name, base), 8) == ours.write((name, base), 8) == 0
    theirs.process.stop()
    waiting = waiter.engine.batch_transfer_async_read(name, [waiter.base], [base], [SIZE])
    before, start = ours.bytes(), time.monotonic()

    batch = ours.engine.batch_transfer_async_read(name, [ours.base], [base], [SIZE])
    assert ours.write(other.where()) == 0
    assert ours.engine.transfer_check_status(batch) == 0
    assert ours.engine.transfer_sync_read(name, ours.base, base, SIZE) == -1

    assert time.monotonic() - start >= 5
    assert "MC_TRANSFER_TIMEOUT (5 s" in cause(caplog)
    wait_until(lambda: ours.engine.transfer_check_status(batch) == -2)
    assert waiter.engine.transfer_check_status(waiting) == 0

    # The reads that were given up must not land when the peer wakes.
    theirs.process.resume()
    wait_until(lambda: waiter.engine.transfer_check_status(waiting) == 1)
    assert ours.write((name, base), 8) == 0
    assert ours.bytes() == before


def test_closing_the_engine_ends_a_transfer_that_waits(peer, spawn):
    ours, theirs = peer(path="wire"), spawn().make(Peer, path="wire")
    where = theirs.where()
    assert ours.write(where, 8) == 0
    theirs.process.stop()

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(ours.write, where)
        wait_until(lambda: ours.counter("requests")[0] > 2)
        ours.engine.close()
        assert outcome.result(20) == -1


@pytest.mark.slow
def test_between_two_hosts_a_cut_link_is_routed_around(joined, spawn):
    _, b = hosts = joined
    options = {"devices": "eth0,eth1", "trusted": True, "timeout": 1}
    ours, theirs = (host.adopt(spawn()).make(Peer, host=host.address, **options) for host in hosts)
    where = theirs.where()
    assert ours.write(where) == 0
    assert min(theirs.counter("bytes_received")) >= SIZE // 2

    # The one that the handshake uses too.
    b.run("ip link set eth0 down")
    ours.scramble()

    assert ours.write(where) == 0
    assert theirs.bytes() == ours.bytes()


def test_a_program_may_exit_with_batches_running(path):
    script = """
        import numpy as np
        from softub.transfer import TransferEngine

        engine, memory = TransferEngine(), np.ones(2 << 20, np.uint8)
        engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        name, base = f"127.0.0.1:{engine.get_rpc_port()}", memory.ctypes.data
        engine.register_memory(base, memory.nbytes)
        lists = [base] * 1000, [base + (1 << 20)] * 1000, [1 << 20] * 1000
        print(all([engine.batch_transfer_async_write(name, *lists) for _ in range(20)]))
    """
    done = run_script(script, env={"SOFTUB_PATH": path})
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")


class Interrupted(Peer):
    def read_until_interrupted(self, name, base):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            self.engine.transfer_sync_read(name, self.base, base, SIZE)


def test_an_interrupted_read_never_touches_its_buffer_again(spawn):
    ours, theirs = (spawn().make(Interrupted, path="wire") for _ in range(2))
    where = theirs.where()
    assert ours.write(where, 8) == 0
    before = ours.bytes()
    theirs.process.stop()

    ours.read_until_interrupted(*where)

    theirs.process.resume()
    assert ours.write(where, 8) == 0
    assert ours.bytes() == before


@pytest.mark.slow
def test_engines_run_on_a_managed_fabric(peer):
    with softub.fabric.start("clos:hosts=2,leaves=2,spines=2") as fabric:
        ours, theirs = (peer(fabric=fabric.name, node=f"host{n}") for n in range(2))
        assert ours.write(theirs.where()) == 0
        assert theirs.bytes() == ours.bytes()
