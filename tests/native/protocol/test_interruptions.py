"""Revoking and closing while a request is under way."""

import pytest
from support.bench import MS, US
from support.virtual_pair import MTU, SEGMENT, UNEVEN_LINKS, finish, pattern

from softub import AccessDenied

SIZE = 1 << 20


@pytest.fixture(params=["", "loss=0.1,reorder=0.2,seed=2"], ids=["clean", "lossy"])
def pair(request, make_pair):
    return make_pair(delays=UNEVEN_LINKS, faults=request.param)


def test_a_revoked_writer_changes_nothing_more(pair, mode):
    jetty = pair.jetty(mode)
    jetty.post_write(pair.remote, b"\1" * SIZE)
    pair.run_until(lambda: pair.memory[SIZE // 4])
    pair.segment.revoke(pair.ticket)
    at_revocation = pair.memory[:]
    assert isinstance(jetty.wait()[0].error, AccessDenied)
    pair.network.run_for(1 * MS)
    assert pair.memory[:] == at_revocation


def test_a_revoked_reader_sees_nothing_more(pair, mode):
    pair.memory[:] = b"\1" * SIZE
    out = bytearray(SIZE)
    jetty = pair.jetty(mode)
    jetty.post_read(pair.remote, out)
    pair.run_until(lambda: out[SIZE // 4])
    pair.segment.revoke(pair.ticket)
    pair.memory[:] = b"\2" * SIZE
    assert isinstance(jetty.wait()[0].error, AccessDenied)
    assert 2 not in out


def test_a_closed_jetty_never_reads_its_buffer_again(pair, mode):
    data = bytearray(b"\1" * SIZE)
    jetty = pair.jetty(mode)
    jetty.post_write(pair.remote, data)
    pair.run_until(lambda: pair.memory[SIZE // 4])
    jetty.close()
    data[:] = b"\2" * SIZE
    pair.network.run_for(2 * pair.profile.timeout)
    assert pair.memory.find(b"\2") == -1
    assert pair.remote.read(1, SIZE - 1) == b"\0"
    assert pair.total("channels_closed") == 0


def test_a_closed_jetty_never_writes_its_buffer_again(pair, mode):
    pair.memory[:] = b"\1" * SIZE
    out = bytearray(SIZE)
    jetty = pair.jetty(mode)
    jetty.post_read(pair.remote, out)
    pair.run_until(lambda: out[SIZE // 4])
    jetty.close()
    at_close = bytes(out)
    assert pair.remote.read(SIZE) == pair.memory[:]
    assert out == at_close


def test_a_message_that_is_cut_off_gives_its_receive_back(make_pair, mode):
    pair = make_pair()
    inbox, target = pair.inbox()
    out = bytearray(SEGMENT)
    inbox.post_recv(out)
    jetty, other = pair.jetty(mode), pair.jetty(mode)
    jetty.post_send(target, b"\1" * SEGMENT)
    pair.run_until(lambda: out[0])
    jetty.close()
    other.post_send(target, b"whole")
    finish(other)
    assert [arrival.nbytes for arrival in inbox.poll()] == [5]
    assert out[:5] == b"whole"


def test_a_receiver_that_closes_in_mid_message_gets_no_more_of_it(make_pair, mode):
    pair = make_pair()
    inbox, target = pair.inbox()
    out = bytearray(SEGMENT)
    inbox.post_recv(out)
    jetty = pair.jetty(mode)
    jetty.post_send(target, b"\1" * SEGMENT)
    pair.run_until(lambda: out[0])
    inbox.close()
    assert isinstance(jetty.wait()[0].error, AccessDenied)
    assert out.count(1) == MTU


def test_a_context_granted_to_a_closed_jetty_is_given_back(make_pair):
    pair = make_pair(delays=[1 * US])
    jetty = pair.jetty("rot")
    jetty.post_write(pair.remote, b"x")
    pair.run_until(lambda: pair.sent("request"))
    jetty.close()
    pair.network.run_for(10 * US)
    (grant,), (_, release) = pair.sent("taack"), pair.sent("request")
    assert (release["transaction.requester"], release["transaction.wants_context"]) == (2, 1)
    assert release["transaction.requester_id"] == grant["transaction.tassn"]


def test_a_refusal_of_a_closed_jettys_request_does_not_stall_the_channel(make_pair, scheme):
    pair = make_pair(delays=[1 * US], **scheme)
    _, target = pair.inbox()
    jetty = pair.jetty("rol")
    jetty.post_send(target, pattern(8))
    pair.run_until(lambda: pair.sent("request"))
    jetty.close()
    pair.remote.write(b"x")
    assert pair.total("timeouts") == 0
