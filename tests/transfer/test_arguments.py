"""Memory, settings and calls that make no sense."""

import ctypes
import json
import mmap
import socket
import threading

import numpy as np
import pytest
from support.engines import SIZE, cause
from support.processes import run_script

import softub
from softub.transfer import TransferEngine


def map_page(protection):
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return libc.mmap(None, ctypes.c_size_t(4096), protection, flags, -1, ctypes.c_long(0))


@pytest.mark.parametrize("location", ["npu:3", "hip:0"])
def test_a_location_on_a_device_is_refused(peer, location, caplog):
    ours = peer()
    assert ours.engine.register_memory(ours.base + SIZE, 64, location) == -1
    assert f"host memory only, and this is on '{location}'" in cause(caplog)


def test_a_buffer_that_overlaps_its_destination_is_refused(peer, path, caplog):
    ours = peer(path=path)
    assert ours.engine.transfer_sync_write(ours.name, ours.base, ours.base + 100, 4096) == -1
    assert "use a separate buffer" in cause(caplog)


def test_a_device_pointer_is_refused(peer, path, caplog):
    ours, theirs = peer(path=path), peer(path=path)
    # An NPU's memory is such a range: reserved in the process, and closed to the CPU.
    engine, pointer = ours.engine, map_page(0)

    for call in (
        lambda: engine.register_memory(pointer, 64),
        lambda: engine.transfer_sync_write(theirs.name, pointer, theirs.base, 64),
        lambda: engine.transfer_sync_read(theirs.name, pointer, theirs.base, 64),
        lambda: engine.transfer_sync_write(theirs.name, ours.base, theirs.base, 2**64 - 1),
        lambda: engine.write_bytes_to_buffer(pointer, b"x", 1),
    ):
        assert call() == -1
        assert "are not host memory of this process, nor all on one of its CUDA GPUs" in cause(
            caplog
        )
    with pytest.raises(softub.Error, match="not host memory"):
        engine.read_bytes_from_buffer(pointer, 1)


def test_read_only_memory_is_lent_for_reading(peer, path, caplog):
    ours, theirs = peer(path=path), peer(path=path)
    page = map_page(mmap.PROT_READ)
    assert theirs.engine.register_memory(page, 4096) == 0

    assert ours.write((theirs.name, page), 4096) == -1
    assert "allows only 'r'" in cause(caplog)
    assert theirs.engine.transfer_sync_read(ours.name, page, ours.base, 8) == -1
    assert "read-only" in cause(caplog)

    assert ours.engine.transfer_sync_read(theirs.name, ours.base, page, 4096) == 0
    assert ours.bytes(0, 4096) == bytes(4096)


def test_a_batch_is_registered_and_unregistered_whole_or_not_at_all(peer):
    ours = peer(devices="a,b")
    engine, free = ours.engine, ours.base + SIZE

    assert engine.batch_register_memory([free, ours.base + 8], [8, 8]) == -7
    assert engine.batch_register_memory([free, map_page(0)], [8, 8]) == -1
    assert engine.batch_register_memory([free], [8, 8]) == -1
    assert engine.batch_unregister_memory([ours.base, free]) == -3

    assert ours.counter("registered_bytes") == [SIZE, SIZE]
    assert engine.batch_unregister_memory([ours.base]) == 0
    assert ours.counter("registered_bytes") == [0, 0]


def test_managed_buffers_are_apart_and_are_reused(peer, caplog):
    ours = peer()
    engine, sizes = ours.engine, [1, 4096, 4097, 1 << 20, 5 << 20] * 2
    addresses = [engine.allocate_managed_buffer(size) for size in sizes]
    buffers = list(enumerate(zip(addresses, sizes, strict=True)))
    for n, (address, size) in buffers:
        assert engine.write_bytes_to_buffer(address, bytes([n]) * size, size) == 0
    for n, (address, size) in buffers:
        assert engine.read_bytes_from_buffer(address, size) == bytes([n]) * size
        assert engine.free_managed_buffer(address, size) == 0

    assert engine.free_managed_buffer(addresses[0], 1) == -1
    assert "free already" in cause(caplog)
    assert engine.allocate_managed_buffer(1) in addresses
    assert engine.allocate_managed_buffer(1 << 60) == 0
    assert "are available" in cause(caplog)


@pytest.mark.parametrize("bad", [-1, 2**64, 1.0, "8", None, np.float32(8)])
def test_an_address_that_is_no_unsigned_integer_raises_as_in_mooncake(peer, bad):
    ours = peer()
    with pytest.raises(TypeError, match="data_ptr"):
        ours.engine.batch_transfer_sync_write(ours.name, [ours.base], [bad], [8])
    with pytest.raises(TypeError, match="data_ptr"):
        ours.engine.register_memory(bad, 8)


