"""A request that has been reported as failed, or cancelled, never lands afterwards."""

import random

import pytest
from support import spec_packets as spec
from support.bench import MS, NS, US
from support.virtual_pair import (
    HOME,
    MTU,
    RELIABLE_MODES,
    SCHEMES,
    UNEVEN_LINKS,
    USER,
    finish,
    pattern,
)

import softub
from softub._core import _opcodes, execute, plan_of

# Half the default timeout.
LIFETIME = 25 * MS


def hold(pair):
    pair.drop(lambda frame: frame.sender == USER)


def deliver_held(pair):
    """Hand the Home every request that was dropped, and nothing that came instead."""
    for frame in pair.sent("request"):
        if frame.dropped:
            pair.inject(HOME, frame.fields)


def close(jetty):
    jetty.close()


def fail(jetty):
    jetty.fail()
    assert jetty.wait()[0].status == "wr_flush"


def reset(jetty):
    jetty.reset()


def time_out(jetty):
    assert isinstance(jetty.wait()[0].error, softub.PeerLost)


REQUESTS = {
    "write": lambda pair, jetty: jetty.post_write(pair.remote, pattern(3 * MTU)),
    "atomic": lambda pair, jetty: jetty.post_atomic(pair.remote, "add", 0, 1),
    "reduce": lambda pair, jetty: jetty.post_write(pair.remote, b"1", reduce="sum", dtype="int8"),
}


@pytest.mark.parametrize("end", [close, fail, reset, time_out])
@pytest.mark.parametrize("request_", REQUESTS)
def test_packets_that_arrive_after_the_report_change_nothing(pair, mode, request_, end):
    jetty = pair.jetty(mode)
    hold(pair)
    REQUESTS[request_](pair, jetty)
    pair.run_until(lambda: pair.sent("request"))
    end(jetty)
    deliver_held(pair)
    assert pair.home.counters()["expired"] > 0
    assert not any(pair.memory[:])

    pair.heal()
    pair.remote.write(b"next")
    assert pair.memory[:].rstrip(b"\0") == b"next"


def test_a_message_that_arrives_after_its_device_closed_takes_no_receive(pair):
    inbox, remote = pair.inbox()
    inbox.post_recv(bytearray(4))
    hold(pair)
    jetty = pair.user.create_jetty()
    jetty.post_send(remote, b"late")
    pair.run_until(lambda: pair.sent("request"))
    pair.user.close()
    deliver_held(pair)
    assert inbox.poll() == []
    assert pair.home.counters()["expired"] > 0


def test_a_target_that_is_heard_but_does_not_advance_is_given_up_only_when_fenced(make_pair):
    pair = make_pair(delays=UNEVEN_LINKS)
    jetty, began = pair.jetty("roi"), pair.network.now
    jetty.post_write(pair.remote, pattern(1 << 20))
    pair.run_until(lambda: pair.sent("request"))
    stuck = pair.sent("request")[0]["transport.source_tpn"]
    pair.drop(lambda frame: frame.kind == "request" and frame["transport.source_tpn"] == stuck)
    # The other channel fetches a new stamp just before the timeout, and then stops too.
    pair.network.run_for(45 * MS)
    others = [pair.jetty() for _ in UNEVEN_LINKS]
    for other in others:
        other.post_write(pair.remote, b"soon", (1 << 20) - 4)
    pair.network.run_for(1 * MS)
    pair.drop(lambda frame: frame.kind in ("request", "close"))
    for other in others:
        other.post_write(pair.remote, b"late", (1 << 20) - 4)
    time_out(jetty)
    assert pair.network.now - began > 45 * MS + LIFETIME
    before = pair.memory[:]
    deliver_held(pair)
    assert pair.memory[:] == before


def test_a_packet_that_waits_behind_a_gap_expires_too(pair):
    kept, cancelled = pair.jetty(), pair.jetty()
    kept.post_write(pair.remote, b"kept")
    pair.drop(lambda frame: frame.kind == "request" and frame["payload"] == b"kept")
    pair.run_until(lambda: pair.sent("request"))
    cancelled.post_write(pair.remote, b"late", 8)
    pair.run_until(lambda: pair.home.counters()["out_of_order"])
    hold(pair)
    cancelled.close()

    pair.heal()
    pair.drop(lambda frame: frame.kind == "fake" and not pair.memory[0])
    finish(kept)
    pair.remote.write(b"next", 16)
    assert pair.memory[:20] == b"kept" + bytes(12) + b"next"


def test_cancelling_waits_for_a_round_trip_when_the_peer_answers(pair):
    jetty = pair.jetty()
    jetty.post_write(pair.remote, pattern(1 << 20))
    pair.run_until(lambda: len(pair.sent("request")) > 3)
    began = pair.network.now
    jetty.close()
    assert pair.network.now - began < 100 * US
    landed = pair.memory[:]
    pair.network.run_for(10 * MS)
    assert pair.memory[:] == landed != pattern(1 << 20)


def test_cancelling_a_read_does_not_wait(pair):
    jetty = pair.jetty()
    hold(pair)
    jetty.post_read(pair.remote, bytearray(8))
    pair.run_until(lambda: pair.sent("request"))
    began = pair.network.now
    jetty.close()
    assert pair.network.now == began


