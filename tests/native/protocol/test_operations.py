"""Writes, reads and sends: what they do, and how they are cut and answered."""

import dataclasses

import pytest
from support import spec_packets as spec
from support.bench import US
from support.virtual_pair import MTU, SEGMENT, UNEVEN_LINKS, finish, pattern

from softub import AccessDenied, RequestFailed

SIZES = [0, 1, 64, 65, MTU - 1, MTU, MTU + 1, SEGMENT, SEGMENT + 1, 3 * SEGMENT - 7]


@pytest.mark.parametrize("delays", [[1 * US], UNEVEN_LINKS])
def test_write_and_read_at_every_boundary(make_pair, mode, delays):
    pair = make_pair(delays=delays)
    jetty = pair.jetty(mode)
    for size in SIZES:
        data, out = pattern(size, size), bytearray(size)
        jetty.post_write(pair.remote, data, 3)
        assert finish(jetty)[0].nbytes == size
        assert pair.memory[: size + 6] == bytes(3) + data + bytes(3)
        jetty.post_read(pair.remote, out, 3)
        finish(jetty)
        assert out == data


def test_a_write_is_cut_into_segments_and_those_into_packets(pair):
    pair.remote.write(bytes(SEGMENT + MTU + 1))
    packets = pair.sent("request")

    def column(name):
        return [frame[name] - packets[0][name] for frame in packets]

    assert [len(frame["payload"]) for frame in packets] == [MTU] * 17 + [1]
    assert [frame["transport.last"] for frame in packets] == [0] * 15 + [1, 0, 1]
    assert [frame["transaction.length"] for frame in packets] == [SEGMENT] * 16 + [MTU + 1] * 2
    assert column("transaction.address") == [MTU * i for i in range(18)]
    assert column("transaction.tassn") == column("transport.msn") == [0] * 16 + [1] * 2


def test_a_read_is_one_request_to_a_segment(pair):
    pair.remote.read(SEGMENT + MTU + 1)
    assert [frame["transaction.length"] for frame in pair.sent("request")] == [SEGMENT, MTU + 1]
    assert [frame["transaction.offset_kib"] for frame in pair.sent("response")] == [
        *range(0, 72, 4)
    ]


@pytest.mark.parametrize("immediate", [None, 2**64 - 1])
def test_send(pair, mode, immediate):
    inbox, target = pair.inbox()
    jetty = pair.jetty(mode)
    for size in (0, 1, MTU, MTU + 1, SEGMENT):
        out = bytearray(size + 1)
        inbox.post_recv(out)
        jetty.post_send(target, pattern(size), immediate=immediate)
        finish(jetty)
        (arrival,) = inbox.poll()
        assert (arrival.nbytes, arrival.immediate, out) == (size, immediate, pattern(size) + b"\0")


def test_a_message_longer_than_its_receive_fails_at_both_ends(pair, mode):
    inbox, target = pair.inbox()
    jetty = pair.jetty(mode)
    room, next_one = bytearray(3 * MTU), bytearray(4)
    inbox.post_recv(memoryview(room)[: MTU + 1])
    inbox.post_recv(next_one)
    jetty.post_send(target, pattern(3 * MTU))
    jetty.post_send(target, b"next")
    for end in (jetty, inbox):
        assert [type(done.error) for done in end.wait(2)] == [RequestFailed, type(None)]
    assert not any(room[MTU + 1 :])
    assert next_one == b"next"