@pytest.mark.parametrize("name", ["", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:70000", "[::1]"])
def test_a_malformed_peer_name_is_explained(peer, name, caplog):
    assert peer().write((name, 4096)) == -1
    assert "HOST:PORT" in cause(caplog)


@pytest.mark.parametrize(
    ("host", "server", "devices", "variables", "message"),
    [
        ("0.0.0.0", "P2PHANDSHAKE", "", {}, "SOFTUB_TRUSTED=1"),
        ("[::]:1", "P2PHANDSHAKE", "", {}, "SOFTUB_TRUSTED=1"),
        ("a..b", "P2PHANDSHAKE", "", {}, "'a..b' does not name an address"),
        ("127.0.0.1", "P2PHANDSHAKE", "", {"MC_MIN_RPC_PORT": "18000"}, "from 18000 to 17000"),
        ("127.0.0.1", "P2PHANDSHAKE", "", {"MC_MAX_RPC_PORT": "65536"}, "MC_MAX_RPC_PORT"),
        ("192.0.2.1", "P2PHANDSHAKE", "", {}, "SOFTUB_TRUSTED=1"),
        ("127.0.0.1", "P2PHANDSHAKE", "192.0.2.1", {}, "SOFTUB_TRUSTED=1"),
        ("127.0.0.1", "P2PHANDSHAKE", "d," * 17, {}, "at most 16 devices"),
        ("127.0.0.1", "etcd://127.0.0.1:1/metadata", "", {}, "etcd://HOST:PORT or redis://"),
        ("127.0.0.1", "http://127.0.0.1:1,127.0.0.1:2/metadata", "", {}, "several Redis or HTTP"),
        ("127.0.0.1", "P2PHANDSHAKE", "", {"MC_TRANSFER_TIMEOUT": "soon"}, "MC_TRANSFER_TIMEOUT"),
        ("127.0.0.1", "P2PHANDSHAKE", "", {"MC_SLICE_SIZE": "0"}, "MC_SLICE_SIZE"),
    ],
)
def test_a_bad_setting_fails_initialize_and_leaves_it_to_be_tried_again(
    host, server, devices, variables, message, monkeypatch, caplog
):
    with TransferEngine() as engine:
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            assert engine.initialize(host, server, "tcp", devices) == -1
        assert message in cause(caplog)
        assert engine.register_memory(4096, 1) == -1
        assert "call initialize first" in cause(caplog)

        assert engine.initialize("localhost:12345:npu_0", "P2PHANDSHAKE", "tcp", " lo,b,") == 0
        assert json.loads(engine.get_local_topology()) == {"cpu:0": [["lo", "b"], []]}
        assert engine.send_probe(f"localhost:{engine.get_rpc_port()}") == 0


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", "both ends must use softub's engine"),
        (b'{"softub_transfer": 99}\n', "speaks version 99"),
        (b'{"softub_transfer": 1, "refused": "no"}\n', "speaks version 1"),
        (b"", "no handshake with"),
    ],
)
def test_a_port_that_is_no_engine_of_this_version_is_explained(peer, answer, message, caplog):
    def serve():
        with server.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        assert peer().write((f"127.0.0.1:{server.getsockname()[1]}", 4096)) == -1
        thread.join()
    assert message in cause(caplog)


def test_an_engine_goes_on_serving_after_nonsense_and_beside_an_idle_caller(peer):
    ours, theirs = peer(), peer()
    location = "127.0.0.1", theirs.engine.get_rpc_port()
    with socket.create_connection(location):
        for line in (b"\xff\n", b"[]\n", b'{"softub_transfer": 2, "op": "notify"}\n'):
            with socket.create_connection(location) as connection:
                connection.sendall(line)
                assert b'"error"' in connection.recv(4096)
        assert ours.write(theirs.where()) == 0


def test_a_forked_child_is_told_to_make_its_own_and_leaves_the_parents_alone():
    done = run_script("""
        import os, sys
        from softub.transfer import TransferEngine

        engine = TransferEngine()
        engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        name = f"127.0.0.1:{engine.get_rpc_port()}"
        if os.fork() == 0:
            print(engine.send_probe(name))
            sys.exit()
        os.wait()
        print(engine.send_probe(name))
    """)
    assert (done.returncode, done.stdout.split()) == (0, ["-1", "0"])
    assert "inherited through fork" in done.stderr
