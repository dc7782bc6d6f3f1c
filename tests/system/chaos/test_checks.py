"""The checker, on histories that are made by hand."""

import math
import os
import signal

import pytest
from system.chaos import blocks, checks, history, plan, run
from system.chaos.history import CANCELLED, FAILED, IN_DOUBT, OK, Op

A, B, C = 0x1111_1111_1111_1111, 0x2222_2222_2222_2222, 0x3333_3333_3333_3333
NEVER, REPLACED, LATE = "never written", "had been replaced", "landed after its failure"


def op(kind, start, end, outcome=OK, **facts):
    outcome = IN_DOUBT if end == math.inf else outcome
    return Op(who="someone", kind=kind, start=start, end=end, outcome=outcome, **facts)


def expect(check, ops, rule):
    """`rule` is a part of the one rule that they break, or None."""
    rules = {violation.rule for violation in check(sorted(ops, key=lambda op: op.start))}
    assert len(rules) == (rule is not None), rules
    assert all(rule in broken for broken in rules), rules


def cases(**histories):
    return pytest.mark.parametrize(("rule", "ops"), histories.values(), ids=histories)


def write(start, end, value, outcome=OK, block="x"):
    return op("write", start, end, outcome, block=block, value=value)


def read(start, end, *values):
    """Each value fills four words."""
    return op(
        "read", start, end, block="x", saw=[(4 * n, 4 * n + 4, v) for n, v in enumerate(values)]
    )


def swap(start, end, old, new):
    return op("swap", start, end, block="x", value=new, saw=[(0, 1, old)])


def word(start, end, value):
    return op("read", start, end, block="x", saw=[(0, 1, value)])


@cases(
    in_turn=(None, [read(0, 1, 0), write(2, 3, A), read(4, 5, A), write(6, 7, B), read(8, 9, B)]),
    during_a_write=(None, [write(0, 1, A), write(2, 9, B), read(3, 4, B, A), read(5, 6, B, B)]),
    racing_writes=(None, [write(0, 3, A), write(1, 2, B), read(4, 5, A, B), read(6, 7, A, B)]),
    slow_read=(None, [write(0, 1, A), read(2, 7, A), write(3, 4, B), read(5, 6, B)]),
    partly_run=(None, [write(0, 1, A, FAILED), read(2, 3, A, 0), read(4, 5, A, 0)]),
    never_run=(None, [write(0, 1, A), write(2, 3, B, FAILED), read(4, 5, A)]),
    killed_writer=(None, [write(0, math.inf, A), write(1, 2, B), read(3, 4, B), read(5, 6, A)]),
    another_block=(None, [write(0, 1, A), write(2, 3, B, block="y"), read(4, 5, A)]),
    torn_word=(None, [write(0, 1, A), write(2, 5, B), word(3, 4, 0x1111_1122_2222_2222)]),
    swaps=(None, [swap(0, 1, 0, A), swap(2, 3, A, B)]),
    invented=(NEVER, [write(0, 1, A), read(2, 3, B)]),
    too_early=(NEVER, [read(0, 1, A), write(2, 3, A)]),
    wrong_block=(NEVER, [write(0, 1, A, block="y"), read(2, 3, A)]),
    torn_late=(NEVER, [write(0, 1, A), write(2, 3, B), word(4, 5, 0x1111_1122_2222_2222)]),
    lost=(REPLACED, [write(0, 1, A), read(2, 3, A, 0)]),
    stale=(REPLACED, [write(0, 1, A), write(2, 3, B), read(4, 5, B, A)]),
    landed_twice=(REPLACED, [write(0, 3, A), write(1, 2, B), read(4, 5, B), read(6, 7, A)]),
    went_back=(REPLACED, [write(0, 1, A), write(2, 9, B), read(3, 4, B), read(5, 6, A)]),
    lost_swap=(REPLACED, [swap(0, 1, 0, A), swap(2, 3, 0, B)]),
    late=(LATE, [write(0, 1, A, FAILED), read(2, 3, 0), read(4, 5, A)]),
    late_half=(LATE, [write(0, 1, A, FAILED), read(2, 3, A, 0), read(4, 5, A, A)]),
    late_on_top=(LATE, [write(0, 1, A, CANCELLED), write(2, 3, B), read(4, 5, A)]),
)
def test_registers(rule, ops):
    expect(checks.registers, ops, rule)


def add(start, end, count=None):
    if count is None:
        return op("add", start, end, FAILED, counter="x")
    return op("add", start, end, counter="x", count=count)


def count(start, end, value):
    return op("read", start, end, counter="x", count=value)


@cases(
    in_turn=(None, [add(0, 1, 0), add(2, 3, 1), count(4, 5, 2)]),
    racing=(None, [add(0, 5, 1), add(1, 2, 0), count(3, 4, 2), count(6, 7, 2)]),
    failed_and_run=(None, [add(0, 1), count(2, 3, 1), add(4, 5), count(6, 7, 1)]),
    killed=(None, [add(0, math.inf), count(1, 2, 0), count(3, 4, 1)]),
    same=("the same count", [add(0, 2, 0), add(1, 3, 0)]),
    lost=("was lost", [add(0, 1, 0), count(2, 3, 0)]),
    twice=("ran twice", [add(0, 1, 0), count(2, 3, 2)]),
    late=("after its failure", [add(0, 1), count(2, 3, 0), count(4, 5, 1)]),
)
def test_counters(rule, ops):
    expect(checks.counters, ops, rule)


