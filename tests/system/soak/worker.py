"""A process that is a Home and a user on every kind of fabric, and checks all that it moves."""

import os
import random
import time
from pathlib import Path

import numpy as np

import softub
from softub.memory import Pool

SLOTS = 5
# A killed worker's last packets may arrive after its successor has started, so lives take turns.
AREAS = 4
AREA = 256 << 10
COUNTER = AREA - 8
TIMEOUT = 10
WAYS = ("direct", "wire", "lossy", "keyed", "managed")


class Worker:
    def __init__(self, slot, board, folder, fabric):
        self._slot, self._board, self._folder = slot, board, Path(folder)
        self._life = board.lives[slot]
        self._rng = random.Random(f"{slot} {self._life}")
        self._start = (slot * AREAS + self._life % AREAS) * AREA
        self._devices = {
            "direct": softub.open(timeout=TIMEOUT),
            "wire": softub.open(timeout=TIMEOUT, path="wire"),
            "lossy": softub.open(timeout=TIMEOUT, faults="loss=0.02,reorder=0.05,duplicate=0.02"),
            "keyed": softub.open(timeout=TIMEOUT, path="wire", key=self._folder / "key"),
            "managed": softub.open(timeout=TIMEOUT, fabric=fabric, node=f"host{slot % 4}"),
        }
        self._pool = Pool(self._devices["direct"], lease=TIMEOUT)
        self._segments = {}
        size = SLOTS * AREAS * AREA
        for way, device in self._devices.items():
            self._segments[way] = [device.alloc(size), device.register(bytearray(size))]
            for segment in self._segments[way]:
                np.frombuffer(segment.buffer, np.uint8)[:] = 0
        self._tickets, self._generation = {}, 0
        self._grant_afresh()

    def run(self):
        while True:
            self._board.heartbeats[self._slot] = time.monotonic()
            chance = self._rng.random()
            if chance < 0.02:
                self._grant_afresh()
            elif chance < 0.05:
                self._borrow()
            else:
                self._visit(self._rng.choice([n for n in range(SLOTS) if n != self._slot]))

    def _grant_afresh(self):
        old = self._tickets
        self._tickets = {
            (way, kind): segment.grant()
            for way, segments in self._segments.items()
            for kind, segment in enumerate(segments)
        }
        self._generation += 1
        lines = [f"{self._life} {self._generation}", *map(str, self._tickets.values())]
        (draft := self._folder / f"{self._slot}.draft").write_text("\n".join(lines))
        os.replace(draft, self._folder / str(self._slot))
        for (way, kind), ticket in old.items():
            self._segments[way][kind].revoke(ticket)

    def _card(self, slot):
        return (self._folder / str(slot)).read_text().splitlines()

    def _visit(self, slot):
        if not (self._folder / str(slot)).exists():
            return
        heading, *tickets = self._card(slot)
        life = int(heading.split()[0])
        if self._board.lives[slot] != life:
            return
        choice = self._rng.randrange(len(tickets))
        way = WAYS[choice // 2]
        try:
            with self._devices[way].import_segment(tickets[choice]) as remote:
                step = self._rng.choice([self._copy, self._count, self._pipeline, self._map])
                step(self._devices[way], remote)
            self._board.visits[self._slot] += 1
        except (softub.PeerLost, softub.AccessDenied) as error:
            killed = self._board.lives[slot] != life
            revoked = isinstance(error, softub.AccessDenied) and self._card(slot)[0] != heading
            if not (killed or revoked):
                raise
            self._board.interruptions[self._slot] += 1
            # What was in doubt may still land, so that area cannot be checked for a moment.
            time.sleep(0.02)

    def _data(self, most):
        return self._rng.randbytes(self._rng.choice([1, 8, 1000, 5000, most]))

    def _copy(self, device, remote):
        data = self._data(200_000)
        offset = self._start + self._rng.randrange(COUNTER - len(data))
        remote.write(data, offset)
        assert remote.read(len(data), offset) == data

    def _count(self, device, remote):
        first = remote.fetch_add(self._start + COUNTER, 1)
        found = [remote.fetch_add(self._start + COUNTER, 1) for _ in range(20)]
        assert found == [*range(first + 1, first + 21)]

    def _pipeline(self, device, remote):
        pieces = [self._data(30_000) for _ in range(8)]
        copies = [bytearray(len(piece)) for piece in pieces]
        with device.create_jetty(depth=16, mode=self._rng.choice(["rol", "roi", "rot"])) as jetty:
            for piece, copy in zip(pieces, copies, strict=True):
                jetty.post_write(remote, piece, self._start)
                jetty.post_read(remote, copy, self._start)
            for done in jetty.wait(16, timeout=60):
                if not done.ok:
                    raise done.error
        assert copies == pieces

    def _map(self, device, remote):
        data = self._data(100_000)
        # The Home may go at any moment, and then only pages that are owned give no SIGBUS.
        with remote.map(self._start, AREA) as coherent:
            coherent.prefetch()
            with (
                remote.map(self._start, AREA, kind="explicit") as window,
                window.own("write", 0, len(data)),
            ):
                window.buffer[: len(data)] = data
        assert remote.read(len(data), self._start) == data

    def _borrow(self):
        data = self._data(200_000)
        with self._pool.alloc(2 << 20) as region:
            assert region.read(200_000) == bytes(200_000), "a region came with another's bytes"
            region.write(data)
            assert region.read(len(data)) == data


def work(*arguments):
    Worker(*arguments).run()
