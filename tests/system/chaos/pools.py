"""What the workloads of a pool share: lenders, regions of blocks, and the audit."""

import functools
import time
from contextlib import suppress

from support.live import has_ended
from support.pools import MIB, really_held

import softub
from softub.memory import LeaseExpired, Pool, PoolExhausted, RegionNotFound

from . import blocks, checks, history
from .worker import FAILURES, Failed

BLOCK = 6 << 10
VARIANTS = {"store": ("sqlite", "etcd")}
# Only an audit that is failing waits this long, and only once.
MAX_WAIT, POLL = 20, 0.1

# One handle for a process's life, since a new one would hide an old one that never recovers.
own_pool = functools.cache(Pool)


def lenders():
    return own_pool().describe()["lenders"]


def lender(worker, size="256MiB"):
    """Keeps a lender running, which takes this role's faults. Each has a name of its own."""
    count, pid = 0, None

    def turn(_):
        nonlocal count, pid
        if pid and not has_ended(pid):
            return
        name = f"{worker.name}-{count}"
        with worker.call("lend", lender=name) as results:
            own_pool().lend(size, name)
            if not (found := [each["pid"] for each in lenders() if each["name"] == name]):
                raise Failed(f"{name} is not listed")
            results["pid"] = worker.status.pid = pid = found[0]
        count += 1
        worker.publish(worker.role, name)

    worker.repeat(turn)


LENDERS = dict.fromkeys(("lender-0", "lender-1", "lender-2"), lender)


def await_lenders(worker):
    for role in LENDERS:
        worker.lookup(role)


def operator(worker):
    """Drains one lender after another, once there is a "striped" region."""
    worker.lookup("striped")

    def turn(_):
        running = [each for each in lenders() if each["state"] != "lost"]
        holders = [each["name"] for each in running if each["used"]]
        if not holders or [each["state"] for each in running].count("lending") < len(LENDERS):
            return False
        name = worker.rng.choice(holders)
        # A SIGTERM may have ended that lender, or taken the room that it needs.
        with (
            worker.expecting(softub.InvalidSetting, PoolExhausted),
            worker.call("drain", lender=name),
        ):
            own_pool().drain(name)
            return True
        return False

    worker.repeat(turn)


def give_up_unreported(worker):
    """Force the drain of each dead lender that alone knew what a lost directory had.

    The pool asks for that if all the others were out of touch. Returns those yet to report.
    """
    found = own_pool().describe()
    unreported = found.get("unreported", [])
    for each in found["lenders"]:
        if each["name"] in unreported and each["state"] == "lost" and has_ended(each["pid"]):
            with worker.call("give up", lender=each["name"]):
                own_pool().drain(each["name"], force=True)
    return unreported


class Blocks:
    """A named region: a counter, and blocks that lie across the start of its last MiB."""

    def __init__(self, worker, region, count):
        self._worker, self.region, self.name, self.count = worker, region, region.name, count
        self._first = region.size - MIB - count * BLOCK // 2 + 8

    @classmethod
    def make(cls, worker, size, copies, count):
        name = f"{worker.name}-{worker.value():x}"
        facts = {"copies": copies, "blocks": count, "hasty": bool(worker.plan.deadline)}
        with worker.call("make", region=name, **facts):
            made = cls(worker, own_pool().alloc(size, name, copies=copies), count)
            made.region.write(blocks.filled(0, BLOCK).tobytes() * count, made._first)
        return made

    @classmethod
    def open(cls, worker, name, count):
        """None if the pool says that it has no such region."""
        with worker.call("open", region=name) as results:
            region = None
            with suppress(RegionNotFound):
                region = own_pool().open(name)
            results["found"] = region is not None
        return None if region is None else cls(worker, region, count)

    def write(self, block):
        value = self._worker.value()
        with self._worker.call("write", block=f"{self.name}/{block}", value=value):
            self.region.write(blocks.filled(value, BLOCK), self._first + block * BLOCK)

    def read(self, block):
        with self._worker.call("read", block=f"{self.name}/{block}") as results:
            results["saw"] = blocks.runs(self.region.read(BLOCK, self._first + block * BLOCK))

    def add(self):
        with self._worker.call("add", counter=self.name) as results:
            results["count"] = self.region.fetch_add(0, 1)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.region.close()