def acquire(start, end, fence):
    return op("acquire", start, end, lock="x", fence=fence)


def update(start, end, fence, parent, value, outcome=OK):
    return op("update", start, end, outcome, lock="x", fence=fence, parent=parent, value=value)


def head(start, end, value):
    return op("read", start, end, lock="x", head=value)


EVICTED = [update(0, 5, 1, 0, A, FAILED), update(1, 2, 2, 0, B)]


@cases(
    chain=(None, [update(0, 1, 1, 0, A), update(2, 3, 2, A, B), head(4, 5, B)]),
    died_holding=(None, [update(0, 1, 1, 0, A), update(2, math.inf, 2, A, B), head(3, 4, B)]),
    refused=(None, [*EVICTED, head(6, 7, B), update(8, 9, 3, B, C)]),
    queued_long=(None, [acquire(0, 5, 2), acquire(1, 2, 1), acquire(6, 7, 3)]),
    overwritten=("was undone", [*EVICTED, head(6, 7, A)]),
    built_upon=("was undone", [*EVICTED, update(8, 9, 3, A, C)]),
    two_holders=("was undone", [update(0, 2, 1, 0, A), update(1, 3, 2, 0, B)]),
    invented=(NEVER, [head(0, 1, A)]),
    fell=("did not rise", [acquire(0, 1, 2), acquire(2, 3, 1)]),
    shared=("did not rise", [acquire(0, 2, 1), acquire(1, 3, 1)]),
)
def test_locks(rule, ops):
    expect(checks.locks, ops, rule)


def reduce(start, end, rank, result, outcome=OK):
    return op("collective", start, end, outcome, round=0, rank=rank, value=rank + 1, result=result)


@cases(
    exact=(None, [reduce(0, 2, 0, 3), reduce(1, 3, 1, 3)]),
    raised=(None, [reduce(0, 2, 0, 3), reduce(1, 3, 1, None, FAILED)]),
    wrong=("wrong result", [reduce(0, 2, 0, 3), reduce(1, 3, 1, 2)]),
    alone=("before every rank", [reduce(0, 1, 0, 3), reduce(2, 3, 1, 3)]),
)
def test_rounds(rule, ops):
    expect(lambda ops: checks.rounds(ops, 2, lambda _, values: sum(values)), ops, rule)


def hit(start, end, key, *values):
    return op("get", start, end, hits=[(key, read(start, end, *values).saw)])


PUT = op("put", 2, 3, keys=["a", "b"], values=[A, B])


@cases(
    right=(None, [PUT, hit(4, 5, "a", A), op("get", 6, 7, hits=[])]),
    another_key=("not the bytes", [PUT, hit(4, 5, "a", B)]),
    mixed=("not the bytes", [PUT, hit(4, 5, "a", A, B)]),
    too_early=("not the bytes", [PUT, hit(0, 1, "a", A)]),
)
def test_caches(rule, ops):
    expect(checks.caches, ops, rule)


def make(start, end, copies=1, hasty=False):
    return op("make", start, end, region="x", copies=copies, hasty=hasty)


def opened(start, end, found):
    return op("open", start, end, region="x", found=found)


def delete(start, end, outcome=OK):
    return op("delete", start, end, outcome, region="x")


def kill(start, role="lender-0", how="kill"):
    return op(how, start, start + 0.5, role=role)


@cases(
    in_turn=(None, [make(0, 1), opened(2, 3, True), delete(4, 5), opened(6, 7, False)]),
    during_a_delete=(None, [make(0, 1), delete(2, 7), opened(3, 4, False), opened(5, 6, True)]),
    failed_delete=(None, [make(0, 1), delete(2, 3, FAILED), opened(4, 5, True)]),
    lender_died=(None, [make(0, 1), kill(2), opened(3, 4, False)]),
    vanished=("was lost", [make(0, 1), kill(2, "user-0"), opened(3, 4, False)]),
    came_back=("came back", [make(0, 1), delete(2, 3), op("restore", 4, 5), opened(6, 7, True)]),
    dirty=("not zeros", [op("borrow", 0, 1, dirty=True)]),
)
def test_regions(rule, ops):
    expect(checks.regions, ops, rule)


def bus_error(start, *said):
    return op(history.BUS_ERROR, start, start, said=said)


def poison(start):
    return Op(who="user-0.0", kind="probe", start=start, end=start + 1, outcome=history.REFUSED)


