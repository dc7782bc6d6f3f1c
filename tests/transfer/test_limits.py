"""What an engine holds, with each limit made small."""

import socket

import pytest
from support.engines import SIZE, cause

from softub.transfer import (
    TransferNotify,
    TransferOpcode,
    _batches,
    _endpoints,
    _layout,
    _mover,
    _notifications,
    _regions,
)


def test_registrations(peer, monkeypatch, caplog):
    monkeypatch.setattr(_regions, "MAX_REGIONS", 1)
    ours = peer()
    assert ours.engine.register_memory(ours.base + SIZE, 8) == -1
    assert "at most 1 registrations" in cause(caplog)
    assert ours.engine.allocate_managed_buffer(8) == 0


def test_uncollected_batches(peer, monkeypatch, caplog):
    monkeypatch.setattr(_batches, "MAX_BATCHES", 1)
    ours, theirs = peer(), peer()
    write = theirs.name, ours.base, theirs.base, 8
    first = ours.engine.transfer_submit_write(*write)
    assert ours.engine.transfer_submit_write(*write) == 0
    assert "batches are uncollected" in cause(caplog)
    assert ours.engine.get_batch_transfer_status([first]) == 0
    assert ours.engine.get_batch_transfer_status([ours.engine.transfer_submit_write(*write)]) == 0


def test_remembered_peers(peer, monkeypatch):
    monkeypatch.setattr(_endpoints, "MAX_ENDPOINTS", 1)
    ours, first, second = peer(), peer(), peer()
    for theirs in (first, second, first):
        assert ours.write(theirs.where()) == 0
        assert list(ours.engine._node()._endpoints._cache) == [theirs.name]


def test_remembered_registrations(peer, path, monkeypatch):
    monkeypatch.setattr(_layout, "MAX_REMEMBERED", 3)
    monkeypatch.setattr(_mover, "MAX_ADDRESSES", 4)
    ours, theirs = peer(path=path), peer(path=path)
    here, there = ([base + 8 * n for n in range(10)] for base in (ours.base, theirs.base + SIZE))
    for _ in range(2):
        assert theirs.engine.batch_register_memory(there, [8] * 10) == 0
        for _ in range(2):
            ours.scramble()
            assert ours.engine.batch_transfer_sync_write(theirs.name, here, there, [8] * 10) == 0
            assert theirs.bytes(SIZE, 80) == ours.bytes(0, 80)
        assert len(ours.engine._node()._endpoints._cache[theirs.name].layout._regions) == 3
        assert theirs.engine.batch_unregister_memory(there) == 0


@pytest.mark.slow
def test_unread_notifications(peer, monkeypatch, caplog):
    monkeypatch.setattr(_notifications, "_MAX_UNREAD", 1)
    monkeypatch.setattr(_notifications, "_RECEIVES", 1)
    ours, theirs, note = peer(), peer(), TransferNotify("a", "b")
    write = theirs.name, ours.base, theirs.base, 8, TransferOpcode.Write, note
    assert [ours.engine.transfer_sync(*write) for _ in range(2)] == [0, -1]
    assert "call get_notifies there" in cause(caplog)
    assert theirs.engine.get_notifies() == [note]
    assert ours.engine.transfer_sync(*write) == 0
    assert theirs.engine.get_notifies() == [note]


def test_a_request_with_no_end(peer):
    with socket.create_connection(("127.0.0.1", peer().engine.get_rpc_port())) as connection:
        connection.sendall(bytes((1 << 20) + 1))
        assert b"at most 1,048,576 bytes" in connection.recv(4096)