class Shared:
    """A region that all users keep open. If it is lost, they go on in another after the faults."""

    def __init__(self, worker, topic, size, copies, count, kind=Blocks):
        self._kind = kind
        self._worker, self._topic, self._shape, self._open = (
            worker,
            topic,
            (size, copies, count),
            None,
        )

    def use(self, action):
        worker = self._worker
        if worker.role == "user-0" and not worker.has_news(self._topic):
            self.replace()
        name = worker.lookup(self._topic)
        try:
            if self._open is None or self._open.name != name:
                self._close()
                self._open = self._kind.open(worker, name, self._shape[-1])
            if self._open is None:
                raise Failed(f"there is no region {name}")
            action(self._open)
        except FAILURES as error:
            if worker.status.healed and self._open is None:
                self.replace()
            elif isinstance(error, LeaseExpired) or worker.rng.random() < 0.3:
                self._close()
            raise

    def replace(self):
        with Blocks.make(self._worker, *self._shape) as made:
            self._worker.publish(self._topic, made.name)

    def _close(self):
        opened, self._open = self._open, None
        if opened:
            opened.region.close()


class Audit:
    """What must come true after the faults, as a new process sees it."""

    def __init__(self, worker, can_drain=True):
        self._worker, self._max_wait = worker, MAX_WAIT
        self._settled = ("lending",) if can_drain else ("lending", "draining")
        self.expect("a lender did not report", lambda: give_up_unreported(worker))
        self.ops = history.read(worker.folder)
        self.owed = checks.owed(self.ops)
        self.expect("a lender that runs is not lending", self._unsettled)

    def expect(self, otherwise, complaint):
        """Wait until `complaint()` gives nothing. `otherwise` is the rule that is broken if not."""
        deadline = time.monotonic() + self._max_wait
        with self._worker.call("audit", otherwise=otherwise) as results:
            while True:
                try:
                    results["complaint"] = complaint()
                except FAILURES as error:
                    results["complaint"] = f"{type(error).__name__}: {error}"
                if not results["complaint"]:
                    return True
                if time.monotonic() > deadline:
                    self._max_wait = 0
                    return False
                time.sleep(POLL)

    def _unsettled(self):
        listed = {each["name"]: each["state"] for each in lenders()}
        running = [op for op in self.ops if hasattr(op, "pid") and not has_ended(op.pid)]
        states = {op.lender: listed.get(op.lender) for op in running}
        return {name: state for name, state in states.items() if state not in self._settled}

    def read_regions(self):
        """Those that must have survived, and those that were deleted."""

        def read(made):
            if (opened := Blocks.open(self._worker, made.region, made.blocks)) is None:
                return f"there is no region {made.region}"
            with opened:
                for block in range(made.blocks):
                    opened.read(block)
                opened.add()

        for made in self.owed:
            self.expect(checks.LOST, functools.partial(read, made))
        for op in self.ops:
            if op.kind == "delete" and op.outcome == history.OK:
                with suppress(*FAILURES):
                    Blocks.open(self._worker, op.region, 0)

    def empty_the_pool(self):
        def left():
            pool = own_pool()
            for region in pool.describe()["regions"]:
                if region["name"]:
                    pool.delete(region["name"])
            found = pool.describe()
            running = [each for each in found["lenders"] if not has_ended(each["pid"])]
            held = {each["name"]: each["used"] or really_held(each["pid"]) for each in running}
            return found["regions"] or {name: size for name, size in held.items() if size}

        self.expect("memory was not returned", left)


def audit(worker):
    audit = Audit(worker)
    audit.read_regions()
    audit.empty_the_pool()


def check(ops):
    for checker in checks.registers, checks.counters, checks.regions, checks.audits:
        yield from checker(ops)
