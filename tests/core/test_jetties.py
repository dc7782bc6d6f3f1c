"""Queues, modes and ordering."""

import pytest
from support.homes import Home, pattern
from support.processes import wait_until

import softub


@pytest.mark.parametrize("mode", ["rol", "rot", "roi"])
def test_requests_keep_their_order_across_mechanisms(device, home, remote, inbox, mode):
    """On the direct path, wide atomics, masks and sends are packets, and the rest are copies."""
    jetty, rounds = device.create_jetty(mode=mode), 20
    home.post_recvs(*[0] * rounds)
    outs = [bytearray(64) for _ in range(rounds)]
    for n, out in enumerate(outs):
        jetty.post_write(remote, bytes([n]) * 200_000, wr_id=0)
        jetty.post_atomic(remote, "add", 0, 1, width=16, wr_id=1)
        jetty.post_atomic(remote, "add", 0, 1, wr_id=2)
        jetty.post_write(remote, b"m" * 64, mask=0b110, wr_id=3)
        jetty.post_write(remote, b"w", 2, wr_id=4)
        jetty.post_send(inbox, b"", wr_id=5)
        jetty.post_read(remote, out, wr_id=6)

    done = jetty.wait(7 * rounds)

    assert [(c.wr_id, c.ok) for c in done] == [(n, True) for n in range(7)] * rounds
    assert outs == [bytes([n + 2]) + b"mw" + bytes([n]) * 61 for n in range(rounds)]


@pytest.mark.parametrize("mode", ["rol", "rot", "roi"])
def test_a_write_waits_for_a_send_that_waits_for_its_receive(device, home, remote, inbox, mode):
    jetty = device.create_jetty(mode=mode)
    jetty.post_send(inbox, b"first")
    jetty.post_write(remote, b"second")
    wait_until(lambda: home.counters()["receiver_not_ready"] > 2)
    assert home.peek(6) == bytes(6)
    home.post_recvs(5)
    assert [c.operation for c in jetty.wait(2) if c.ok] == ["send", "write"]
    assert home.peek(6) == b"second"


@pytest.mark.parametrize("order", ["no", "ro", "so"])
def test_a_fenced_write_waits_for_the_read_before_it(home, remote, jetty, order):
    home.poke(bytes(pattern(remote.size)))
    out = bytearray(remote.size)
    jetty.post_read(remote, out, order=order)
    jetty.post_write(remote, b"overwrite", remote.size - 9, order=order, fence=True)
    assert all(c.ok for c in jetty.wait(2))
    assert out == bytes(pattern(remote.size))


def test_unacknowledged_mode_carries_single_packets(device, home, remote, inbox):
    jetty = device.create_jetty(mode="uno")
    home.post_recvs(10)
    jetty.post_write(remote, b"written")
    jetty.post_send(inbox, b"sent")
    jetty.post_write(remote, bytes(20_000))
    done = jetty.wait(3)
    assert [c.ok for c in done] == [True, True, False]
    assert "one packet" in str(done[2].error)
    assert home.received() == [(b"sent", None)]
    assert home.peek(7) == b"written"
    with pytest.raises(ValueError, match="needs another mode"):
        jetty.post_read(remote, bytearray(1))


def test_a_full_queue_refuses_until_it_is_polled(device, home, remote):
    jetty = device.create_jetty(depth=2)
    for n in range(2):
        jetty.post_write(remote, b"x", n)
        jetty.post_recv(bytearray(1))
    with pytest.raises(softub.LimitReached, match="depth of 2 requests"):
        jetty.post_write(remote, b"!", 2)
    with pytest.raises(softub.LimitReached, match="depth of 2 receives"):
        jetty.post_recv(bytearray(1))
    jetty.wait(1)
    jetty.post_write(remote, b"y", 3)
    jetty.wait(2)
    assert home.peek(4) == b"xx\0y"


def test_the_deepest_queue_can_be_filled(spawn, device):
    remote = device.import_segment(spawn().make(Home, "register").grant())
    jetty = device.create_jetty(depth=32_768)
    for _ in range(32_768):
        jetty.post_atomic(remote, "add", 0, 1)
    assert [c.value for c in jetty.wait(32_768)] == list(range(32_768))


def test_posted_work_goes_on_while_the_poster_makes_no_call(home, remote, jetty):
    jetty.post_write(remote, pattern(remote.size))
    jetty.post_atomic(remote, "swap", 0, 77, width=16)
    wait_until(lambda: home.word() == 77)


def test_a_timeout_leaves_completions_in_the_queue(remote, jetty):
    assert jetty.poll() == jetty.wait(0) == []
    jetty.post_write(remote, b"abc", wr_id=remote)
    for timeout in (0, 0.02):
        with pytest.raises(softub.Timeout, match="fewer than 2"):
            jetty.wait(2, timeout)
    (done,) = jetty.wait()
    assert (done.wr_id, done.ok, done.nbytes, done.error) == (remote, True, 3, None)


def test_mistakes_are_named(spawn, device, remote, inbox, jetty):
    elsewhere = device.import_segment(spawn().make(Home).grant())
    for mistake, kind, cause in (
        (lambda: device.create_jetty(depth=0), ValueError, "depth must be"),
        (lambda: device.create_jetty(mode="fast"), ValueError, "mode must be one of"),
        (lambda: jetty.post_write(inbox, b""), TypeError, "must be a RemoteSegment"),
        (lambda: jetty.post_send(remote, b""), TypeError, "must be a RemoteJetty"),
        (lambda: jetty.post_send(inbox, bytes(65537)), ValueError, "at most 65,536"),
        (lambda: jetty.post_write(remote, b"", order="x"), ValueError, "order must be"),
        (lambda: jetty.post_write(remote, b"", immediate=1), TypeError, "remote_jetty, value"),
        (lambda: jetty.post_write(remote, b"", immediate=(inbox,)), TypeError, "jetty, value"),
        (lambda: jetty.post_write(remote, b"", notify=8), TypeError, "segment, offset, value"),
        (lambda: jetty.post_write(remote, b"", notify=(remote, 8)), TypeError, "offset, value"),
        (lambda: jetty.post_write(remote, b"", notify=(elsewhere, 0, 1)), ValueError, "the device"),
        (lambda: jetty.post_write(remote, b"x", mask=1), ValueError, "a masked write has"),
        (lambda: softub.open().create_jetty().post_write(remote, b""), ValueError, "another dev"),
        (lambda: jetty.wait(-1), ValueError, "count must be"),
        (lambda: jetty.wait(timeout=-1), ValueError, "timeout must be"),
    ):
        with pytest.raises(kind, match=cause):
            mistake()
    assert jetty.poll() == []


def test_a_long_direct_backlog_does_not_starve_the_devices_own_users():
    with softub.open() as home, softub.open() as busy, softub.open(timeout=3600) as user:
        counter = user.import_segment(busy.register(bytearray(8)).grant())
        segment = home.alloc(4 << 20)
        remote = busy.import_segment(segment.grant())
        inbox, jetty = home.create_jetty(), busy.create_jetty(depth=32_768)
        # The writes gather behind a message that has no receive yet.
        jetty.post_send(busy.import_jetty(inbox.grant()), b"go")
        data = bytes(4 << 20)
        for _ in range(32_766):
            jetty.post_write(remote, data)
        jetty.post_write(remote, b"last")
        inbox.post_recv(bytearray(2))
        inbox.wait()

        assert [counter.fetch_add(0, 1) for _ in range(20)] == list(range(20))
        assert segment.buffer[:4] != b"last"
