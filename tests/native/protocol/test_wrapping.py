"""Sequence numbers and the clock pass their limits."""

import pytest
from support.bench import US
from support.virtual_pair import finish, pattern

from softub import PeerLost

FAULTS = "loss=0.1,reorder=0.2,duplicate=0.1,seed=3"
DATA = pattern(200_000)


def test_psns_wrap_in_mid_recovery(make_pair, scheme):
    pair = make_pair(first_psn=2**24 - 20, faults=FAULTS, **scheme)
    pair.remote.write(DATA)
    assert pair.remote.read(len(DATA)) == DATA
    for kind in ("request", "response"):
        assert {2**24 - 1, 0} <= {frame.psn for frame in pair.sent(kind)}
    assert pair.total("retransmits") > 0


def test_tassns_wrap(make_pair, mode):
    pair = make_pair(tapped=False, delays=[1 * US, 100], faults="loss=0.001,seed=1")
    jetty = pair.jetty(mode)
    batch, batches = 3000, 23
    for number in range(1, batches + 1):
        for _ in range(batch - 1):
            jetty.post_write(pair.remote, number.to_bytes(8, "little"), order="ro")
        jetty.post_atomic(pair.remote, "swap", 0, 0, order="so")
        assert finish(jetty, batch)[-1].value == number
        assert pair.memory[0] == 0
    assert batch * batches > 2**16
    assert pair.total("unexpected") == 0


@pytest.mark.parametrize("before", [0, 1 * US, 20 * US])
def test_the_clock_wraps_without_changing_a_run(make_pair, scheme, before):
    def run(start):
        pair = make_pair(start=start, faults=FAULTS, **scheme)
        pair.remote.write(DATA)
        assert pair.memory[: len(DATA)] == DATA
        pair.drop(lambda frame: True)
        with pytest.raises(PeerLost):
            pair.remote.write(b"x")
        return [((frame.time - start) % 2**64, frame.psn) for frame in pair.frames]

    assert run(2**64 - 1 - before) == run(0) == run(2**63 - before)
