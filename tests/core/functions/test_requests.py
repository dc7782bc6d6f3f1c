import numpy as np
import pytest
from support.observing import is_held, is_readable
from support.processes import MAX_WAIT

import softub
import softub.sim


def test_a_receive_names_its_sender(device, jetty, receiver, send):
    receiver.post_recv(bytearray(8))
    sent, (received,) = send(receiver), receiver.wait()
    assert (received.sender, received.jetty_id) == ((device.eid, jetty.id), receiver.id)
    assert (sent.sender, sent.jetty_id, sent.status) == (None, jetty.id, "success")


def test_unsignalled_buffers_are_held_until_a_later_completion(device, remote, inbox, receiver):
    jetty = device.create_jetty(depth=5)
    written, read, sent = bytearray(b"\5\0\0\0\0\0\0\0"), bytearray(8), bytearray(b"hello")
    for _ in range(3):  # more than its depth in all, so the room comes back too
        receiver.post_recv(bytearray(8))
        jetty.post_write(remote, written, signalled=False)
        jetty.post_atomic(remote, "add", 0, 1, signalled=False)
        jetty.post_read(remote, read, signalled=False, fence=True)
        jetty.post_send(inbox, sent, signalled=False)
        receiver.wait()
        assert jetty.poll() == []
        jetty.post_write(remote, b"", wr_id="last")
        assert all(map(is_held, (written, read, sent)))
        assert [done.wr_id for done in jetty.wait()] == ["last"]
        assert not any(map(is_held, (written, read, sent)))
        assert read[0] == 6


def test_an_unsignalled_failure_completes(jetty, remote):
    jetty.post_write(remote, b"x", remote.size, wr_id=1, signalled=False)
    (done,) = jetty.wait()
    assert (done.wr_id, type(done.error)) == (1, softub.AccessDenied)


def test_another_peers_completion_leaves_an_unfinished_buffer_held(device, jetty, inbox, receiver):
    local = device.create_jetty()
    nearby = device.import_jetty(local.grant())
    waiting, finished, out = bytearray(b"waiting"), bytearray(1), bytearray(7)
    for _ in range(2):
        local.post_recv(bytearray(1))
    jetty.post_send(inbox, waiting, signalled=False)
    jetty.post_send(nearby, finished, signalled=False)
    jetty.post_send(nearby, b"x")
    assert jetty.wait()[0].ok
    assert (is_held(waiting), is_held(finished)) == (True, False)
    receiver.post_recv(out)
    receiver.wait()
    assert out == b"waiting"


def test_a_queue_full_of_unsignalled_requests_says_so_and_suspend_frees_it(device, remote):
    jetty = device.create_jetty(depth=1)
    data = bytearray(b"x")
    jetty.post_write(remote, data, signalled=False)
    jetty.suspend()
    jetty.arm()
    assert is_readable(jetty, MAX_WAIT)
    with pytest.raises(softub.LimitReached, match="Unsignalled"):
        jetty.post_write(remote, data)
    assert jetty.wait()[0].operation == "marker"
    assert not is_held(data)


@pytest.mark.parametrize("size", [5, 200_000])
def test_lists_gather_and_scatter(jetty, remote, segment, size):
    middle = np.random.default_rng(1).integers(0, 256, size, np.uint8)
    whole = b"head" + middle.tobytes() + b"tail"
    jetty.post_write(remote, [b"head", b"", middle, bytearray(b"tail")], 3)
    assert jetty.wait()[0].nbytes == len(whole)
    assert segment.buffer[3 : 3 + len(whole)] == whole

    pieces = [bytearray(7), bytearray(size), bytearray(1)]
    jetty.post_read(remote, pieces, 3)
    assert all(map(is_held, pieces))
    assert jetty.wait()[0].ok
    assert b"".join(pieces) == whole
    assert not any(map(is_held, pieces))