def test_after_a_rest_a_fake_packet_fetches_the_stamp(pair):
    pair.network.run_for(10 * LIFETIME)
    pair.remote.write(b"x")
    assert [frame.kind for frame in pair.frames] == ["fake", "ack", "request", "ack"]
    assert pair.total("retransmits") == pair.total("expired") == 0


def test_requests_that_are_still_wanted_go_again_once_after_expiring(make_pair, scheme):
    pair = make_pair(**scheme)
    jetty = pair.jetty()
    pair.drop(lambda frame: frame.kind == "request" and frame["payload"][0] == 1)
    for value in (1, 2, 3):
        jetty.post_atomic(pair.remote, "add", 0, value)
    pair.network.run_for(LIFETIME + 5 * MS)
    pair.heal()
    deliver_held(pair)
    assert [done.value for done in finish(jetty, 3)] == [0, 1, 3]
    assert pair.home.counters()["expired"] > 0


def test_stamps_last_longer_where_the_round_trip_needs_it(make_pair):
    # A stamp lasts 1 s at first.
    settings = {"timeout": 300_000 * MS, "idle_timeout": 60_000 * MS}
    pair = make_pair(delays=[1500 * MS], **settings)
    pair.remote.write(pattern(10 * MTU))
    assert pair.memory[: 10 * MTU] == pattern(10 * MTU)
    assert pair.remote.fetch_add(1 << 19, 1) == 0


@pytest.mark.parametrize("ticks", [4095, 4096, 4097, 8192])
def test_a_stamp_does_not_come_back_to_life_when_the_count_wraps(make_pair, ticks):
    pair = make_pair(idle_timeout=100_000 * MS)
    hold(pair)
    (jetty := pair.jetty()).post_write(pair.remote, b"late")
    began = pair.network.now
    time_out(jetty)
    pair.network.run_for(began + ticks * LIFETIME // 8 - pair.network.now)
    deliver_held(pair)
    assert pair.memory[:4] == bytes(4)
    assert pair.home.counters()["expired"] > 0


def test_a_silent_peer_fails_only_the_plan_that_would_not_wait(pair):
    patient = pair.jetty()
    hold(pair)
    patient.post_write(pair.remote, b"kept")
    plan = plan_of(_opcodes.WRITE, [(8, b"late"), (16, b"late")])
    (failure,) = execute([(plan, {0: pair.remote})], max_silence=0.001)
    assert isinstance(failure.error, softub.Timeout)
    assert failure.pieces.nbytes == 8

    deliver_held(pair)
    pair.heal()
    finish(patient)
    assert pair.memory[:20] == b"kept" + bytes(16)


@pytest.mark.parametrize(("info", "status"), [(0, "success"), (1, "rem_operation")])
def test_an_ack_that_reports_a_failure_is_not_a_success(pair, info, status):
    jetty = pair.jetty()
    pair.drop_nth("ack", 0)
    jetty.post_write(pair.remote, b"x")
    pair.run_until(lambda: pair.sent("ack"))
    (ack,) = pair.sent("ack")
    assert (ack["transport.opcode"], ack["transport.response.status"]) == (spec.ACK, 5)
    pair.inject(USER, ack.fields | {"transport.response.info": info})
    assert jetty.wait()[0].status == status
    assert [frame["transaction.retry"] for frame in pair.sent("request")] == [0, 1][: 2 - info]


@pytest.mark.parametrize("seed", range(40))
def test_memory_stands_still_from_each_cancellation_whatever_arrives_late(make_pair, seed):
    draw = random.Random(seed)
    scheme = SCHEMES[draw.choice(list(SCHEMES))]
    delays = draw.choice([(20 * NS,), UNEVEN_LINKS])
    pair = make_pair(seed=seed, delays=delays, **scheme)
    size, frozen, loss = 16 * MTU, {}, [0.0]
    pair.drop(lambda frame: draw.random() < loss[0])
    for slot in range(8):
        jetty, part = pair.jetty(draw.choice(RELIABLE_MODES)), slice(slot * size, (slot + 1) * size)
        loss[0] = draw.choice([0, 0.3, 0.9, 1])
        for n in range(4):
            jetty.post_write(pair.remote, pattern(size // 4, n), part.start + n * size // 4)
        pair.network.run_for(draw.choice([1 * US, 20 * US, 1 * MS, 30 * MS]))
        jetty.close()
        frozen[slot] = pair.memory[part]
        loss[0] = 0
        deliver_held(pair)
        pair.network.run_for(draw.choice([0, 20 * MS]))
    pair.network.run_for(100 * MS)
    assert pair.memory[: 8 * size] == b"".join(frozen.values())


def test_a_wait_with_no_timeout_outlasts_the_grace(make_pair):
    pair = make_pair(timeout=100_000 * MS, idle_timeout=200_000 * MS)
    jetty, until = pair.user.create_jetty(), pair.network.now + 60_000 * MS
    pair.drop(lambda frame: frame.time < until)
    jetty.post_write(pair.remote, b"x")
    assert jetty.wait()[0].ok
    with pytest.raises(softub.Timeout, match="in 130 s"):
        jetty.wait()
