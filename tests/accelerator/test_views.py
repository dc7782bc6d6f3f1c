"""Segments from alloc on a GPU, and a user's views of them."""

import os
import socket
from contextlib import suppress

import pytest
from support import gpu
from support.gpu_homes import GpuHome, assert_same
from support.homes import pattern
from support.processes import wait_until

import softub
from softub._core import accelerator_memory

SIZE = 100_000
DATA = bytes(pattern(SIZE))


@pytest.fixture
def way():
    return "direct"


def test_a_segment_says_where_it_is(device):
    array = gpu.empty(SIZE)
    allocated, registered = device.alloc(SIZE, device="cuda:0"), device.register(array[7:])
    host = device.alloc(SIZE)
    assert [each.device for each in (allocated, registered, host)] == ["cuda:0", "cuda:0", "cpu"]
    assert (allocated.size, allocated.buffer.size, registered.size) == (SIZE, SIZE, SIZE - 7)
    assert (registered.buffer.address, registered.buffer.device) == (array.address + 7, "cuda:0")
    assert allocated.buffer.__dlpack_device__() == (gpu.DLPACK_CUDA, 0)
    assert not device.import_segment(host.grant()).on_accelerator
    assert device.import_segment(str(allocated.grant())).on_accelerator
    assert device.counters()["registered_bytes"] == 3 * SIZE - 7
    free, total = accelerator_memory("cuda:0")
    assert 0 < free < total


def test_new_memory_is_zeroed(device, slow_copies):
    for _ in range(3):
        with device.alloc(SIZE, device="cuda:0") as segment:
            assert_same(gpu.read(segment.buffer), bytes(SIZE))
            gpu.write(segment.buffer, DATA)


def test_a_buffer_outlives_its_segment_and_its_device(device):
    memory = device.alloc(SIZE, device="cuda:0").buffer
    gpu.write(memory, DATA)
    device.close()
    with softub.open() as other:
        other.alloc(SIZE, device="cuda:0")
    assert_same(gpu.read(memory), DATA)


def test_a_view_is_the_homes_own_memory(connect, device):
    home, whole = connect("gpu-alloc", SIZE)
    part = device.import_segment(home.grant("rw", offset=1001, nbytes=5000))
    everything, some = whole.view(), part.view(10, 100)
    assert (everything.size, some.size, some.device) == (SIZE, 100, "cuda:0")
    home.poke(DATA)
    assert_same(gpu.read(everything), DATA)
    assert gpu.read(some) == DATA[1011:1111]
    gpu.write(some, b"stored")
    assert home.peek(6, 1011) == b"stored"
    # It is data, too.
    with device.alloc(100) as copy:
        device.import_segment(copy.grant()).write(some)
        assert copy.buffer == b"stored" + DATA[1017:1111]


def test_a_view_in_the_homes_process(device):
    segment = device.alloc(SIZE, device="cuda:0")
    view = device.import_segment(segment.grant()).view(5)
    gpu.write(view, DATA[5:])
    assert_same(gpu.read(segment.buffer), bytes(5) + DATA[5:])
    del view


@pytest.mark.parametrize(
    ("way", "memory"),
    [
        ("wire", "gpu-alloc"),
        ("direct", "gpu-register"),
        ("direct", "gpu-unexportable"),
    ],
)
def test_other_gpu_memory_has_no_view(connect, memory):
    _, remote = connect(memory)
    with pytest.raises(softub.PathUnavailable):
        remote.view()


def test_host_memory_has_no_view(connect):
    with pytest.raises(softub.Unsupported, match=r"use map\(\)"):
        connect("alloc")[1].view()


def test_a_view_needs_its_rights(connect, device):
    home, remote = connect("gpu-alloc", SIZE)
    with pytest.raises(softub.AccessDenied):
        device.import_segment(home.grant("r")).view()
    with pytest.raises(softub.AccessDenied):
        remote.view(1, SIZE)
    revoked = device.import_segment(ticket := home.grant())
    home.revoke(ticket)
    with pytest.raises(softub.AccessDenied):
        revoked.view()