def test_lists_serve_messages_and_blocking_calls(remote, receiver, send):
    first, second = bytearray(2), bytearray(4)
    receiver.post_recv([first, second])
    assert send(receiver, [b"abc", b"de"]).ok
    assert (receiver.wait()[0].nbytes, first, second) == (5, b"ab", b"cde\0")
    remote.write([b"123", b"456"])
    remote.read_into([first, second])
    assert (first, second) == (b"12", b"3456")


def test_a_bad_list_posts_nothing_and_holds_nothing(jetty, remote, inbox):
    good = bytearray(40_000)
    with pytest.raises(TypeError, match="read-only"):
        jetty.post_read(remote, [good, b"fixed"])
    assert not is_held(good)
    with pytest.raises(ValueError, match="80,000"):
        jetty.post_send(inbox, [good, good])
    assert jetty.poll() == []


@pytest.mark.parametrize("mode", ["rol", "rot", "roi"])
def test_a_bound_jetty_hears_only_its_peer(path, device, home, segment, receiver, inbox, mode):
    partner, sibling = device.create_jetty(mode=mode), device.create_jetty(mode=mode)
    receiver.bind(home.import_jetty(partner.grant()))
    receiver.post_recv(landed := bytearray(4))
    with softub.open(path=path) as other:
        namesake = other.create_jetty()
        while namesake.id < partner.id:
            namesake = other.create_jetty()
        assert namesake.id == partner.id
        for owner, stray in ((device, sibling), (other, namesake)):
            target = owner.import_jetty(receiver.grant())
            stray.post_send(target, b"oops")
            stray.post_write(owner.import_segment(segment.grant()), b"x", immediate=(target, 1))
            for done in stray.wait(2):
                assert isinstance(done.error, softub.AccessDenied)
                assert "bound" in str(done.error)
    assert (receiver.poll(), segment.buffer[0]) == ([], 0)

    partner.post_send(inbox, b"mine")  # which need not have bound itself
    assert (receiver.wait()[0].sender, landed) == ((device.eid, partner.id), b"mine")
    receiver.bind(None)
    receiver.post_recv(landed)
    sibling.post_send(inbox, b"free")
    assert (receiver.wait()[0].ok, landed) == (True, b"free")


def test_a_bound_jetty_reaches_only_its_peer(device, home, jetty, remote, inbox, receiver):
    sibling = home.create_jetty()
    other_jetty = device.import_jetty(sibling.grant())
    other_device = device.import_segment(device.alloc(8).grant())
    jetty.bind(inbox)
    for stray in (
        lambda: jetty.post_send(other_jetty, b"x"),
        lambda: jetty.post_write(remote, b"x", immediate=(other_jetty, 1)),
        lambda: jetty.post_write(other_device, b"x"),
    ):
        with pytest.raises(ValueError, match=f"bound to Jetty {receiver.id}"):
            stray()
    receiver.post_recv(bytearray(1))
    jetty.post_send(inbox, b"x")
    jetty.post_write(remote, b"x")
    jetty.bind(None)
    jetty.post_write(other_device, b"x")
    assert all(done.ok for done in jetty.wait(3))


def test_ping_is_echoed_by_a_device_that_does_nothing(device, home):
    for _ in range(3):
        assert device.ping(home.eid) > 0
    assert home.counters()["requests"] == 3


def test_a_ping_may_be_long(device, home):
    assert device.ping(home.eid, size=4096) > 0
    assert home.counters()["bytes_requested"] == 4096
    with pytest.raises(ValueError, match="from 0 to 4,096"):
        device.ping(home.eid, size=4097)


def test_ping_says_why_there_is_no_echo(device, home):
    device.inject("status=loc_operation")
    with pytest.raises(softub.RequestFailed):
        device.ping(home.eid)
    home.close()
    with pytest.raises(softub.PeerLost):
        device.ping(home.eid)
    with pytest.raises(ValueError, match="eid must be"):
        device.ping("nobody")


def test_ping_in_virtual_time_takes_virtual_time():
    with softub.sim.start("star:hosts=2") as fabric:
        device, home = fabric.open("host0"), fabric.open("host1")
        start = fabric.now
        assert 0 < device.ping(home.eid) <= fabric.now - start
