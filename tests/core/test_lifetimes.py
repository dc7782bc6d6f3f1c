"""Closing and dropping things in any order, and what is left afterwards."""

import contextlib
import gc
import itertools
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.homes import pattern
from support.processes import wait_until

import softub


def holdings():
    maps = Path("/proc/self/maps").read_text()
    folders = ("/proc/self/fd", "/proc/self/task")
    return *(len(os.listdir(folder)) for folder in folders), maps.count("memfd:softub")


def busy_objects(path, memory):
    home, user = softub.open(), softub.open(path=path, timeout=30)
    segment = home.alloc(1 << 17) if memory == "alloc" else home.register(bytearray(1 << 17))
    remote, jetty = user.import_segment(segment.grant()), user.create_jetty()
    jetty.post_recv(bytearray(8))
    jetty.post_write(remote, bytearray(1 << 17))
    jetty.post_read(remote, bytearray(1 << 17))
    return {"home": home, "user": user, "segment": segment, "remote": remote, "jetty": jetty}


def end_in_every_order(path, memory, how):
    gc.disable()  # so that a reference cycle shows as a leak
    before = holdings()
    for order in itertools.permutations(["home", "user", "segment", "remote", "jetty"]):
        objects = busy_objects(path, memory)
        view = objects["segment"].buffer
        for name in order:
            if how == "close":
                objects[name].close()
                objects[name].close()
            else:
                del objects[name]
        view[:] = bytes(len(view))
    del objects, view
    wait_until(lambda: holdings() == before, timeout=5)


@pytest.mark.parametrize("how", ["close", "drop"])
def test_every_order_is_safe_and_leaks_nothing(spawn, path, memory, how):
    spawn().call(end_in_every_order, path, memory, how)


def drop_after_an_error(ticket, path):
    gc.disable()
    before = holdings()
    remote = softub.open(path=path).import_segment(ticket)
    with contextlib.suppress(softub.AccessDenied):
        remote.write(b"x", -1)
    del remote
    wait_until(lambda: holdings() == before, timeout=5)


def test_a_handled_error_keeps_nothing_alive(spawn, home, path):
    spawn().call(drop_after_an_error, home.grant(), path)


def reimport(ticket, path):
    with softub.open(path=path, timeout=30) as device:
        device.import_segment(ticket).close()
        before = holdings()
        for _ in range(300):
            with device.import_segment(ticket) as remote, device.create_jetty(), device.alloc(8):
                remote.fetch_add(0, 1)
        wait_until(lambda: holdings() == before, timeout=5)


def test_neither_end_keeps_anything_for_closed_imports(spawn, home, path):
    before = home.process.call(holdings)
    spawn().call(reimport, home.grant(), path)
    wait_until(lambda: home.process.call(holdings) == before, timeout=5)


@pytest.mark.parametrize("closed", ["itself", "its device"])
def test_a_closed_handle_says_so(device, home, remote, jetty, closed):
    segment, live = device.alloc(8), device.import_segment(home.grant())
    for handle in (segment, remote, jetty) if closed == "itself" else (device,):
        handle.close()
    for use in (
        segment.grant,
        lambda: segment.buffer,
        lambda: remote.write(b"x"),
        lambda: remote.read(1),
        lambda: remote.fetch_add(0, 1),
        lambda: device.create_jetty().post_write(remote, b"x"),
        lambda: jetty.post_write(live, b"x"),
        lambda: jetty.post_recv(bytearray(1)),
        jetty.poll,
        jetty.wait,
        jetty.grant,
    ):
        with pytest.raises(softub.Closed, match="is closed"):
            use()
    assert not any(home.peek())


def test_a_closed_device_makes_nothing(device, home):
    device.close()
    for use in (
        lambda: device.alloc(8),
        lambda: device.register(bytearray(8)),
        lambda: device.import_segment(home.grant()),
        device.create_jetty,
        device.counters,
    ):
        with pytest.raises(softub.Closed, match="the device is closed"):
            use()


def test_a_registered_buffer_lives_until_its_device_closes(device):
    with softub.open() as lender:
        array = np.zeros(1 << 20, np.uint8)
        alive, ticket = weakref.ref(array), lender.register(array).grant()
        del array
        gc.collect()
        device.import_segment(ticket).write(pattern(1 << 20))
        assert alive().data == pattern(1 << 20)
    assert alive() is None


def test_a_registered_buffer_cannot_move_until_its_segment_closes(device):
    data = bytearray(8)
    with device.register(data), pytest.raises(BufferError):
        data.extend(bytes(1 << 20))
    data.extend(bytes(1 << 20))


def test_a_posted_buffer_lives_until_it_is_collected(home, remote, jetty):
    array = np.array(pattern(1 << 20))
    alive = weakref.ref(array)
    jetty.post_write(remote, array)
    remote.close()
    del array
    assert alive() is not None
    assert jetty.wait()[0].ok
    assert alive() is None
    assert home.peek() == pattern(1 << 20)


def test_a_closed_jetty_never_touches_its_buffers(home, remote, inbox, jetty):
    home.poke(b"x" * 100)
    home.post_recvs(0)
    home.process.stop()
    out = bytearray(100)
    jetty.post_send(inbox, b"")
    jetty.post_read(remote, out)
    jetty.close()
    home.process.resume()
    assert remote.atomic("add", 0, 0, width=16) == int.from_bytes(b"x" * 16)
    assert not any(out)
    out.clear()


def test_an_import_keeps_its_device_running(home, path):
    remote = softub.open(path=path).import_segment(home.grant())
    gc.collect()
    remote.write(b"x")
    assert home.peek(1) == b"x"
