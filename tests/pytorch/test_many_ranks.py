"""A large job's saves and its restart, with ranks that are simulated in a few processes.

Each rank goes through torch's planners, and has its own handle on the series. The test takes the
place of torch's collectives. SOFTUB_TEST_RANKS=8192 with `-s` runs the full size, and prints costs.
"""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import wraps

import pytest
from support import keepers, stores
from support.torch_ranks import import_torch

import softub
from softub._coord import Url
from softub.memory import Pool

torch = import_torch()

from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner  # noqa: E402

from softub.torch import Checkpoints  # noqa: E402
from softub.torch._checkpoint import _slots  # noqa: E402

RANKS = int(os.environ.get("SOFTUB_TEST_RANKS", "96"))
HOSTS, THREADS, LENDERS, KEEP = 2, 8, 4, 1
TIMEOUT = 60 + RANKS


def state(rank, step):
    """A shard, and a tensor that all ranks have and one saves."""
    shard = torch.arange(512) * (rank + 1) + step
    return {f"shard{rank}": shard, "shared": torch.full([16], step)}


def counting(pool):
    """From now on, the requests of this process to the kind of store, and the keys they give."""
    counts, kind = Counter(), type(Url.parse(pool._site.store).open("/"))

    def counted(method):
        @wraps(method)
        def call(*arguments):
            found = method(*arguments)
            texts = getattr(found, "texts", found)
            counts.update(requests=1, keys=len(texts) if isinstance(texts, dict) else 1)
            return found

        return call

    for name in "get", "list", "changes", "transact":
        setattr(kind, name, counted(getattr(kind, name)))
    return counts


class Host:
    """Some ranks, of which THREADS run at a time."""

    def __init__(self, name, ranks):
        torch.set_num_threads(1)
        self.name, self.ranks, self.device = name, ranks, softub.open()
        self.pool = Pool(self.device)
        # Rounded up to 1 MiB, the regions of 8,192 ranks would take 16 GiB for each save.
        _slots.footprint = lambda nbytes: nbytes
        self.counts, self.planners = counting(self.pool), {}

    def each(self, method, *arguments):
        with ThreadPoolExecutor(THREADS) as threads:
            run = getattr(self, method)
            return dict(
                zip(
                    self.ranks,
                    threads.map(lambda rank: run(rank, *arguments), self.ranks),
                    strict=True,
                )
            )

    def plan(self, rank, step):
        planner = self.planners[rank] = DefaultSavePlanner()
        planner.set_up_planner(state(rank, step), is_coordinator=False)
        return planner.create_local_plan()

    def write(self, rank, plans):
        """It keeps no region open, since each would hold 640 KiB at each of its lenders."""
        with Checkpoints(self.name, self.pool, keep=KEEP) as series:
            return series.writer().write_data(plans[rank], self.planners[rank]).wait()

    def restart(self, rank, step):
        """With a pool of its own, which knows nothing yet."""
        with Pool(self.device) as pool, Checkpoints(self.name, pool, keep=KEEP) as series:
            assert [(each.id, each.copies) for each in series.list()][-1] == (str(step), 2)
            reader, planner, got = series.reader(), DefaultLoadPlanner(), state(rank, 0)
            # Once for each process, since unpickling it is torch's cost with any reader.
            self.metadata = getattr(self, "metadata", None) or reader.read_metadata()
            planner.set_up_planner(got, self.metadata)
            reader.set_up_storage_reader(self.metadata, False)
            reader.read_data(planner.create_local_plan(), planner).wait()
        torch.testing.assert_close(got, state(rank, step), rtol=0, atol=0)

    def take_counts(self):
        counts = self.counts.copy()
        self.counts.clear()
        return counts


class Coordinator(Host):
    def __init__(self, name):
        super().__init__(name, [0])
        self.series = Checkpoints(name, self.pool, keep=KEEP)

    def begin(self, step, plans):
        self.writer, planner = self.series.writer(step), DefaultSavePlanner()
        planner.set_up_planner(state(0, step), is_coordinator=True)
        plans, self.metadata = planner.create_global_plan(plans)
        return self.writer.prepare_global_plan(plans)

    def finish(self, results):
        self.writer.finish(self.metadata, results)

    def clear(self):
        self.series.clear()


class Job:
    def __init__(self, spawn, name, ranks):
        self.ranks = ranks
        self.coordinator = spawn().make(Coordinator, name)
        self.hosts = [spawn().make(Host, name, range(n, ranks, HOSTS)) for n in range(HOSTS)]
        # By phase, for each rank.
        self.costs = {}

    def run(self):
        for step in range(1, KEEP + 3):
            plans = self.everywhere("plan", step)
            with self.phase(f"save {step}, begin"):
                plans = self.at_coordinator("begin", step, plans)
            with self.phase(f"save {step}, write"):
                results = self.everywhere("write", plans)
            with self.phase(f"save {step}, commit"):
                self.at_coordinator("finish", results)
            if step == 1:
                with self.phase("restart"):
                    self.everywhere("restart", step)
        # The last save has taken over the regions of the first.
        for rank in 0, self.ranks - 1:
            self.at_coordinator("restart", rank, step)
        self.coordinator.take_counts()
        with self.phase("clear"):
            self.at_coordinator("clear")
        return self.costs

    def everywhere(self, method, *arguments):
        for host in self.hosts:
            host.start("each", method, *arguments)
        found = dict(each for host in self.hosts for each in host.process.result(TIMEOUT).items())
        return [found[rank] for rank in range(self.ranks)]

    def at_coordinator(self, method, *arguments):
        self.coordinator.start(method, *arguments)
        return self.coordinator.process.result(TIMEOUT)

    @contextmanager
    def phase(self, name):
        began = time.monotonic()
        yield
        seconds = time.monotonic() - began
        counts = sum((each.take_counts() for each in (self.coordinator, *self.hosts)), Counter())
        requests, keys = counts["requests"] / self.ranks, counts["keys"] / self.ranks
        self.costs[name] = keys
        print(
            f"{self.ranks} ranks, {name}: {seconds:.1f} s; for each rank "
            f"{1e3 * seconds / self.ranks:.1f} ms, {requests:.1f} requests and {keys:.1f} keys",
            flush=True,
        )


@pytest.fixture(params=["sqlite", "etcd"])
def pool(request, tmp_path, monkeypatch):
    with ExitStack() as stack:
        url = stack.enter_context(stores.started(request.param, tmp_path))
        monkeypatch.setenv("SOFTUB_POOL_STORE", url)
        stack.enter_context(keepers.private_keepers())
        pool = stack.enter_context(Pool())
        for number in range(max(LENDERS, RANKS // 1024)):
            pool.lend("1024GiB", f"lender-{number}")
        yield pool


@pytest.mark.slow
@pytest.mark.timeout(10 * TIMEOUT)
def test_what_a_rank_reads_of_the_directory_does_not_grow_with_the_job(pool, spawn):
    small = Job(spawn, "small", 24).run()
    large = Job(spawn, "large", RANKS).run()
    assert pool.describe()["regions"] == []
    # Transactions that collide are tried again, so the counts vary.
    assert not {phase: keys for phase, keys in large.items() if keys > 2 * small[phase] + 4}
