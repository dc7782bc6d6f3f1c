"""What happened in a run: a file of JSON lines for each process, timed by the monotonic clock.

A call has one line for its start and one for its end. Each is one write to the file, so whatever
a process did before it was killed is there.
"""

import json
import math
import os
import time
from types import SimpleNamespace

OK, FAILED, CANCELLED, IN_DOUBT = "ok", "failed", "cancelled", "in doubt"
# It raised an error that no fault is needed to explain.
REFUSED = "refused"
# The kind of the conductor's entry for a role that got SIGBUS.
BUS_ERROR = "bus error"


class Op(SimpleNamespace):
    """One call: `who`, `kind`, `start`, `end`, `outcome`, and whatever its workload recorded.

    A call that never returned is in doubt, and ends at infinity.
    """

    def __str__(self):
        facts = dict(vars(self))
        who, kind, start, end, outcome = map(facts.pop, ("who", "kind", "start", "end", "outcome"))
        return f"{start:.4f} to {end:.4f} {who} {kind} ({outcome}) {facts}"


class Journal:
    def __init__(self, folder, who):
        self._file = os.open(_path(folder, who), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._count = 0

    def begin(self, kind, **facts):
        """Returns the number that `end` takes."""
        self._count += 1
        self._write(facts | {"op": self._count, "kind": kind, "start": time.monotonic()})
        return self._count

    def end(self, number, outcome=OK, **facts):
        self._write(facts | {"op": number, "outcome": outcome, "end": time.monotonic()})

    def _write(self, line):
        os.write(self._file, json.dumps(line).encode() + b"\n")


def read(folder, who="*", *, since=0.0, until=math.inf):
    """The calls as they stood at `until`, in the order of their starts, timed from `since`."""
    ops = []
    for path in folder.glob(_path(folder, who).name):
        begun = {}
        for line in _lines(path):
            number, moment = line.pop("op"), "start" if "start" in line else "end"
            if line[moment] > until:
                break
            line[moment] -= since
            begun.setdefault(number, {"end": math.inf, "outcome": IN_DOUBT}).update(line)
        ops += (Op(who=path.stem, **facts) for facts in begun.values())
    return sorted(ops, key=lambda op: op.start)


def under_way(folder, who, seconds=0):
    """The kind of call that a stopped worker has been in for at least that long, or None."""
    lines = _path(folder, who).read_bytes().split(b"\n")[:-1]
    last = json.loads(lines[-1]) if lines else {}
    return last["kind"] if last.get("start", math.inf) + seconds <= time.monotonic() else None


def _path(folder, who):
    return folder / f"{who}.jsonl"


def _lines(path):
    # A kill can cut the last line short.
    return map(json.loads, path.read_bytes().split(b"\n")[:-1])
