"""Users of locks, barriers and shared windows: in other processes, or in turns in virtual time."""

import ctypes
import random
import threading
import time
from functools import cached_property

import numpy as np

import softub
from softub.memory import Barrier, Lock

# Where they keep things in the Home's 1 MiB.
LOCK, BARRIER, TOTAL, MARKS = 1 << 19, (1 << 19) + 4096, 0, 1024


class Contender:
    """To be kept in another process with `Process.make`."""

    def __init__(self, ticket, path, lease=None, key=None, **options):
        self.device = softub.open(path=path, key=key)
        self.remote = self.device.import_segment(ticket)
        self.lock = Lock(self.remote, LOCK, lease=lease)
        self._options = {"lease": lease, **options}

    @cached_property
    def shared(self):
        return self.remote.share(**self._options)

    def count(self, rounds):
        fences = []
        for _ in range(rounds):
            with self.lock as held:
                total = int.from_bytes(self.remote.read(8, TOTAL), "little")
                time.sleep(0)
                self.remote.write((total + 1).to_bytes(8, "little"), TOTAL)
                fences.append((total, held.fence))
        return fences

    def acquire(self):
        self.claim = self.lock.acquire()
        return self.claim.fence

    def request(self):
        self.claim = self.lock.request()

    def wait_for_claim(self):
        return self.claim.wait().fence

    def write(self, data, offset=0):
        self.remote.write(data, offset)

    def close(self):
        self.device.close()

    def keep_the_gil(self, seconds):
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))

    def check(self):
        self.claim.check()

    def release(self):
        self.claim.release()

    def own(self, right, offset, nbytes, fill=None):
        self.claim = self.shared.own(right, offset, nbytes).wait()
        if fill is not None:
            self.claim.buffer[:] = fill * nbytes
        return bytes(self.claim.buffer)

    def transfer(self, rounds, seed):
        """Move amounts between accounts, which several pages hold. Their sum stays 0."""
        rng = random.Random(seed)
        for _ in range(rounds):
            ranges = [("write", 8 * n, 8) for n in rng.sample(range(0, 1500, 250), 2)]
            with self.shared.own_all(ranges) as held:
                for view, amount in zip(held.buffers, (seed, -seed), strict=True):
                    np.frombuffer(view, np.int64)[0] += amount
            with self.shared.own("write", 12_000, 8) as held:
                np.frombuffer(held.buffer, np.int64)[0] += 1
            with self.shared.own("read", 0, 12_000) as held:
                assert np.frombuffer(held.buffer, np.int64).sum() == 0

    def join(self, parties, rank, lease=None):
        self.barrier = Barrier(self.remote, BARRIER, parties=parties, rank=rank, lease=lease)

    def meet(self, rounds, ranks):
        """Nobody may be seen behind a round that has ended, or more than one ahead."""
        for n in range(1, rounds + 1):
            self.remote.write(n.to_bytes(8, "little"), MARKS + 8 * self.barrier.rank)
            self.barrier.wait()
            marks = np.frombuffer(self.remote.read(8 * ranks, MARKS), np.int64)
            assert set(marks) <= {n, n + 1}

    def wait(self):
        return self.barrier.wait()


def interleave(fabric, monkeypatch, seed, programs, before_step=lambda index: None):
    """Run functions of one virtual fabric in turns, changing at each access and each sleep.

    Threads only hold their stacks: one runs at a time, and the seed says which.
    """
    rng = random.Random(seed)
    turns = [threading.Semaphore(0) for _ in programs]
    back = threading.Semaphore(0)
    me = threading.local()
    running, errors = list(range(len(programs))), []

    def pausing(method):
        def call(*args, **kwargs):
            if hasattr(me, "index"):
                back.release()
                turns[me.index].acquire()
            return method(*args, **kwargs)

        return call

    def run(index):
        me.index = index
        turns[index].acquire()
        try:
            programs[index]()
        except BaseException as error:
            errors.append(error)
        running.remove(index)
        back.release()

    for name in ("read", "write", "fetch_add", "compare_swap"):
        monkeypatch.setattr(
            softub.RemoteSegment, name, pausing(getattr(softub.RemoteSegment, name))
        )
    for index in running:
        threading.Thread(target=run, args=(index,), daemon=True).start()
    stalled_until = [0.0] * len(programs)
    while running:
        awake = [index for index in running if stalled_until[index] <= fabric.now]
        if not awake:
            fabric.sleep(min(stalled_until[index] for index in running) - fabric.now + 1e-9)
            continue
        index = rng.choice(awake)
        # Now and then one falls far behind the others.
        if stall := before_step(index) or (rng.random() < 0.05 and rng.uniform(0, 100e-6)):
            stalled_until[index] = fabric.now + stall
            continue
        turns[index].release()
        back.acquire()
    if errors:
        raise errors[0]
