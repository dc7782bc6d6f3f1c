"""The checker. Each function takes calls in the order of their starts, and yields violations.

A call takes effect between its recorded start and end, if at all. That holds for one that failed or
was cancelled too. One that is in doubt has no end. So a slow machine widens the intervals, and can
hide a violation but not make one.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from itertools import islice, pairwise
from typing import NamedTuple

from .history import FAILED, OK, Op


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
            for run in getattr(read, "saw", ()):
                yield from _explain(read, run, writes, finished)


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
    possible = [
        other.to_bytes(8)
        for other, write in writes.items()
        if write.start < read.end and not _gone(write, read, (first, end, other), finished)
    ]
    return end - first == 1 and all(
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
