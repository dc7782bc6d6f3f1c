"""The bytes that transfers move, and those that they leave alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.engines import SIZE, Peer, cause, scattered
from support.processes import wait_until

import softub
from softub._coord import Disconnected
from softub._core import Buffer
from softub.transfer import TransferNotify, TransferOpcode, _handshake, _notifications


@pytest.mark.parametrize("managed", [False, True])
@pytest.mark.parametrize("opcode", TransferOpcode)
def test_a_batch_of_many_blocks_moves_just_those_bytes(peer, spawn, path, managed, opcode):
    # More blocks than a Jetty holds or a system call takes, and more bytes than one copy.
    size, count = 9 << 20, 9000
    ours, theirs = peer(size, path=path), spawn().make(Peer, size, path=path, managed=managed)
    name, base = theirs.where()
    here, there, lengths = scattered(1, size, count)
    local, remote = bytearray(ours.bytes()), bytearray(theirs.bytes())
    for a, b, n in zip(here, there, lengths, strict=True):
        if opcode is TransferOpcode.Write:
            remote[b : b + n] = local[a : a + n]
        else:
            local[a : a + n] = remote[b : b + n]

    addresses = [ours.base + a for a in here], [base + b for b in there]
    assert ours.engine.batch_transfer_sync(name, *addresses, lengths, opcode) == 0

    assert ours.bytes() == local
    assert theirs.bytes() == remote
    (requests,) = ours.counter("requests")
    assert 4096 < requests < count


@pytest.mark.parametrize("managed", [False, True])
def test_one_long_request_is_sliced(peer, path, managed):
    size = (17 << 20) + 13
    ours, theirs = peer(size, path=path), peer(size, path=path, managed=managed)
    sent = ours.bytes()

    assert ours.write(theirs.where()) == 0
    assert theirs.bytes() == sent
    assert ours.counter("requests") == [1 + 18]

    ours.scramble()
    assert ours.engine.transfer_sync_read(theirs.name, ours.base, theirs.base, size) == 0
    assert ours.bytes() == sent


def test_ten_threads_push_blocks_into_each_layer_as_vllm_does(peer, path):
    layers, blocks, block = 8, 40, 512
    prefill, decode = peer(path=path), peer(path=path)
    caches = np.random.default_rng(1).integers(1, 256, (2, layers, blocks, block), np.uint8)
    caches[1] = 0
    for each, cache in zip((prefill, decode), caches, strict=True):
        starts = [layer.ctypes.data for layer in cache]
        assert each.engine.batch_register_memory(starts, [blocks * block] * layers) == 0

    def push(request):
        ids = range(request, blocks, 10)
        local = [caches[0, n, i].ctypes.data for n in range(layers) for i in ids]
        remote = [caches[1, n, -1 - i].ctypes.data for n in range(layers) for i in ids]
        sizes = np.full(len(local), block)
        return prefill.engine.batch_transfer_sync_write(decode.name, local, remote, sizes)

    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(push, range(10))) == [0] * 10
    assert np.array_equal(caches[1], caches[0, :, ::-1])


def test_neighbouring_registrations_are_not_one(peer, path, caplog):
    ours, theirs = peer(path=path), peer(path=path)
    assert theirs.engine.register_memory(theirs.base + SIZE, SIZE) == 0
    edge = theirs.base + SIZE

    assert ours.engine.transfer_sync_write(theirs.name, ours.base, edge - 8, 16) == -1
    assert "not inside one buffer" in cause(caplog)

    halves = [ours.base, ours.base + 8], [edge - 8, edge], [8, 8]
    assert ours.engine.batch_transfer_sync_write(theirs.name, *halves) == 0
    assert theirs.bytes(SIZE - 8, 16) == ours.bytes(0, 16)


@pytest.mark.parametrize("opcode", TransferOpcode)
def test_one_address_outside_registered_memory_lets_no_byte_move(peer, path, opcode, caplog):
    ours, theirs = peer(path=path), peer(path=path)
    before = bytes(ours.memory), bytes(theirs.memory)
    end = theirs.base + SIZE

    for bad in (0, theirs.base - 1, end - 63, end, end + 4096, 2**64 - 32):
        lists = [ours.base, ours.base + 64], [theirs.base, bad], [64, 64]
        assert ours.engine.batch_transfer_sync(theirs.name, *lists, opcode) == -1
        assert f"64 bytes at {bad:#x} are not inside one buffer" in cause(caplog)
    assert (bytes(ours.memory), bytes(theirs.memory)) == before


def test_the_peer_itself_refuses_memory_that_it_has_unregistered(peer, path, caplog):
    ours, theirs = peer(path=path), peer(path=path)
    assert ours.write(theirs.where()) == 0
    before = theirs.bytes()
    ours.scramble()

    assert theirs.engine.unregister_memory(theirs.base) == 0
    assert ours.write(theirs.where()) == -1

    assert "not inside one buffer" in cause(caplog)
    assert theirs.counter("access_denied")[0] > 0
    assert theirs.bytes() == before


def test_memory_that_is_registered_anew_is_reached_without_an_error(peer, path):
    ours, theirs = peer(path=path), peer(path=path)
    assert ours.write(theirs.where()) == 0
    ours.scramble()

    assert theirs.engine.unregister_memory(theirs.base) == 0
    assert theirs.engine.register_memory(theirs.base, SIZE) == 0

    assert ours.write(theirs.where()) == 0
    assert theirs.bytes() == ours.bytes()


def test_nothing_lands_after_unregistering_returns(peer, path):
    ours, theirs = peer(path=path), peer(path=path)

    def write_until_refused():
        while ours.write(theirs.where()) == 0:
            pass

    writer = threading.Thread(target=write_until_refused)
    writer.start()
    wait_until(lambda: theirs.bytes() == ours.bytes())
    assert theirs.engine.unregister_memory(theirs.base) == 0
    theirs.memory[:SIZE] = bytes(SIZE)
    writer.join()

    assert theirs.bytes() == bytes(SIZE)


def test_a_cached_window_can_be_the_local_buffer(peer):
    ours, theirs = peer(path="wire"), peer(path="wire")
    with softub.open(path="wire") as device:
        segment = device.alloc(SIZE)
        segment.buffer[:] = ours.bytes()
        with ours.engine.devices[0].import_segment(segment.grant()).map() as window:
            if window.kind != "paged":
                pytest.skip("needs userfaultfd")
            address = Buffer.borrow(window.buffer, True).address
            assert ours.engine.transfer_sync_write(theirs.name, address, theirs.base, SIZE) == 0
    assert theirs.bytes() == ours.bytes()


def test_batches_run_in_the_background_and_are_collected_once(peer, path, caplog):
    ours, theirs = peer(path=path), peer(path=path)
    engine, step = ours.engine, SIZE // 64
    first, *others = [
        engine.transfer_submit_write(theirs.name, ours.base + at, theirs.base + at, step)
        for at in range(0, SIZE, step)
    ]

    assert engine.get_batch_transfer_status(others) == 0
    wait_until(lambda: engine.transfer_check_status(first) == 1)
    assert theirs.bytes() == ours.bytes()

    assert engine.transfer_check_status(first) == -1
    assert "collected once" in cause(caplog)


def test_a_notification_follows_its_bytes_and_never_a_failure(peer, path, caplog):
    ours, theirs = peer(path=path), peer(path=path)

    def write(address, note):
        arguments = theirs.name, ours.base, address, SIZE, TransferOpcode.Write
        return ours.engine.transfer_sync(*arguments, TransferNotify(*note))

    assert write(theirs.base, ("long", "x" * 65_536)) == -1
    assert "at most 65,536 characters" in cause(caplog)
    assert write(theirs.base + 1, ("outside", "")) == -1
    assert theirs.bytes() != ours.bytes()

    notes = [("a\nb", '"\0é'), ("", "😀" * 65_536)]
    assert [write(theirs.base, note) for note in notes] == [0, 0]
    assert theirs.engine.get_notifies() == [TransferNotify(*note) for note in notes]
    assert theirs.bytes() == ours.bytes()


@pytest.mark.parametrize(("ids", "result"), [(1, 0), (0, -1)])
def test_a_notification_whose_answer_is_lost_arrives_once(peer, monkeypatch, ids, result):
    def ask(location, request, *others):
        answer = really_ask(location, request, *others)
        if request["op"] == "notify" and not lost:
            lost.append(answer)
            raise Disconnected("reset")
        return answer

    ours, theirs, note = peer(), peer(), TransferNotify("a", "b")
    really_ask, lost = _handshake.ask, []
    monkeypatch.setattr(_handshake, "ask", ask)
    monkeypatch.setattr(_notifications, "_MAX_IDS", ids)

    write = theirs.name, ours.base, theirs.base, 8, TransferOpcode.Write, note
    assert ours.engine.transfer_sync(*write) == result

    assert lost
    assert theirs.engine.get_notifies() == [note]


@pytest.mark.slow
def test_100_000_transfers_leave_the_descriptor_count_flat(spawn, path):
    ours, theirs = (spawn().make(Counted, path=path) for _ in range(2))
    where = theirs.where()
    ours.repeat(where, 100)
    counts = ours.descriptors(), theirs.descriptors()

    for _ in range(10):
        ours.repeat(where, 10_000)

    # The first count may include the handshake's socket, which its server was still closing.
    wait_until(lambda: ours.descriptors() <= counts[0] and theirs.descriptors() <= counts[1])
    assert theirs.bytes(0, 80_000) == ours.bytes(0, 80_000)


class Counted(Peer):
    def repeat(self, where, count):
        (name, base), engine = where, self.engine
        self.scramble()
        for n in range(count):
            request = name, self.base + 8 * n, base + 8 * n, 8
            if n % 100:
                assert engine.transfer_sync_write(*request) == 0
            else:
                batch = engine.transfer_submit_write(*request)
                assert engine.get_batch_transfer_status([batch]) == 0
