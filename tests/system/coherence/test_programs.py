"""C11 programs give one host's results on several, and no node starves."""

import time
from itertools import chain, combinations

import pytest
from support.sharers import PAGE

pytestmark = pytest.mark.slow

ROUNDS = 20
# Variables are all in one page, or each in its own.
STRIDES = 64, PAGE
TURNS = 240
# Where each node stores in `contend`.
IN_ONE_PAGE = [64, 128, 192, 256, 320]
ALL_ACROSS = [PAGE - 4] * 5
ONE_ACROSS = [64, PAGE + 64, PAGE - 4, 128, PAGE + 128]


def each_count_came_once(seen):
    return sorted(chain(*seen)) == list(range(sum(map(len, seen))))


def all_saw_every_round(seen):
    return all(each == list(range(1, ROUNDS + 1)) for each in seen)


def no_two_missed_each_other(seen):
    return all(
        bits[a] >> b & 1 or bits[b] >> a & 1
        for bits in zip(*seen, strict=True)
        for a, b in combinations(range(len(seen)), 2)
    )


CHECKS = {
    "counter": each_count_came_once,
    "ticket_lock": each_count_came_once,
    "ring": all_saw_every_round,
    "message_passing": all_saw_every_round,
    "store_buffering": no_two_missed_each_other,
}


def run_all(cluster, kind):
    for program, is_right in CHECKS.items():
        for stride in STRIDES:
            with cluster.mapping():
                seen = cluster.run(program, rounds=ROUNDS, stride=stride)
                assert None not in seen, (program, stride, seen)
                assert is_right(seen), (program, stride, seen)
                assert {node.kind() for node in cluster.nodes} == {kind}


def test_the_programs_on_one_host(new_cluster):
    run_all(new_cluster("one host"), "shared")


def test_the_programs_across_hosts(cluster, userfaultfd):
    run_all(cluster, "paged")
    assert cluster.dropped() > 0
    with cluster.mapping():
        assert {node.has_userfaultfd() for node in cluster.nodes} == {userfaultfd}


@pytest.mark.parametrize("program", ["spin_lock", "polled_mutex"])
def test_pthread_locks_that_never_sleep_work_across_hosts(new_cluster, program):
    cluster = new_cluster("mixed")
    with cluster.mapping():
        assert each_count_came_once(cluster.run(program, rounds=ROUNDS, stride=PAGE))


def test_every_program_goes_wrong_on_a_window_that_is_not_coherent(new_cluster):
    cluster = new_cluster("three borrowers")
    for program, is_right in CHECKS.items():
        with cluster.mapping(kind="explicit"):
            if program in ("ring", "message_passing"):
                assert None in cluster.run(program, rounds=ROUNDS, timeout=1), program
            else:
                assert not is_right(cluster.run(program, rounds=ROUNDS)), program


def assert_fair(cluster, offsets):
    """Of the `contend` that is running: all have their share of turns, and lose no store."""
    seen = cluster.results()
    assert None not in seen
    turns = [each[0] for each in seen]
    assert min(turns) >= TURNS / 5, (offsets, turns)
    for offset in offsets[: len(seen)]:
        last_stores = {each[1] for each, at in zip(seen, offsets, strict=False) if at == offset}
        assert cluster.nodes[0].load(offset) in last_stores


def test_no_node_starves_under_false_sharing(cluster):
    for offsets in IN_ONE_PAGE, ALL_ACROSS, ONE_ACROSS:
        with cluster.mapping():
            cluster.start("contend", offsets, rounds=TURNS)
            assert_fair(cluster, offsets)


def test_requests_and_stores_to_one_page_do_not_starve_each_other(cluster):
    with cluster.mapping():
        cluster.outsider.start("request", 1024, len(cluster.nodes))
        cluster.start("contend", IN_ONE_PAGE, rounds=TURNS)
        count = cluster.outsider.process.result()
        assert_fair(cluster, IN_ONE_PAGE)
        # Each count is four requests.
        assert 4 * count >= TURNS / 5
        assert [cluster.nodes[0].load(1024 + 8 * word) for word in range(3)] == [count] * 3


def test_a_stopped_node_delays_the_others_and_loses_nothing(cluster):
    """In the mixed cluster, it is the Home."""
    first, *others = cluster.nodes
    alone = {"node": 0, "nodes": 1, "rounds": ROUNDS}
    with cluster.mapping():
        seen = [first.run("counter", **alone)]
        with first.process.stopped():
            for node in others:
                node.start("run", "counter", **alone)
            time.sleep(2)
            for node in others:
                with pytest.raises(AssertionError, match="gave no result"):
                    node.process.result(timeout=0)
        seen.append(first.run("counter", **alone))
        assert each_count_came_once(seen + [node.process.result() for node in others])
