"""Running out of memory loses nothing, and a failed GPU gives errors, never wrong bytes."""

import pytest
from support import gpu, standin
from support.gpu_homes import GpuHome, assert_same
from support.homes import pattern
from support.processes import MAX_WAIT

import softub
from softub._core import Buffer, accelerator_memory

SIZE = 3 << 20
DATA = bytes(pattern(SIZE))


@pytest.mark.parametrize("way", ["direct"])
def test_more_than_the_gpu_has(device):
    kept = device.alloc(SIZE, device="cuda:0")
    gpu.write(kept.buffer, DATA)
    with pytest.raises(softub.OutOfMemory, match=r"cuda:0 has .* free"):
        device.alloc(2 * accelerator_memory("cuda:0")[1], device="cuda:0")
    assert device.counters()["registered_bytes"] == SIZE
    assert_same(device.import_segment(kept.grant()).read(SIZE), DATA)
    assert_same(gpu.read(device.alloc(SIZE, device="cuda:0").buffer), bytes(SIZE))


@pytest.mark.standin_only
@pytest.mark.parametrize("way", ["direct"])
def test_memory_that_was_just_freed_can_be_had_again(device):
    size = 64 << 20
    free, total = accelerator_memory("cuda:0")
    with standin.configured(device_bytes=total - free + size):
        for _ in range(5):
            device.alloc(size, device="cuda:0").close()


def work_without_pinned_memory(ticket, settings):
    source, out = gpu.array(DATA), gpu.array(bytes(SIZE))
    with softub.open(**settings) as device:
        remote, jetty = device.import_segment(ticket), device.create_jetty()
        with standin.configured(pinned_bytes=0):
            for call in (
                lambda: remote.write(source),
                lambda: remote.read_many([(0, out)]),
                lambda: jetty.post_recv(out),
                lambda: device.register(source).grant(),
                lambda: device.alloc(SIZE, device="cuda:0").grant(),
                lambda: Buffer.pinned("cuda:0", 1),
            ):
                with pytest.raises(softub.OutOfMemory, match="pin"):
                    call()
            assert_same(remote.read(SIZE), bytes(SIZE))
        remote.write(source)
        remote.read_into(out)
        assert_same(out.tobytes(), DATA)


@pytest.mark.standin_only
@pytest.mark.parametrize("memory", ["alloc", "register", "gpu-unexportable"])
def test_no_pinned_memory(connect, spawn, settings, memory):
    home, _ = connect(memory, SIZE)
    spawn().call(work_without_pinned_memory, home.grant(), settings)
    assert_same(home.peek(), DATA)


@pytest.mark.standin_only
@pytest.mark.parametrize("way", ["direct"])
def test_a_segment_too_large_to_pin_is_staged(connect):
    home, remote = connect("alloc", 64 << 20)
    source, out = gpu.array(DATA), gpu.empty(SIZE)
    # Room for the rings, and not for a block of 32 MiB as well.
    with standin.configured(pinned_bytes=standin.counters()["locked_bytes"] + (40 << 20)):
        remote.write(source, 31 << 20)
        remote.read_into(out, 31 << 20)
    assert_same(home.peek(SIZE, 31 << 20), DATA)
    assert_same(out.tobytes(), DATA)
    assert "staged" in remote.reason


def post_and_wait(device, post, *arguments):
    with device.create_jetty() as jetty:
        post(jetty, *arguments)
        if error := jetty.wait(1, MAX_WAIT)[0].error:
            raise error


CALLS = {
    "write": lambda device, remote, data: remote.write(data),
    "read": lambda device, remote, data: remote.read_into(data),
    "write_many": lambda device, remote, data: remote.write_many([(0, data)]),
    "post_read": lambda device, remote, data: post_and_wait(
        device, softub.Jetty.post_read, remote, data
    ),
}


