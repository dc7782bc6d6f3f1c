"""Runs that repeat."""

from support.virtual_pair import pattern


def test_one_seed_gives_one_trace(make_pair):
    def trace(seed):
        faults = f"loss=0.05,reorder=0.1,duplicate=0.05,corrupt=0.02,seed={seed}"
        pair = make_pair(seed=seed, faults=faults)
        pair.remote.write(pattern(200_000))
        pair.remote.read(200_000)
        # These come from the system's allocator and its source of secrets.
        unseeded = {"transaction.address": 0, "transaction.token_value": 0}
        return [(frame.time, frame.sender, frame.fields | unseeded) for frame in pair.frames]

    assert trace(1) == trace(1)
    assert trace(1) != trace(2)
