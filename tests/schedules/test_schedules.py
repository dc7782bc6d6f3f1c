"""Each schedule is executed on arrays."""

import math

import numpy as np
import pytest

from softub._schedules._algorithms import extent, max_transfers, schedule

SHAPES = [(1,), (2,), (3,), (7,), (8,), (13,), (2, 3), (3, 1, 5), (4, 4), (2, 3, 2)]
METHODS = [
    ("ring", False),
    ("halving-doubling", False),
    ("dimensions", False),
    ("dimensions", True),
]


def execute(steps, buffers):
    buffers = buffers.copy()
    for step in steps:
        before = buffers.copy()
        for source, destination, chunks, reduce in step:
            assert source != destination
            assert len(chunks) > 0
            kept = buffers[destination, chunks] if reduce else 0
            buffers[destination, chunks] = kept + before[source, chunks]
    return buffers


@pytest.mark.parametrize(("algorithm", "torus"), METHODS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_collective_leaves_the_right_chunks(shape, algorithm, torus):
    ranks = math.prod(shape)
    given = np.random.default_rng(0).integers(1 << 40, size=(ranks, ranks))

    def result(collective, root=0):
        steps = schedule(collective, algorithm, shape, root=root, torus=torus)
        assert sum(map(len, steps)) <= max_transfers(collective, algorithm, shape)
        return execute(steps, given)

    assert (result("all-reduce") == given.sum(axis=0)).all()
    assert (result("reduce-scatter").diagonal() == given.sum(axis=0)).all()
    assert (result("all-gather") == given.diagonal()).all()
    for root in range(ranks):
        assert (result("broadcast", root) == given[root]).all()
        steps = schedule("broadcast", algorithm, shape, root=root, torus=torus)
        assert all(transfer.destination != root for step in steps for transfer in step)


@pytest.mark.parametrize(("algorithm", "torus"), METHODS)
def test_an_all_reduce_sends_no_more_than_it_must(algorithm, torus):
    sent = np.zeros(16)
    for step in schedule("all-reduce", algorithm, (2, 8), torus=torus):
        for transfer in step:
            sent[transfer.source] += len(transfer.chunks)
    assert (sent == 2 * 15).all()


def test_on_a_torus_only_neighbours_talk():
    steps = schedule("reduce-scatter", "dimensions", (3, 5), torus=True)
    assert [step[0].destination for step in steps] == [1, 1, 1, 1, 5, 5]


@pytest.mark.parametrize("size", [0, 5, 12, 1001])
def test_extents_add_up_to_the_buffer(size):
    chunks = [len(part) for part in np.array_split(np.empty(size), 12)]
    for share in (range(12), range(1, 12, 3), range(4, 12, 8), range(11, 12, 12)):
        assert extent(share, 12, size) == sum(chunks[n] for n in share)


def test_a_wrong_root_or_shape_is_refused():
    with pytest.raises(ValueError, match="root must be from 0 to 3"):
        schedule("broadcast", "ring", (4,), root=4)
    with pytest.raises(ValueError, match="must be 1 or more"):
        schedule("broadcast", "ring", (4, 0))
