"""The checker. Each function takes calls in the order of their starts, and yields violations.

A call takes effect between its recorded start and end, if at all. That holds for one that failed or
was cancelled too. One that is in doubt has no end. So a slow machine widens the intervals, and can
hide a violation but not make one.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from itertools import chain, islice, pairwise
from typing import NamedTuple

from .blocks import MAX_RUNS
from .history import BUS_ERROR, FAILED, OK, REFUSED, Op
from .plan import DIRECTORY_FAULTS

LOST = "data was lost although a copy survived"
_MAPPERS = ("user", "auditor")


class Violation(NamedTuple):
    rule: str
    evidence: tuple

    def __str__(self):
        return "\n    ".join([self.rule, *(str(each)[:400] for each in self.evidence)])


def violation(rule, *evidence):
    return Violation(rule, evidence)


def grouped(ops, field):
    """Those that have `field`, as a list for each of its values."""
    groups = defaultdict(list)
    for op in ops:
        if hasattr(op, field):
            groups[getattr(op, field)].append(op)
    return groups.values()


def no_errors(ops):
    for op in ops:
        if op.outcome == FAILED:
            yield violation("a call failed although no fault outlasted a deadline", op)


def registers(ops):
    """Each word of a `block` holds the value of the last write, or 0.

    A write has the `value` that it puts in every word. A read `saw` runs of (first word, end,
    value). A swap has both.
    """
    for block in grouped(ops, "block"):
        initial = Op(who="nobody", kind="zeros", start=-math.inf, end=-math.inf, outcome=OK)
        writes = {0: initial} | {op.value: op for op in block if hasattr(op, "value")}
        finished = [op for op in block if op.outcome == OK]
        for read in finished:
            # One is enough, and garbage has hundreds, each of them slow to find.
            runs = getattr(read, "saw", ())
            yield from islice(chain(*(_explain(read, run, writes, finished) for run in runs)), 1)


def _explain(read, run, writes, finished):
    write = writes.get(run[2])
    if write is None or write.start > read.end:
        if not _torn(read, run, writes, finished):
            yield violation("a read saw a value that was never written", read)
    elif witness := _gone(write, read, run, finished):
        if write.outcome == OK:
            yield violation("a read saw a value that had been replaced", write, witness, read)
        else:
            yield violation("a write landed after its failure was reported", write, witness, read)


def _gone(write, read, run, finished):
    """A call between the two which shows that those words held another value."""
    first, end, value = run
    after = bisect_right(finished, write.end, key=lambda op: op.start)
    for op in islice(finished, after, None):
        if op.start > read.start:
            break
        if op.end < read.start and (
            hasattr(op, "value") or any(a < end and first < b and v != value for a, b, v in op.saw)
        ):
            return op
    return None


def _torn(read, run, writes, finished):
    """Whether it is one word, each of whose bytes some write explains: copies are not atomic."""
    first, end, value = run
    if end - first > 1 or len(read.saw) >= MAX_RUNS - 1:
        return False
    possible = [
        other.to_bytes(8)
        for other, write in writes.items()
        if write.start < read.end and not _gone(write, read, (first, end, other), finished)
    ]
    return all(
        any(other[place] == byte for other in possible)
        for place, byte in enumerate(value.to_bytes(8))
    )


def counters(ops):
    """An "add" of 1 to a `counter` runs at most once. It, or a read, gives the `count` before."""
    for counter in grouped(ops, "counter"):
        adds = [op for op in counter if op.kind == "add"]
        done = sorted((op for op in adds if op.outcome == OK), key=lambda op: op.count)
        for one, other in pairwise(done):
            if one.count == other.count:
                yield violation("two adds returned the same count", one, other)

        seen = [Op(who="nobody", kind="zero", start=-math.inf, end=-math.inf, outcome=OK, count=0)]
        for op in (op for op in counter if op.outcome == OK):
            last = next(other for other in reversed(seen) if other.end < op.start)
            possible = [a for a in adds if a.end > last.start and a.start < op.end and a is not op]
            certain = sum(
                a is last or (a.outcome == OK and a.start > last.end and a.end < op.start)
                for a in possible
            )
            if op.count - last.count < certain:
                yield violation("a finished add was lost", last, op)
            elif op.count - last.count > len(possible):
                yield violation("an add ran twice, or after its failure was reported", last, op)
            seen.append(op)


def locks(ops):
    """Updates under a `lock` form one chain, and the `fence` of each "acquire" is the highest yet.

    An "update" replaces its `parent` with its `value` and releases. A read gives the `head`.
    """
    for lock in grouped(ops, "lock"):
        granted = [op for op in lock if op.kind == "acquire" and op.outcome == OK]
        for one, other in pairwise(sorted(granted, key=lambda op: op.fence)):
            if one.fence == other.fence or other.end < one.start:
                yield violation("a fence did not rise", other, one)

        updates = [op for op in lock if op.kind == "update"]
        parents = {op.value: op.parent for op in updates}
        released = sorted((op for op in updates if op.outcome == OK), key=lambda op: op.fence)
        # Each pair is an update, and a call that must have found it in the chain from some value.
        owed = [(earlier, later, later.parent) for earlier, later in pairwise(released)]
        for read in (op for op in lock if hasattr(op, "head")):
            if read.head and read.head not in parents:
                yield violation("a read saw a value that was never written", read)
            elif earlier := next((op for op in reversed(released) if op.end < read.start), None):
                owed.append((earlier, read, read.head))
        for update, op, value in owed:
            while value and value != update.value:
                value = parents.get(value)
            if not value:
                yield violation("an update that was released without error was undone", update, op)


def rounds(ops, size, expected):
    """`size` members make one call in each `round`, and one that returns has the exact `result`.

    `expected(op, values)` gives that from the `value` of each `rank`.
    """
    for calls in grouped(ops, "round"):
        for op in (op for op in calls if op.outcome == OK):
            values = {other.rank: other.value for other in calls if other.start < op.end}
            if len(values) < size:
                yield violation("a call returned before every rank had made it", *calls)
            elif op.result != expected(op, [values[rank] for rank in range(size)]):
                yield violation("a call gave a wrong result", op)


def caches(ops):
    """A "put" has `keys` and as many `values`. A get has `hits`, each a key and what it saw."""
    puts = {
        (key, value): op
        for op in ops
        if op.kind == "put"
        for key, value in zip(op.keys, op.values, strict=True)
    }
    for op in ops:
        for key, runs in getattr(op, "hits", ()):
            put = puts.get((key, runs[0][2]))
            if len(runs) > 1 or put is None or put.start > op.end:
                yield violation("a hit is not the bytes that were put", key, runs, op)


def losses(ops):
    """A window fails, finds poison or gets SIGBUS only after some process was ended or given up.

    An operator's drain is no reason, nor is a lender's SIGTERM. SIGBUS comes with a line.
    """
    is_hasty = any(getattr(op, "hasty", False) for op in ops)
    causes = [
        op.start
        for op in ops
        if op.kind in ("kill", "give up") or (op.kind == "terminate" and op.role.startswith("user"))
    ]
    for op in ops:
        is_loss = op.kind == BUS_ERROR or (op.outcome == REFUSED and op.who.startswith(_MAPPERS))
        if is_loss and not is_hasty and op.end < min(causes, default=math.inf):
            yield violation("memory was lost although no process was", op)
        if op.kind == BUS_ERROR and not "".join(op.said).startswith("softub: "):
            yield violation("a bus error came with no explanation", op)


def audits(ops):
    for op in ops:
        if getattr(op, "complaint", None):
            yield violation(op.otherwise, op)


def owed(ops):
    """For each `region` that must still be whole, the last call that told its `copies`."""
    found = []
    for calls in grouped(ops, "region"):
        made = [op for op in calls if op.outcome == OK and hasattr(op, "copies")]
        if made and not any(op.kind == "delete" for op in calls) and _survives(made[-1], ops):
            found.append(made[-1])
    return found


def _survives(made, ops):
    """Whether fewer lenders were killed than it has copies, and nobody chose to "give up" data.

    In a run that is `hasty`, a silent lender may lose its copy too, and a drain may be given up.
    """
    if any(op.kind == "give up" for op in ops):
        return False
    fatal = ("kill", "terminate") if made.hasty else ("kill",)
    ends = (op for op in ops if op.kind in fatal and getattr(op, "role", "").startswith("lender"))
    begun = min(op.start for op in ops if getattr(op, "region", None) == made.region)
    return sum(op.end > begun for op in ends) < (1 if made.hasty else max(made.copies, 1))


def regions(ops):
    """An "open" has `found` a `region` from its "make" until its "delete", and not afterwards.

    It may miss one after a wipe or a restore, until the lenders have listed it again. Whether they
    do is for the audit to find out. Memory that is borrowed is not `dirty`.
    """
    lost = min((op.start for op in ops if op.kind in DIRECTORY_FAULTS), default=math.inf)
    for calls in grouped(ops, "region"):
        made = next((op for op in calls if op.kind == "make" and op.outcome == OK), None)
        delete = next((op for op in calls if op.kind == "delete"), None)
        until = min(lost, delete.start) if delete else lost
        for op in (op for op in calls if op.kind == "open" and op.outcome == OK):
            if op.found and delete and delete.outcome == OK and delete.end < op.start:
                yield violation("a deleted region came back", delete, op)
            is_due = made and made.end < op.start and op.end < until
            if is_due and not op.found and _survives(made, ops):
                yield violation(LOST, made, op)
    for op in ops:
        if getattr(op, "dirty", False):
            yield violation("a new region was not zeros", op)


def restarts(ops):
    """A "resume" has `loaded` the `value` of the last "save" that returned, or of a later one.

    With no save it has 0. One process at a time uses a series, which is their `region`.
    A "give up" is the choice to do without what a dead lender had.
    """
    given_up = min((op.start for op in ops if op.kind == "give up"), default=math.inf)
    for calls in grouped(ops, "region"):
        last, values, allowed = None, {0}, {0}
        for op in calls:
            if op.kind == "save":
                values.add(op.value)
                allowed.add(op.value)
                if op.outcome == OK:
                    last, allowed = op, {op.value}
            elif op.kind == "resume" and op.outcome == OK:
                value = op.loaded[0][2]
                if len(op.loaded) > 1 or value not in values:
                    yield violation("a restart loaded bytes that no save had", op)
                elif value not in allowed and op.end < given_up:
                    yield violation("a restart silently loaded an older save, or none", last, op)