@cases(
    after_a_kill=(None, [kill(0), bus_error(1, "softub: gone"), poison(2)]),
    user_terminated=(None, [kill(0, "user-1", "terminate"), poison(1)]),
    given_up=(None, [make(0, 1, hasty=True), bus_error(2, "softub: silent")]),
    before_the_kill=("no process was", [poison(0), kill(2)]),
    lender_terminated=("no process was", [kill(0, how="terminate"), bus_error(1, "softub: gone")]),
    unexplained=("no explanation", [kill(0), bus_error(1)]),
)
def test_losses(rule, ops):
    expect(checks.losses, ops, rule)


@pytest.mark.parametrize(
    ("is_owed", "ops"),
    [
        (True, [make(0, 1), op("wipe", 2, 3), kill(4, "user-0"), kill(5, how="terminate")]),
        (True, [kill(0), make(1, 2)]),
        (True, [make(0, 1, copies=2), kill(2)]),
        (False, [make(0, 1), kill(2)]),
        (False, [make(0, 1, copies=2), kill(2), kill(3, "lender-1")]),
        (False, [make(0, 1, copies=2, hasty=True), kill(2)]),
        (False, [make(0, 1, copies=2), kill(2), op("give up", 3, 4)]),
        (False, [make(0, 1), delete(2, 3, FAILED)]),
    ],
)
def test_a_region_is_owed_while_a_copy_must_have_survived(is_owed, ops):
    assert bool(checks.owed(ops)) == is_owed


def save(start, end, value, outcome=OK):
    return op("save", start, end, outcome, region="x", value=value)


def resume(start, end, *values):
    return op("resume", start, end, region="x", loaded=read(start, end, *values).saw)


@cases(
    in_turn=(None, [resume(0, 1, 0), save(2, 3, A), save(4, 5, B), resume(6, 7, B)]),
    cut_short=(None, [save(0, 1, A), save(2, math.inf, B), resume(3, 4, A)]),
    committed=(None, [save(0, 1, A), save(2, 3, B, FAILED), resume(4, 5, B)]),
    raised=(None, [save(0, 1, A), op("resume", 2, 3, FAILED, region="x")]),
    chosen=(None, [save(0, 1, A), save(2, 3, B), op("give up", 4, 5), resume(6, 7, A)]),
    older=("an older save", [save(0, 1, A), save(2, 3, B), resume(4, 5, A)]),
    from_nothing=("an older save", [save(0, 1, A), resume(2, 3, 0)]),
    mixed=("no save had", [save(0, 1, A), save(2, 3, B), resume(4, 5, B, A)]),
)
def test_restarts(rule, ops):
    expect(checks.restarts, ops, rule)


def judged(fault, ops, deadline=None, outcome=OK):
    made = plan.Plan("devices", 0, {}, False, {}, deadline, [plan.Fault(fault, 2, 1)])
    report = run.judge(made, op("run", 0, 9, outcome, error="hung"), [op(fault, 2, 3)], ops)
    return [violation.rule for violation in report.violations]


def test_an_error_needs_a_kill_or_a_short_deadline():
    ops = [write(0, 1, A), op("write", 2, 3, FAILED, block="x", value=B, error="PeerLost")]
    assert judged("pause", ops) == ["a call failed although no fault outlasted a deadline"]
    assert judged("kill", ops) == judged("pause", ops, plan.TIMEOUTS[0]) == []
    assert judged("pause", [write(0, 1, A), write(2, 3, B, CANCELLED)]) == []


def test_a_run_that_is_idle_or_hangs_fails():
    assert judged("pause", []) == judged("pause", [write(0, 1, A)]) == ["the run exercised nothing"]
    assert judged("pause", [], outcome=FAILED) == ["a process crashed or did not recover"]


def test_a_block_tells_its_writes_apart_and_shows_a_misplaced_word():
    block = blocks.filled(A, 64)
    block[2:5] = blocks.filled(B, 64)[2:5]
    assert blocks.runs(block) == [(0, 2, A), (2, 5, B), (5, 8, A)]
    assert A not in [value for _, _, value in blocks.runs(blocks.filled(A, 64)[1:])]


def test_a_journal_outlasts_a_kill(tmp_path):
    if (pid := os.fork()) == 0:
        journal = history.Journal(tmp_path, "victim")
        journal.end(journal.begin("read", block=1), saw=[])
        journal.begin("write", value=A)
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(pid, 0)
    with (tmp_path / "victim.jsonl").open("a") as file:
        file.write('{"cut sh')

    done, doubted = history.read(tmp_path)
    assert (done.outcome, done.block, done.saw) == (OK, 1, [])
    assert (doubted.outcome, doubted.value, doubted.end) == (IN_DOUBT, A, math.inf)
    assert done.start <= done.end <= doubted.start
    assert history.under_way(tmp_path, "victim") == "write"
    assert history.under_way(tmp_path, "victim", seconds=1e6) is None


def test_a_seed_gives_one_plan_and_seeds_cover_the_faults():
    plans = [plan.draw(seed) for seed in range(100)]
    assert plans == [plan.draw(seed) for seed in range(100)]
    kinds = {fault.kind for each in plans for fault in each.faults}
    assert kinds == {"pause", "kill", "terminate", *plan.NETWORK_FAULTS, *plan.DIRECTORY_FAULTS}
    assert len({(each.keyed, each.gentle) for each in plans}) == 4
