"""Posts and receives: whatever tells of a request comes after its bytes."""

import random

import pytest
from support import gpu
from support.gpu_homes import GPU_MEMORIES, PAIRINGS, assert_same, buffer
from support.homes import pattern
from support.processes import MAX_WAIT

import softub

pairings = pytest.mark.parametrize(("local", "memory"), PAIRINGS)
with_loss = pytest.mark.parametrize("way", ["direct", "wire", "lossy"])


def finish(jetty, count=1):
    done = jetty.wait(count, MAX_WAIT)
    assert [completion.error for completion in done] == [None] * count
    return done


@with_loss
@pytest.mark.parametrize("mode", ["rol", "rot", "roi"])
@pytest.mark.parametrize("memory", ["alloc", "gpu-alloc", "gpu-unexportable"])
def test_each_read_sees_the_write_before_it(connect, device, slow_copies, memory, mode):
    size, count = 70_001, 12
    home, remote = connect(memory, size)
    data, jetty = pattern(size * count), device.create_jetty(mode=mode)
    source, out = gpu.array(data), gpu.empty(size * count)
    for at in range(0, size * count, size):
        jetty.post_write(remote, source[at : at + size], fence=True)
        jetty.post_read(remote, out[at : at + size], wr_id=at)
    for at in range(0, size * count, size):
        assert finish(jetty, 2)[1].wr_id == at
        assert_same(out[at : at + size].tobytes(), data[at : at + size])
    assert_same(home.peek(), data[-size:])


@with_loss
@pytest.mark.parametrize("mode", ["rol", "rot", "roi"])
@pytest.mark.parametrize(("local", "memory"), [("host", "alloc"), *PAIRINGS])
def test_strongly_ordered_posts_agree_with_a_run_in_sequence(connect, device, local, memory, mode):
    size, rng = 200_000, random.Random(3)
    home, remote = connect(memory, size)
    data, model, expected = pattern(size), bytearray(size), bytearray()
    lengths = rng.choices([1, 900, 5000, 70_000, 150_000], k=60)
    source, out = buffer(local, data), buffer(local, bytes(sum(lengths)))
    jetty = device.create_jetty(mode=mode)
    for length in lengths:
        start, offset = rng.randrange(size - length), rng.randrange(size - length)
        if rng.random() < 0.5:
            jetty.post_write(remote, source[start : start + length], offset)
            model[offset : offset + length] = data[start : start + length]
        else:
            jetty.post_read(remote, out[len(expected) :][:length], offset)
            expected += model[offset : offset + length]
    finish(jetty, len(lengths))
    assert_same(out[: len(expected)].tobytes(), expected)
    assert_same(home.peek(), model)


@pytest.mark.parametrize("memory", ["alloc", "gpu-alloc"])
def test_a_fenced_write_forwards_what_a_read_brought(connect, device, slow_copies, memory):
    size = 200_000
    home, remote = connect(memory, 2 * size)
    home.poke(data := bytes(pattern(size)))
    jetty, between = device.create_jetty(), gpu.empty(size)
    jetty.post_read(remote, between)
    jetty.post_write(remote, between, size, fence=True)
    finish(jetty, 2)
    assert_same(home.peek(), data + data)


@pytest.mark.parametrize("memory", ["alloc", "gpu-alloc"])
def test_unacknowledged_writes(connect, device, slow_copies, memory):
    home, remote = connect(memory, 1000)
    jetty, source = device.create_jetty(mode="uno"), gpu.array(data := pattern(1000))
    inbox = device.import_jetty(home.jetty_ticket())
    home.post_recvs_in("gpu", 100)
    jetty.post_write(remote, source)
    jetty.post_send(inbox, source[:100])
    finish(jetty, 2)
    source.fill(bytes(1000))
    assert home.received() == [(data[:100], None)]
    assert_same(home.peek(), data)


@pytest.mark.parametrize("memory", ["alloc", "gpu-alloc"])
def test_a_buffer_is_free_once_its_write_completes(connect, device, slow_copies, memory):
    size, count = 30_000, 20
    home, remote = connect(memory, size * count)
    data, jetty, source = pattern(size * count), device.create_jetty(), gpu.empty(size)
    for at in range(0, size * count, size):
        source.fill(data[at : at + size])
        jetty.post_write(remote, source[:100], at, signalled=False)
        jetty.post_write(remote, source[100:], at + 100)
        finish(jetty)
    assert_same(home.peek(), data)