def fail_under(call, ticket, settings, copies):
    array = gpu.array(DATA)
    with softub.open(**settings) as device:
        remote = device.import_segment(ticket)
        pointer = softub.Pointer(array.address, SIZE)
        standin.configure(copies_until_failure=copies)
        for _ in range(2):
            with pytest.raises((softub.AcceleratorError, softub.RequestFailed)):
                CALLS[call](device, remote, pointer)
        # The device still serves host memory.
        assert device.import_segment(device.alloc(8).grant()).read(8) == bytes(8)


@pytest.mark.standin_only
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("memory", ["alloc", "register", "gpu-alloc", "gpu-unexportable"])
def test_the_users_gpu_fails(connect, spawn, settings, memory, call):
    home, _ = connect(memory, SIZE)
    spawn().call(fail_under, call, home.grant(), settings, 0)
    assert_same(home.peek(), bytes(SIZE))


@pytest.mark.standin_only
@pytest.mark.parametrize("way", ["wire", "lossy"])
def test_a_write_that_fails_midway_stores_only_its_own_bytes(connect, spawn, settings):
    home, _ = connect("alloc", SIZE)
    spawn().call(fail_under, "write", home.grant(), settings, 2)
    found = home.peek()
    assert found != DATA
    assert all(byte in (0, sent) for byte, sent in zip(found, DATA, strict=True))


@pytest.mark.standin_only
@pytest.mark.parametrize("when", ["before", "first copy", "last copy"])
@pytest.mark.parametrize("call", CALLS)
def test_the_homes_gpu_fails(spawn, device, settings, call, when):
    home = spawn().make(GpuHome, "gpu-unexportable", SIZE, **settings)
    remote, flag = (device.import_segment(t) for t in (home.grant(), home.flag_ticket()))
    if when == "before":
        home.process.call(standin.fail)
    else:
        home.process.call(standin.configure, copies_until_failure=0)
    # A short request has one copy, which is also its last.
    data = bytearray(b"\1" * (100 if when == "last copy" else SIZE))
    # A store that fails once its packet has been accepted costs the channel.
    with pytest.raises((softub.RequestFailed, softub.PeerLost)):
        CALLS[call](device, remote, data)
    with pytest.raises(softub.RequestFailed, match="the Home's GPU has failed"):
        CALLS[call](device, remote, data)
    assert data.count(1) == len(data)
    flag.write(b"\1")
    home.discard()


@pytest.mark.standin_only
@pytest.mark.parametrize("signal", ["notify", "immediate", "send"])
def test_a_home_is_not_told_of_bytes_that_were_lost(spawn, device, settings, signal):
    home = spawn().make(GpuHome, "gpu-unexportable", 1000, **settings)
    remote, flag = (device.import_segment(t) for t in (home.grant(), home.flag_ticket()))
    jetty, inbox = device.create_jetty(), device.import_jetty(home.jetty_ticket())
    home.post_recvs_in("gpu" if signal == "send" else "host", 1000)
    home.process.call(standin.configure, copies_until_failure=0)
    if signal == "send":
        jetty.post_send(inbox, DATA[:1000])
    else:
        then = (flag, 0, 1) if signal == "notify" else (inbox, 1)
        jetty.post_write(remote, DATA[:1000], **{signal: then})
    assert isinstance(jetty.wait(1, MAX_WAIT)[0].error, softub.RequestFailed | softub.PeerLost)
    assert flag.read(8) == bytes(8)
    assert not any(home.outcomes())


def fail_while_a_post_waits(ticket, settings):
    source = gpu.array(DATA)
    with softub.open(**settings) as device, gpu.Stream() as stream:
        remote, jetty = device.import_segment(ticket), device.create_jetty()
        with stream.held():
            jetty.post_write(remote, source)
            standin.fail()
        return jetty.wait(1, MAX_WAIT)[0].error


@pytest.mark.standin_only
def test_the_gpu_fails_while_a_post_waits_for_its_stream(connect, spawn, settings):
    home, _ = connect("alloc", SIZE)
    error = spawn().call(fail_while_a_post_waits, home.grant(), settings)
    assert isinstance(error, softub.AcceleratorError | softub.RequestFailed)
    assert_same(home.peek(), bytes(SIZE))