@pytest.mark.parametrize("form", ["immediate", "notify"])
@pytest.mark.parametrize("size", [0, 2 * MTU, 2 * SEGMENT + 1])
def test_the_extra_8_bytes_take_effect_after_all_the_data(make_pair, mode, form, size):
    pair = make_pair(delays=UNEVEN_LINKS)
    inbox, target = pair.inbox()
    inbox.post_recv(bytearray())
    jetty = pair.jetty(mode)
    data, flag = pattern(size), 500_000
    extra = {"immediate": (target, 7), "notify": (pair.remote, flag, 7)}[form]
    pair.drop_nth("request", 0)
    jetty.post_write(pair.remote, data, order="no", **{form: extra})
    arrivals = []
    pair.run_until(lambda: arrivals.extend(inbox.poll()) or arrivals or pair.memory[flag])

    assert pair.memory[:size] == data
    if form == "immediate":
        assert [(arrival.immediate, arrival.nbytes) for arrival in arrivals] == [(7, size)]
    else:
        assert pair.memory[flag : flag + 8] == (7).to_bytes(8, "little")
    special = {frame.psn for frame in pair.sent("request") if frame.opcode != spec.WRITE}
    assert len(special) == 1


@pytest.mark.parametrize("size", [64, 128, 256, 512, 1024])
def test_a_masked_write_stores_only_enabled_bytes(make_pair, mode, size):
    pair = make_pair(mtu=1024)
    pair.memory[:size] = before = pattern(size, 1)
    data, mask = pattern(size, 2), int.from_bytes(pattern(size // 8, 3))
    jetty = pair.jetty(mode)
    jetty.post_write(pair.remote, data, mask=mask)
    finish(jetty)
    assert list(pair.memory[:size]) == [(before, data)[mask >> n & 1][n] for n in range(size)]


def test_a_denied_request_changes_nothing_and_the_next_goes_on(pair, mode):
    def forged(ticket, **changes):
        return pair.user.import_segment(dataclasses.replace(ticket, **changes))

    wrong_token = forged(pair.ticket, token_value=pair.ticket.token_value ^ 1)
    too_long = forged(pair.segment.grant(nbytes=2 * MTU), size=1 << 20)
    read_only, write_only = (forged(pair.segment.grant(access)) for access in "rw")
    jetty = pair.jetty(mode)
    out = bytearray(b"?" * 100)
    jetty.post_write(wrong_token, pattern(3 * SEGMENT))
    jetty.post_write(too_long, pattern(2 * MTU + 1))
    jetty.post_write(read_only, pattern(64), mask=2**64 - 1)
    jetty.post_write(pair.remote, b"data", notify=(read_only, 8, 1))
    jetty.post_atomic(write_only, "add", 0, 1)
    jetty.post_read(write_only, out)
    assert [type(done.error) for done in jetty.wait(6)] == [AccessDenied] * 6
    assert pair.memory[:] == bytes(len(pair.memory))
    assert out == b"?" * 100
    jetty.post_write(pair.remote, b"x")
    finish(jetty)


def test_even_an_empty_send_needs_the_jettys_token(pair, mode):
    inbox, _ = pair.inbox()
    inbox.post_recv(bytearray(1))
    ticket = inbox.grant()
    target = pair.user.import_jetty(dataclasses.replace(ticket, token_value=ticket.token_value ^ 1))
    jetty = pair.jetty(mode)
    jetty.post_send(target, b"")
    assert isinstance(jetty.wait()[0].error, AccessDenied)
    assert inbox.poll() == []


def test_in_rol_the_tpack_stands_in_for_the_taack(pair):
    pair.remote.write(b"x")
    _, ack = pair.frames
    assert (ack["transport.response.status"], ack["transport.response.info"]) == (5, 2)


@pytest.mark.parametrize("aggregate", [False, True])
def test_taacks_that_queue_up_are_aggregated(make_pair, aggregate):
    pair = make_pair(delays=[1 * US], aggregate_taacks=aggregate)
    jetty = pair.jetty("roi")
    pair.drop_nth("request", 0)  # so that all the writes execute at once
    for _ in range(40):
        jetty.post_write(pair.remote, b"x", order="ro")
    finish(jetty, 40)
    covered = [1 + frame["transaction.response.info"] for frame in pair.sent("taack")]
    assert covered == ([32, 8] if aggregate else [1] * 40)
