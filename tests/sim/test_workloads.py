from collections import Counter
from typing import get_args

import pytest

from softub import InvalidScenario
from softub._topology._loading._load import load_topology
from softub._topology._loading._mistakes import Mistake, validated
from softub.sim import _flow, _packets
from softub.sim._scenario import Scenario
from softub.sim._workload import Workload, algorithm_of, expand, shape_of
from softub.sim._workload._keys import Kind
from softub.sim._workload._shapes import part_of

STAR = load_topology("star:hosts=8")
US = 10**6


def tasks_of(topology=STAR, seed=0, **keys):
    shape = shape_of(topology)
    hosts = [n for n, node in enumerate(topology.nodes) if node.kind == "host"]
    return expand(validated(Workload, keys), topology, hosts, shape, seed)


def run(tasks, mode=_flow):
    return mode.run(Scenario(name="test", topology=STAR, tasks=tasks))


def bytes_by_label(tasks):
    totals = Counter()
    for task in tasks:
        totals[task.label] += task.size
    return +totals


@pytest.mark.parametrize("kind", get_args(Kind))
def test_every_kind_runs_in_packet_mode_and_repeats_in_turn(kind):
    keys = {"tp": 2, "pp": 2, "gradients": 100} if kind == "training-step" else {}
    tasks = tasks_of(kind=kind, size=1000, repeat=2, priority=3, **keys)
    result = run(tasks, _packets)

    assert [task.id for task in tasks] == list(range(len(tasks)))
    assert {task.priority for task in tasks} == {3}
    once = len(tasks_of(kind=kind, size=1000, **keys))
    assert 0 < max(result.completions[:once]) <= min(result.starts[once:])


def test_a_permutation_follows_its_seed_and_has_no_fixed_point():
    drawn = [tasks_of(kind="permutation", size=1, seed=seed) for seed in (0, 0, *range(1, 20))]
    assert drawn[0] == drawn[1] != drawn[2]
    for tasks in drawn:
        assert sorted(task.destination for task in tasks) == list(range(8))
        assert all(task.source != task.destination for task in tasks)


@pytest.mark.parametrize("op", ["write", "send", "store", "read", "load"])
def test_an_incast_moves_data_to_the_root_whoever_asks(op):
    tasks = tasks_of(kind="incast", size="1KiB", root=2, ranks=4, op=op)
    pairs = [(0, 2), (1, 2), (3, 2)]
    wanted = [pair[::-1] for pair in pairs] if op in ("read", "load") else pairs
    assert [task[1:5] for task in tasks] == [(*pair, 1024, op) for pair in wanted]


@pytest.mark.parametrize(
    ("kind", "buffers"),
    [("all-to-all", 7), ("all-gather", 7), ("reduce-scatter", 7), ("all-reduce", 14)],
)
def test_size_is_the_whole_buffer_of_a_rank(kind, buffers):
    assert sum(task.size for task in tasks_of(kind=kind, size=1003)) == buffers * 1003


def test_experts_answer_what_they_were_sent_once_they_have_computed():
    tasks = tasks_of(kind="moe", size=100, tokens=5, top_k=8, compute="7us")
    result = run(tasks)

    assert bytes_by_label(tasks) == {"dispatch": 8 * 7 * 500, "combine": 8 * 7 * 500}
    timed = list(zip(tasks, result.starts, result.completions, strict=True))
    arrived = max(end for t, _, end in timed if t.label == "dispatch" and t.destination == 3)
    answered = {start for t, start, _ in timed if t.label == "combine" and t.source == 3}
    assert answered == {arrived + 7 * US}


def test_a_kv_transfer_overlaps_the_next_layer():
    tasks = tasks_of(kind="kv-transfer", size=400_001, layers=4, prefill=3, compute="10us")
    result = run(tasks)

    assert bytes_by_label(tasks) == {"kv": 3 * 400_001}
    sends = [n for n, task in enumerate(tasks) if task.label == "kv" and task.source == 1]
    assert {tasks[n].destination for n in sends} == {4}
    assert [result.starts[n] for n in sends] == [10 * US, 20 * US, 30 * US, 40 * US]


def test_a_training_step_moves_what_each_kind_of_parallelism_needs():
    tasks = tasks_of(
        kind="training-step", size=64, gradients=1000, tp=2, pp=2, ep=2, layers=3, microbatches=5
    )
    passes = 2 * 5
    assert bytes_by_label(tasks) == {
        "tp": passes * 3 * 8 * 64,
        "ep dispatch": passes * 3 * 8 * 16,
        "ep combine": passes * 3 * 8 * 16,
        "pp": passes * 4 * 32,
        "dp": 8 * 1000,
    }
    apart = {(task.label, abs(task.source - task.destination)) for task in tasks}
    assert apart == {("tp", 1), ("ep dispatch", 2), ("ep combine", 2), ("dp", 2), ("pp", 4)}


