"""The bytes that transfers move, and those that they leave alone."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import pytest
from support.engines import SIZE, Peer, cause, scattered
from support.keys import KeyFile
from support.processes import wait_until

import softub
from softub._core import Buffer
from softub.transfer import (
    TransferEngine,
    TransferNotify,
    TransferOpcode,
    _handshake,
    _notifications,
)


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


@pytest.mark.parametrize("devices", ["a", "a,b"])
@pytest.mark.parametrize("length", [1, 5000])
def test_a_notification_whose_answer_is_lost_arrives_once(peer, monkeypatch, devices, length):
    def send(stream, device, *others):
        really_send(stream, device, *others)
        senders.append(device)
        if len(senders) == 1:
            raise softub.Timeout("no answer")

    ours, theirs = peer(devices=devices), peer(devices=devices)
    notes = [TransferNotify(str(n), "b" * length) for n in range(3)]
    really_send, senders = _notifications.Stream.send, []
    monkeypatch.setattr(_notifications.Stream, "send", send)

    write = theirs.name, ours.base, theirs.base, 8, TransferOpcode.Write
    assert [ours.engine.transfer_sync(*write, note) for note in notes] == [0] * 3

    assert (len(senders), set(senders)) == (4, set(ours.engine.devices))
    assert theirs.engine.get_notifies() == notes


@pytest.mark.parametrize("faults", [None, "loss=0.02,reorder=0.05,duplicate=0.05,seed=1"])
def test_notifications_take_the_rails_and_keep_their_order(peer, monkeypatch, faults):
    monkeypatch.setattr(_notifications, "_RECEIVES", 16)
    ours, theirs = (peer(devices="a,b", faults=faults) for _ in range(2))
    assert ours.write(theirs.where()) == 0
    asked = spy_on_handshakes(monkeypatch)

    def send(name):
        notes = [TransferNotify(name, f"{n}\ud800" * (n % 7) ** 4) for n in range(60)]
        write = theirs.name, ours.base, theirs.base, 8, TransferOpcode.Write
        assert not any(ours.engine.transfer_sync(*write, note) for note in notes)
        return notes

    with ThreadPoolExecutor(4) as pool:
        sent = list(chain(*pool.map(send, "abcd")))
    assert sorted(theirs.engine.get_notifies(), key=lambda note: note.name) == sent
    # Only a stall of seconds makes it probe the peer.
    assert len(asked) < 20


def spy_on_handshakes(monkeypatch):
    """The list to which each answer is added."""

    def ask(*arguments):
        answers.append(answer := really_ask(*arguments))
        return answer

    really_ask, answers = _handshake.ask, []
    monkeypatch.setattr(_handshake, "ask", ask)
    return answers


def test_a_peer_tells_only_of_the_registrations_that_are_used(peer, path, monkeypatch):
    ours, theirs = peer(path=path), peer(path=path)
    there = [theirs.base + SIZE + 16 * n for n in range(1000)]
    assert theirs.engine.batch_register_memory(there, [16] * 1000) == 0
    answers = spy_on_handshakes(monkeypatch)

    for used in (there[:600], there[:600], there[:601]):
        ours.scramble()
        here = [ours.base + 16 * n for n in range(len(used))]
        assert ours.engine.batch_transfer_sync_write(theirs.name, here, used, [16] * len(used)) == 0
        assert theirs.bytes(SIZE, 16 * len(used)) == ours.bytes(0, 16 * len(used))

    assert [len(each["ranges"]) for each in answers if each["ranges"]] == [600, 1]
    # Each import of the direct path has its lease, so none needs packets.
    assert (ours.counter("packets_sent")[0] < 100) == (path == "direct")


def test_registrations_that_replace_others_with_new_bounds_are_reached(peer, path):
    ours, theirs = peer(path=path), peer(path=path)
    spare = theirs.base + SIZE
    for length, count in [(64, 4), (256, 1), (32, 8), (128, 2)]:
        ours.scramble()
        here, there = ([base + length * n for n in range(count)] for base in (ours.base, spare))
        lengths = [length] * count
        assert theirs.engine.batch_register_memory(there, lengths) == 0
        assert ours.engine.batch_transfer_sync_write(theirs.name, here, there, lengths) == 0
        assert theirs.bytes(SIZE, 256) == ours.bytes(0, 256)
        assert theirs.engine.batch_unregister_memory(there) == 0


class Busy(Peer):
    def hold_the_gil(self, fifo):
        """From when the FIFO has a writer until it has had a byte."""
        libc = ctypes.PyDLL(None)
        libc.read(libc.open(os.fsencode(fifo), os.O_RDONLY), ctypes.create_string_buffer(1), 1)


@pytest.mark.parametrize("keyed", [False, True])
def test_an_engine_serves_a_new_peer_while_its_interpreter_is_busy(
    peer, spawn, path, keyed, tmp_path
):
    options = {"path": path, "timeout": 20, "key": str(KeyFile(tmp_path / "k")) if keyed else None}
    ours, theirs = peer(**options), spawn().make(Busy, **options)
    name, base = theirs.where()
    notes = [TransferNotify("request", str(n)) for n in range(600)]
    os.mkfifo(fifo := tmp_path / "fifo")
    theirs.start("hold_the_gil", fifo)

    with fifo.open("wb"):
        assert ours.engine.send_probe(name) == 0
        assert ours.engine.get_first_buffer_address(name) == base
        assert ours.write((name, base)) == 0
        write = name, ours.base, base, 8, TransferOpcode.Write
        assert not any(ours.engine.transfer_sync(*write, note) for note in notes)

    theirs.process.result()
    assert theirs.bytes() == ours.bytes()
    assert theirs.call("get_notifies") == notes


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.timeout(600)
def test_an_engine_holds_a_million_registrations(peer, caplog):
    count = 1_000_000
    ours, theirs = peer(8 * count, path="wire"), peer(8 * count, path="wire")
    there = [theirs.base + 8 * (count + n) for n in range(count)]
    assert theirs.engine.batch_register_memory(there[1:], [8] * (count - 1)) == 0
    assert theirs.engine.register_memory(there[0], 8) == -1
    assert "at most 1,000,000 registrations" in cause(caplog)

    used = there[1::25]
    here = [ours.base + address - there[0] for address in used]
    assert ours.engine.batch_transfer_sync_read(theirs.name, here, used, [8] * len(used)) == 0

    words = ours.memory.cast("Q"), theirs.memory.cast("Q")
    assert words[0][1:count:25] == words[1][count + 1 :: 25]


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


@pytest.mark.parametrize("dtype", [np.uint64, np.int64, ">u8"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_batch_takes_arrays(peer, dtype, step):
    ours, theirs = peer(), peer()
    offsets, expected = np.arange(0, 4096, 64), bytearray(theirs.bytes())
    columns = ours.base + offsets, theirs.base + 2 * offsets, np.full(64, 50)
    arrays = [column.astype(dtype)[::step] for column in columns]
    assert ours.engine.batch_transfer_sync_write_arrays(theirs.name, *arrays) == 0
    for offset in offsets[::step].tolist():
        expected[2 * offset : 2 * offset + 50] = ours.bytes(offset, 50)
    assert theirs.bytes() == expected
    assert ours.engine.batch_transfer_sync_write_arrays(theirs.name, *arrays[:2], [50]) == -1


def test_an_engine_that_listens_is_reached_through_futures(peer):
    ours, memory = peer(), np.zeros(64, np.uint8)
    with TransferEngine() as engine:
        name, base = engine.listen(), memory.ctypes.data
        assert name.startswith(f"127.0.0.1:{engine.get_rpc_port()}/")
        with pytest.raises(softub.Error, match="initialized already"):
            engine.listen()
        write = [ours.base], [base], [64], TransferOpcode.Write, TransferNotify("from", "hello")
        with pytest.raises(softub.AccessDenied):
            ours.engine.submit(name, *write).result()
        assert engine.register_memory(base, 64) == 0
        with pytest.raises(softub.PeerLost, match="another engine has its port"):
            ours.engine.submit(name + "0", *write).result()
        assert not memory.any()
        ours.engine.submit(name, *write).result()
        assert memory.tobytes() == ours.bytes(0, 64)
        assert engine.get_notifies() == [write[-1]]
