"""Well-formed packets that make no sense. SOFTUB_TEST_SEEDS=N runs more."""

import os
import random

import pytest
from support import spec_packets as spec
from support.bench import MS, NS, US
from support.virtual_pair import HOME, MTU, RELIABLE_MODES, SCHEMES, USER, finish, pattern

SEEDS = int(os.environ.get("SOFTUB_TEST_SEEDS", "36"))
GUARD, LENT = 4 * MTU, 40_000


def mutated(rng, fields):
    """A packet of the live channel, with a few fields changed to nearby or arbitrary values."""
    fields = dict(fields)
    if rng.random() < 0.7:
        fields["transport.psn"] = (fields["transport.psn"] + rng.randrange(4)) % 2**24
    for _ in range(rng.randrange(1, 4)):
        name, largest = rng.choice(list(spec.free_fields(fields).items()))
        nearby = (fields[name] + rng.randint(-2, 2)) % (largest + 1)
        fields[name] = rng.choice([nearby, largest, rng.randint(0, largest)])
    if fields["transport.opcode"] == spec.SACK:
        fields["payload"] = rng.randbytes(rng.choice([8, 128]))
    elif fields["transport.opcode"] == spec.ACK:
        fields["transport.response.status"] = rng.randrange(8)
    elif rng.random() < 0.5:
        fields["transaction.opcode"] = rng.choice(list(spec.EXTENSIONS))
        fields["payload"] = rng.randbytes(rng.choice([0, 1, 16, 72, MTU, 8192]))
    return fields


def guarded(size):
    whole = bytearray(GUARD + size + GUARD)
    return whole, memoryview(whole)[GUARD:-GUARD]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_they_touch_nothing_outside_what_was_lent_or_posted(make_pair, seed):
    rng = random.Random(seed)
    pair = make_pair(
        size=GUARD + LENT + GUARD,
        delays=rng.choice([[300 * NS], [300 * NS, 20 * NS]]),
        faults=f"loss=0.02,reorder=0.1,seed={seed}",
        **rng.choice(list(SCHEMES.values())),
    )
    remote = pair.user.import_segment(pair.segment.grant(offset=GUARD, nbytes=LENT))
    pair.segment.revoke(pair.ticket)
    inbox, target = pair.inbox()
    remote.write(b"")  # so that there are packets to copy from the start
    kinds = [(mode, transport) for mode in RELIABLE_MODES for transport in ("rtp", "ctp")]
    jetties = [pair.jetty(*kind) for kind in (*kinds, ("uno", "utp"))]
    buffers = [pair.memory]

    def fresh(size):
        whole, inner = guarded(size)
        buffers.append(whole)
        return inner

    for _ in range(60):
        jetty, size = rng.choice(jetties), rng.choice([8, 100, MTU, 10_000])
        inbox.post_recv(fresh(size))
        jetty.post_send(target, pattern(size))
        if jetty is not jetties[-1]:
            jetty.post_write(remote, pattern(size), rng.choice([0, LENT - size]))
            jetty.post_read(remote, fresh(size), rng.choice([0, LENT - size]))
            jetty.post_atomic(remote, "add", 0, 1)
        pair.network.run_for(rng.choice([50 * NS, 1 * US, 30 * US]))
        for frame in rng.choices(pair.frames[-8:], k=3):
            pair.inject(USER + HOME - frame.sender, mutated(rng, frame.fields))
    pair.network.run_for(10 * MS)

    for buffer in buffers:
        assert buffer[:GUARD] == buffer[-GUARD:] == bytes(GUARD)
    # Forged packets can leave a channel's two ends at odds, but not the channel that follows it.
    for jetty in jetties:
        jetty.close()
    pair.network.run_for(2 * pair.profile.idle_timeout)
    remote.write(pattern(LENT))
    assert remote.read(LENT) == pattern(LENT)


def test_a_context_that_was_not_asked_for_is_not_taken(make_pair):
    pair = make_pair(delays=[1 * US])
    jetty = pair.jetty("roi")
    for _ in range(3):
        jetty.post_write(pair.remote, b"x", order="ro")
    pair.drop_nth("taack", 0)
    pair.run_until(lambda: pair.sent("taack"))
    pair.inject(USER, pair.sent("taack")[0].fields | {"transaction.grants_context": 1})
    jetty.post_write(pair.remote, b"x", order="ro")
    finish(jetty, 4)


def test_a_packet_beyond_the_reorder_window_is_dropped_silently(pair):
    pair.remote.write(b"x")
    request = pair.frames[0].fields
    pair.frames.clear()
    for distance in (pair.profile.reorder_window, 2**23 - 1):
        pair.inject(HOME, request | {"transport.psn": request["transport.psn"] + 1 + distance})
    pair.network.run_for(1 * MS)
    assert (pair.frames, pair.total("unexpected")) == ([], 2)