@pytest.mark.parametrize("user_closes", ["nothing", "import", "device"])
def test_revoke_waits_for_a_view_and_what_was_made_from_it(home_process, device, user_closes):
    home = home_process.make(GpuHome, "gpu-alloc", SIZE, timeout=0.3)
    remote = device.import_segment(ticket := home.grant())
    view = remote.view()
    address, capsule = view.address, view.__dlpack__(stream=-1)
    del view
    if user_closes != "nothing":
        {"import": remote, "device": device}[user_closes].close()
    with pytest.raises(softub.Timeout, match="view"):
        home.revoke(ticket)
    gpu.write(address, DATA)
    assert_same(home.peek(), DATA)
    del capsule
    wait_until(lambda: is_revoked(home, ticket))
    home.discard()


def is_revoked(home, ticket):
    try:
        home.revoke(ticket)
    except softub.Timeout:
        return False
    return True


def test_revoke_waits_for_work_that_was_queued_on_a_view(connect, device):
    home, _ = connect("gpu-alloc", SIZE)
    view = device.import_segment(ticket := home.grant()).view()
    source, stream = gpu.array(DATA), gpu.Stream()
    stream.sleep(0.1)
    stream.submit("cuMemcpyAsync", view.address, source.address, SIZE)
    home.start("revoke", ticket)
    del view
    home.process.result()
    assert_same(home.peek(), DATA)


class Viewer:
    def __init__(self, ticket):
        self.device = softub.open()
        self.remote = self.device.import_segment(ticket)
        self.view = self.remote.view()

    def read(self):
        return gpu.read(self.view)

    def write_through_the_import(self):
        self.remote.write(b"x")

    def hang_up(self):
        """As a killed process's link does, before the driver has stopped its work."""
        for number in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError), socket.socket(fileno=os.dup(number)) as link:
                if link.family == socket.AF_UNIX and b"softub/" in bytes(link.getpeername() or b""):
                    link.shutdown(socket.SHUT_RDWR)


def test_revoke_waits_until_a_user_that_has_hung_up_has_exited(home_process, spawn):
    home, user = home_process.make(GpuHome, "gpu-alloc", SIZE, timeout=0.2), spawn()
    user.make(Viewer, ticket := home.grant()).hang_up()
    assert not is_revoked(home, ticket)
    user.kill()
    wait_until(lambda: is_revoked(home, ticket))
    home.discard()


def test_a_dead_viewer_holds_nothing_up(connect, spawn):
    home, _ = connect("gpu-alloc", SIZE)
    home.poke(DATA)
    viewer = spawn().make(Viewer, ticket := home.grant())
    assert_same(viewer.read(), DATA)
    viewer.process.kill()
    home.revoke(ticket)


def test_a_view_keeps_its_bytes_when_its_home_dies(spawn):
    home = spawn().make(GpuHome, "gpu-alloc", SIZE)
    home.poke(DATA)
    viewer = spawn().make(Viewer, home.grant())
    home.process.kill()
    with pytest.raises(softub.PeerLost):
        viewer.write_through_the_import()
    assert_same(viewer.read(), DATA)


def test_a_home_that_closes_does_not_free_what_is_viewed(home_process, device):
    home = home_process.make(GpuHome, "gpu-alloc", SIZE, timeout=0.3)
    home.poke(DATA)
    view = device.import_segment(home.grant()).view()
    with pytest.raises(softub.Timeout):
        home.close()
    home.discard()
    home_process.make(GpuHome, "gpu-alloc", SIZE).discard()
    assert_same(gpu.read(view), DATA)


@pytest.mark.standin_only
def test_a_view_needs_the_homes_gpu(connect, spawn, monkeypatch):
    home, _ = connect("gpu-alloc", SIZE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(softub.PathUnavailable, match="CUDA_VISIBLE_DEVICES"):
        spawn().make(Viewer, home.grant())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    home.poke(DATA)
    assert_same(spawn().make(Viewer, home.grant()).read(), DATA)
