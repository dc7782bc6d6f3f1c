"""Rights, revocation and fencing hold for GPU memory as for host memory."""

import asyncio
import time

import pytest
from support import gpu
from support.gpu_homes import PAIRINGS, GpuHome, assert_same, buffer
from support.homes import pattern
from support.processes import MAX_WAIT, wait_until

import softub

SIZE = 100_000
DATA = bytes(pattern(SIZE))

pairings = pytest.mark.parametrize(("local", "memory"), PAIRINGS)


@pairings
def test_a_ticket_gives_only_its_rights_and_its_range(connect, device, local, memory):
    home, _ = connect(memory, SIZE)
    home.poke(DATA)
    out = buffer(local, bytes(100))
    reader = device.import_segment(home.grant("r", offset=1001, nbytes=100))
    with pytest.raises(softub.AccessDenied):
        reader.write(out)
    with pytest.raises(softub.AccessDenied):
        reader.write_many([(0, out)])
    with pytest.raises(softub.AccessDenied):
        reader.read_into(out, 1)
    assert out.tobytes() == bytes(100)
    reader.read_into(out)
    assert out.tobytes() == DATA[1001:1101]

    writer = device.import_segment(home.grant("rw", offset=5001, nbytes=100))
    with pytest.raises(softub.AccessDenied):
        writer.write(out, 1)
    writer.write(out)
    assert_same(home.peek(), DATA[:5001] + DATA[1001:1101] + DATA[5101:])


@pairings
def test_revoking_and_rotating(connect, device, local, memory):
    home, other = connect(memory, SIZE)
    source, out = buffer(local, DATA), buffer(local, bytes(SIZE))

    def check_locked_out(remote):
        with pytest.raises(softub.AccessDenied):
            remote.write(out)
        with pytest.raises(softub.AccessDenied):
            remote.read_into(out)
        assert_same(home.peek(), DATA)
        assert_same(out.tobytes(), bytes(SIZE))

    first = device.import_segment(ticket := home.grant())
    first.write(source)
    second = device.import_segment(ticket := home.rotate(ticket))
    first.write(source)
    second.write(source)
    home.rotate(ticket)
    check_locked_out(first)
    home.revoke(ticket)
    check_locked_out(second)
    other.read_into(out)
    assert_same(out.tobytes(), DATA)


class Revoker(GpuHome):
    def cut_off(self, how, ticket):
        """Wait for the stream to start, end its access, and at once zero all that it wrote."""
        blank = bytes(self.segment.size)
        wait_until(lambda: self.peek(1) != b"\0")
        if how == "revoke":
            self.revoke(ticket)
        else:
            self.close(how)
        self.poke(blank)


@pytest.mark.parametrize("how", ["revoke", "segment", "device"])
@pytest.mark.parametrize("memory", ["register", "gpu-register", "gpu-unexportable"])
def test_a_writer_in_mid_stream(home_process, device, settings, slow_copies, memory, how):
    size = 4 << 20
    home = home_process.make(Revoker, memory, size, **settings)
    remote, source = device.import_segment(ticket := home.grant()), gpu.array(b"\1" * size)

    def stream():
        while True:
            remote.write(source)

    home.start("cut_off", how, ticket)
    try:
        with pytest.raises((softub.AccessDenied, softub.PeerLost)) as raised:
            stream()
    finally:
        home_process.result()
    assert raised.type is softub.AccessDenied or how == "device"
    home_process.call(gpu.synchronize)
    assert_same(home.peek(), bytes(size))
    home.discard()


def close_the_jetty(device, remote, post, data):
    with device.create_jetty() as jetty:
        post(jetty, remote, data)
        time.sleep(0.01)


def fail_the_jetty(device, remote, post, data):
    post(jetty := device.create_jetty(), remote, data)
    jetty.fail()
    assert not jetty.wait(1, MAX_WAIT)[0].ok


def close_the_device(device, remote, post, data):
    with device:
        post(jetty := device.create_jetty(), remote, data)
        assert jetty.poll() == []


def cancel_the_task(device, remote, post, data):
    call = remote.write_async if post is softub.Jetty.post_write else remote.read_into_async
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(call(data), 0.01))


ENDS = [close_the_jetty, fail_the_jetty, close_the_device, cancel_the_task]


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("post", [softub.Jetty.post_write, softub.Jetty.post_read])
def test_what_ends_while_it_waits_for_its_stream_never_lands(connect, device, post, end):
    home, remote = connect("gpu-alloc", SIZE)
    array = gpu.array(DATA)
    remote.write(array)
    array.fill(bytes(SIZE))
    with gpu.no_collection(), gpu.Stream() as stream:
        stream.sleep(0.3)
        end(device, remote, post, array)
    stream.synchronize()
    time.sleep(0.02)
    assert_same(home.peek(), DATA)
    assert_same(array.tobytes(), bytes(SIZE))


@pytest.mark.parametrize("way", ["wire"])
def test_a_cancelled_read_stores_nothing_more(connect, device, slow_copies):
    size = 16 << 20
    home, remote = connect("alloc", size)
    home.poke(b"\1" * size)
    out, blank = gpu.array(bytes(size)), bytes(size)
    with device.create_jetty() as jetty:
        before = device.counters()["bytes_received"]
        jetty.post_read(remote, out)
        wait_until(lambda: device.counters()["bytes_received"] > before + SIZE)
    out.fill(blank)
    remote.read(1)
    gpu.synchronize()
    assert_same(out.tobytes(), blank)


def give_up(device, remote, post, data):
    with pytest.raises(softub.PeerLost):
        remote.write(data)


@pytest.mark.slow
@pytest.mark.parametrize("end", [give_up, close_the_jetty, cancel_the_task])
@pytest.mark.parametrize("way", ["direct", "keyed"])
def test_a_stopped_home_does_not_store_what_has_failed(connect, settings, end):
    # This memory is reached by packets on either path.
    home, witness = connect("gpu-unexportable", SIZE)
    source = gpu.array(DATA)
    with softub.open(**settings | {"timeout": 0.6}) as device:
        remote = device.import_segment(home.grant())
        remote.write(source)
        source.fill(bytes(SIZE))
        with home.process.stopped():
            end(device, remote, softub.Jetty.post_write, source)
        assert_same(witness.read(SIZE), DATA)
    assert_same(home.peek(), DATA)


def test_a_dead_home_is_an_error(spawn, device):
    home = spawn().make(GpuHome, "gpu-alloc", SIZE)
    remote, array = device.import_segment(home.grant()), gpu.array(DATA)
    remote.write(array)
    home.process.kill()
    with pytest.raises(softub.PeerLost):
        remote.write(array)
    with pytest.raises(softub.PeerLost):
        remote.read_into(array)
    assert_same(array.tobytes(), DATA)


def test_a_segment_keeps_its_array_and_a_post_its_buffer(device):
    segment = device.register(gpu.array(bytes(SIZE)))
    remote, jetty = device.import_segment(segment.grant()), device.create_jetty()
    with gpu.Stream() as stream:
        source = gpu.array(DATA)
        stream.sleep(0.05)
        jetty.post_write(remote, source)
    del source
    others = [gpu.array(bytes(SIZE)) for _ in range(2)]
    assert jetty.wait(1, MAX_WAIT)[0].error is None
    assert_same(gpu.read(segment.buffer), DATA)
    assert not any(any(other.tobytes()) for other in others)