def test_a_pipeline_has_its_bubble():
    tasks = tasks_of(
        kind="training-step", size=1, pp=4, microbatches=6, layers=2, forward="1ms", backward="2ms"
    )
    assert max(run(tasks).completions) == pytest.approx((6 + 3) * 2 * 3000 * US, rel=1e-4)


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        ("mesh:2x3x4", (2, 3, 4)),
        ("torus:5x2,ports=2", (5, 2)),
        ("star:hosts=6", (6,)),
        ("clos:hosts=12,leaves=4,spines=2", (4, 3)),
        ("clos:hosts=13,leaves=4,spines=2", (13,)),
    ],
)
def test_the_shape_follows_the_wiring(spec, shape):
    assert shape_of(load_topology(spec)) == shape


def test_a_group_takes_the_dimensions_that_it_spans():
    assert part_of((4, 4, 8, 8), 1, 256) == (4, 8, 8)
    assert part_of((4, 4, 8, 8), 4, 32) == (2, 8, 2)
    assert part_of((4, 4, 8, 8), 1, 12) == (12,)
    assert part_of((4, 4, 8, 8), 3, 4) == (4,)


@pytest.mark.parametrize("spec", ["mesh:3x4", "torus:5x4"])
def test_a_collective_on_a_grid_uses_only_direct_links(spec):
    topology = load_topology(spec)
    cabled = {frozenset((link.a, link.b)) for link in topology.links}
    tasks = tasks_of(topology, kind="all-reduce", size="1MiB")
    assert {frozenset((task.source, task.destination)) for task in tasks} == cabled


@pytest.mark.parametrize(
    ("size", "spec", "algorithm"),
    [
        ("1GiB", "star:hosts=64", "ring"),
        ("1MiB", "star:hosts=64", "halving-doubling"),
        ("4MiB", "star:hosts=64", "ring"),
        ("4MiB", "star:hosts=64,delay=2us", "halving-doubling"),
        ("1MiB", "mesh:8x8", "dimensions"),
        ("1MiB", "mesh:8", "dimensions"),
        ("1KiB", "torus:8", "halving-doubling"),
    ],
)
def test_the_default_algorithm_follows_size_and_topology(size, spec, algorithm):
    topology = load_topology(spec)
    hosts = [n for n, node in enumerate(topology.nodes) if node.kind == "host"]
    workload = Workload(kind="all-reduce", size=size)
    assert algorithm_of(workload, topology, hosts, shape_of(topology)) == algorithm


def test_the_default_algorithm_keeps_within_the_limit_on_tasks(monkeypatch):
    workload = Workload(kind="all-reduce", size="1TiB")
    assert algorithm_of(workload, STAR, range(8192), (8192,)) == "halving-doubling"

    step = {"kind": "training-step", "size": "1MiB", "tp": 8, "layers": 4}
    direct = tasks_of(load_topology("mesh:8"), **step)
    monkeypatch.setattr("softub.sim._workload._plan.MAX_TASKS", len(direct) - 1)
    fewest = tasks_of(load_topology("mesh:8"), **step, algorithm="halving-doubling")
    assert tasks_of(load_topology("mesh:8"), **step) == fewest


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "all-reduce", "algorithm": "ring"}, "134,201,344 tasks.*halving-doubling"),
        ({"kind": "all-to-all"}, "use fewer ranks"),
        ({"kind": "permutation", "repeat": 1000}, "lower repeat"),
        ({"kind": "moe", "tokens": 4096}, "fewer ranks or tokens"),
        ({"kind": "moe", "tokens": 1 << 20, "ranks": 16}, "fewer and larger tokens"),
        ({"kind": "moe", "top_k": 5, "ranks": 4}, "top_k must be from 1 to the 4 ranks"),
        ({"kind": "training-step", "tp": 8, "layers": 80}, "fewer layers"),
        ({"kind": "training-step", "tp": 3}, "must divide the 8192 ranks"),
        ({"kind": "kv-transfer", "prefill": 8192}, "leave a rank to decode"),
        ({"kind": "incast", "root": 8192}, "root must be a rank from 0 to 8191"),
        ({"kind": "incast", "ranks": 9000}, "needs 9000 ranks"),
    ],
)
def test_what_cannot_be_expanded_is_refused(keys, message):
    with pytest.raises(InvalidScenario, match=message):
        expand(Workload(size=1, **keys), STAR, range(8192), (8192,), 0)


def test_a_key_of_another_kind_is_refused():
    with pytest.raises(Mistake, match="incast has no use for tp"):
        tasks_of(kind="incast", size=1, tp=2)
