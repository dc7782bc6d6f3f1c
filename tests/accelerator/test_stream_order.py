"""Work starts after the caller's stream, and leaves other streams and graphs alone."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import gpu
from support.gpu_homes import assert_same
from support.homes import pattern
from support.processes import MAX_WAIT

import softub
from softub._core import copy_many

SIZE = 50_000
OLD, NEW = bytes(pattern(SIZE, 1)), bytes(pattern(SIZE, 2))

memories = pytest.mark.parametrize("memory", ["alloc", "gpu-alloc"])


def posted(device, post, *arguments):
    with device.create_jetty() as jetty:
        post(jetty, *arguments)
        assert jetty.wait(1, MAX_WAIT)[0].error is None


WRITES = {
    "write": lambda device, remote, data: remote.write(data),
    "list": lambda device, remote, data: remote.write([b"", data]),
    "many": lambda device, remote, data: remote.write_many([(0, b"x"), (0, data)]),
    "async": lambda device, remote, data: asyncio.run(remote.write_async(data)),
    "post": lambda device, remote, data: posted(device, softub.Jetty.post_write, remote, data),
}
READS = {
    "read": lambda device, remote, out: remote.read_into(out),
    "many": lambda device, remote, out: remote.read_many([(0, bytearray(1)), (0, out)]),
    "async": lambda device, remote, out: asyncio.run(remote.read_into_async(out)),
    "post": lambda device, remote, out: posted(device, softub.Jetty.post_read, remote, out),
}


@pytest.fixture
def stream():
    with gpu.no_collection(), gpu.Stream() as stream:
        yield stream


def warm_up(device, remote):
    """What is done only once may wait for the whole GPU, and so hide a missing wait."""
    scratch = gpu.array(bytes(SIZE))
    WRITES["post"](device, remote, scratch)
    remote.read_into(scratch)


@memories
@pytest.mark.parametrize("call", WRITES)
def test_a_write_takes_what_the_stream_produces(connect, device, stream, memory, call):
    home, remote = connect(memory, SIZE)
    warm_up(device, remote)
    source = gpu.array(OLD)
    source.fill_late(NEW)
    WRITES[call](device, remote, source)
    assert_same(home.peek(), NEW)


@memories
@pytest.mark.parametrize("call", READS)
def test_a_read_lands_after_the_streams_own_stores(connect, device, stream, memory, call):
    home, remote = connect(memory, SIZE)
    warm_up(device, remote)
    home.poke(NEW)
    out = gpu.empty(SIZE)
    out.fill_late(OLD)
    READS[call](device, remote, out)
    stream.synchronize()
    assert_same(out.tobytes(), NEW)


@pytest.mark.parametrize("named", ["dlpack-default", "pointer-default", "pointer-own"])
def test_the_ways_to_name_a_stream(connect, device, named):
    home, remote = connect("alloc", SIZE)
    warm_up(device, remote)
    source = gpu.array(OLD)
    with gpu.Stream() if named == "pointer-own" else gpu.current_stream() as stream:
        source.fill_late(NEW)
    handle = stream.handle if named == "pointer-own" else None
    pointer = softub.Pointer(source.address, SIZE, handle)
    remote.write(source if named == "dlpack-default" else pointer)
    assert_same(home.peek(), NEW)


def test_each_piece_waits_for_its_own_stream(connect, device):
    home, remote = connect("alloc", 3 * SIZE)
    warm_up(device, remote)
    sources, streams = [gpu.array(OLD) for _ in range(3)], [gpu.Stream() for _ in range(3)]
    pieces = []
    for n, delay in enumerate([0.01, 0.1, 0.01]):
        with streams[n]:
            sources[n].fill_late(NEW, delay)
        pieces.append((n * SIZE, softub.Pointer(sources[n].address, SIZE, streams[n].handle)))
    remote.write_many(pieces)
    assert_same(home.peek(), 3 * NEW)


def test_a_send_and_a_receive_wait_for_their_streams(device, settings):
    with softub.open(**settings) as other:
        sender, receiver = device.create_jetty(), other.create_jetty()
        inbox = device.import_jetty(receiver.grant())
        source, out = gpu.array(OLD), gpu.empty(SIZE)
        # The first turn warms up. Then each end's stream is the later one.
        for sent, delays in [(OLD, (0, 0)), (NEW, (0.1, 0.01)), (OLD, (0.01, 0.1))]:
            with gpu.Stream() as theirs:
                out.fill_late(bytes(SIZE), delays[1])
                receiver.post_recv(out)
            with gpu.Stream():
                source.fill_late(sent, delays[0])
                sender.post_send(inbox, source)
            assert receiver.wait(1, MAX_WAIT)[0].error is None
            assert sender.wait(1, MAX_WAIT)[0].error is None
            theirs.synchronize()
            assert_same(out.tobytes(), sent)


def test_register_waits_for_the_stream(device, stream):
    device.register(gpu.array(OLD))
    array = gpu.array(OLD)
    array.fill_late(NEW)
    with device.register(array):
        assert_same(array.tobytes(), NEW)


def test_a_local_copy_waits_for_the_stream(stream):
    source, out = gpu.array(OLD), bytearray(SIZE)
    copy_many([(out, source)])
    source.fill_late(NEW)
    copy_many([(out, source)])
    assert_same(out, NEW)


@memories
def test_a_post_does_not_wait_but_later_posts_keep_their_turn(connect, device, stream, memory):
    home, remote = connect(memory, SIZE)
    warm_up(device, remote)
    jetty, source, later = device.create_jetty(), gpu.array(OLD), gpu.array(NEW)
    with stream.held():
        stream.submit("cuMemcpyAsync", source.address, later.address, SIZE)
        jetty.post_write(remote, source, wr_id=1)
        jetty.post_write(remote, b"last", wr_id=2)
        with pytest.raises(softub.Timeout):
            jetty.wait(1, 0.05)
        assert_same(home.peek(), bytes(SIZE))
    assert [(done.wr_id, done.error) for done in jetty.wait(2, MAX_WAIT)] == [(1, None), (2, None)]
    assert_same(home.peek(), b"last" + NEW[4:])


def test_a_post_goes_on_with_no_further_call(connect, device, stream):
    home, remote = connect("gpu-alloc", SIZE)
    warm_up(device, remote)
    flag, jetty = device.import_segment(home.flag_ticket()), device.create_jetty()
    source = gpu.array(OLD)
    source.fill_late(NEW)
    jetty.post_write(remote, source, notify=(flag, 0, 1))
    assert_same(home.peek_at_flag(), NEW)


def test_the_event_loop_runs_while_the_stream_is_busy(connect, device, stream):
    home, remote = connect("alloc", SIZE)
    warm_up(device, remote)
    source = gpu.array(NEW)

    async def main():
        with stream.held():
            writing = asyncio.create_task(remote.write_async(source))
            await asyncio.sleep(0.02)
            assert not writing.done()
        await writing

    asyncio.run(main())
    assert_same(home.peek(), NEW)


# A real GPU has few hardware queues, so it may hold up a stream for another's sake.
@pytest.mark.standin_only
@memories
def test_a_busy_stream_holds_up_no_other(connect, device, memory):
    home, remote = connect(memory, 2 * SIZE)
    warm_up(device, remote)
    jetty, waiting, ready = device.create_jetty(), gpu.array(OLD), gpu.array(NEW)
    idle = gpu.Stream()
    with gpu.current_stream().held():
        jetty.post_write(remote, waiting)
        remote.write(softub.Pointer(ready.address, SIZE, idle.handle), SIZE)
        assert_same(home.peek(), bytes(SIZE) + NEW)
    assert jetty.wait(1, MAX_WAIT)[0].error is None
    assert_same(home.peek(), OLD + NEW)


@memories
def test_another_threads_capture_survives(connect, device, memory):
    home, remote = connect(memory, SIZE)
    source, out = gpu.array(NEW), gpu.empty(SIZE)
    capturing, ours = gpu.Stream(), gpu.Stream()

    def work():
        with ours, device.alloc(SIZE, device="cuda:0"), device.register(out):
            remote.write(source)
            READS["post"](device, remote, out)

    with ThreadPoolExecutor(1) as thread, capturing.capturing():
        thread.submit(work).result()
    assert_same(home.peek(), NEW)
    assert_same(out.tobytes(), NEW)


def test_a_stream_that_is_capturing_is_refused_and_its_graph_survives(connect, stream):
    home, remote = connect("alloc", SIZE)
    source = gpu.array(NEW)
    pointer = softub.Pointer(source.address, SIZE, stream.handle)
    with stream.capturing(), pytest.raises(softub.AcceleratorError, match="capturing a graph"):
        remote.write(pointer)
    assert_same(home.peek(), bytes(SIZE))
    remote.write(pointer)
    assert_same(home.peek(), NEW)