@with_loss
@pairings
@pytest.mark.parametrize("signal", ["immediate", "notify", "add"])
def test_the_bytes_are_there_when_the_home_hears(
    connect, device, slow_copies, local, memory, signal
):
    home, remote = connect(memory, 300_001)
    jetty, source = device.create_jetty(), buffer(local, data := pattern(remote.size))
    if signal == "immediate":
        then = device.import_jetty(home.jetty_ticket()), 7
    else:
        then = device.import_segment(home.flag_ticket()), 0, 7
    home.start("peek_at_receive" if signal == "immediate" else "peek_at_flag")
    try:
        jetty.post_write(remote, source, **{signal: then})
    finally:
        seen = home.process.result()
    if signal == "immediate":
        immediate, seen = seen
        assert immediate == 7
    assert_same(seen, data)
    finish(jetty)


@pytest.mark.parametrize("memory", GPU_MEMORIES)
def test_a_later_write_to_a_host_flag_comes_after_the_bytes(connect, device, slow_copies, memory):
    home, remote = connect(memory, 300_001)
    jetty, source = device.create_jetty(), gpu.array(data := pattern(remote.size))
    flag = device.import_segment(home.flag_ticket())
    home.start("peek_at_flag")
    jetty.post_write(remote, source)
    jetty.post_write(flag, b"\1")
    assert_same(home.process.result(), data)
    finish(jetty, 2)


@pytest.mark.parametrize("memory", GPU_MEMORIES)
def test_a_notify_word_in_gpu_memory(connect, device, slow_copies, memory):
    home, remote = connect(memory, 1000)
    jetty, source = device.create_jetty(), gpu.array(b"payload")
    aligned = -home.grant().address % 8
    jetty.post_write(remote, source, 100, notify=(remote, aligned, 0x0102))
    finish(jetty)
    assert (home.word(aligned), home.peek(7, 100)) == (0x0102, b"payload")


@with_loss
@pytest.mark.parametrize(("sent", "received"), [("gpu", "gpu"), ("gpu", "host"), ("host", "gpu")])
def test_messages(connect, device, slow_copies, sent, received):
    home, _ = connect("alloc")
    jetty, inbox = device.create_jetty(), device.import_jetty(home.jetty_ticket())
    messages = [bytes(pattern(size, size)) for size in (1, 0, 1399, 4097, 65_536, 33)]
    home.post_recvs_in(received, *[65_536] * len(messages))
    sources = [buffer(sent, message) for message in messages]
    home.start("received", len(messages))
    for n, source in enumerate(sources):
        jetty.post_send(inbox, source, immediate=n)
    for n, (found, immediate) in enumerate(home.process.result()):
        assert immediate == n
        assert_same(found, messages[n])
    finish(jetty, len(messages))


def test_a_message_is_gathered_and_scattered(device, settings, slow_copies):
    data = pattern(50_000)
    outs = [gpu.empty(size) for size in (9, 40_000, 9991)]
    with softub.open(**settings) as other:
        sender, receiver = device.create_jetty(), other.create_jetty()
        receiver.post_recv(outs)
        parts = [gpu.array(data[:5]), gpu.array(data[5:20_000]), gpu.array(data[20_000:])]
        sender.post_send(device.import_jetty(receiver.grant()), parts)
        finish(receiver)
        assert_same(b"".join(out.tobytes() for out in outs), data)
        finish(sender)


def test_a_message_waits_for_its_receive(connect, device):
    home, _ = connect("alloc")
    jetty, inbox = device.create_jetty(), device.import_jetty(home.jetty_ticket())
    jetty.post_send(inbox, gpu.array(data := pattern(20_000)))
    with pytest.raises(softub.Timeout):
        jetty.wait(1, 0.05)
    home.post_recvs_in("gpu", 20_000)
    assert_same(home.received()[0][0], data)
    finish(jetty)


def test_a_message_too_long_for_its_receive_fails_at_both_ends(connect, device):
    home, _ = connect("alloc")
    jetty, inbox = device.create_jetty(), device.import_jetty(home.jetty_ticket())
    home.post_recvs_in("gpu", 10)
    jetty.post_send(inbox, gpu.array(bytes(11)))
    assert isinstance(jetty.wait(1, MAX_WAIT)[0].error, softub.RequestFailed)
    assert isinstance(home.received()[0][0], softub.RequestFailed)
