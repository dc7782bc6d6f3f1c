"""The choice between plain and streaming stores, on a clock that the test moves."""

from types import SimpleNamespace

import numpy as np

from softub._core import _native
from softub.collectives import _staging


def test_it_follows_the_faster_stores_and_copies_either_way(monkeypatch):
    machine = SimpleNamespace(now=0, plain=1, streamed=0)

    def clock():
        machine.now += machine.plain
        return machine.now

    def stream_copy(out, data):
        machine.now += 1 - machine.plain
        machine.streamed += 1
        _native.stream_copy(out, data)

    monkeypatch.setattr(_staging, "time", SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(_staging, "stream_copy", stream_copy)
    stager, out = _staging.Stager(), np.zeros(140_001, "u1")
    data = np.random.default_rng(0).integers(0, 256, len(out) + 256, "u1")
    for machine.plain, expected in (1, 4), (4, 252), (1.2, 4):
        machine.streamed = 0
        for shift in range(256):
            stager.copy(out[3:], data[shift:][: len(out) - 3])
            stager.end_collective()
            assert np.array_equal(out[3:], data[shift:][: len(out) - 3])
        assert machine.streamed == expected

    machine.streamed = 0
    for _ in range(100):
        stager.copy(out, data[: len(out)])
    # Four trials, and all that come after the first 4 MiB of one collective.
    assert machine.streamed == 4 + 100 - (4 << 20) // len(out)
