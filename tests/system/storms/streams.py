"""One Jetty's random requests, and a model of the memory that they must leave.

A request that succeeded has happened exactly once, and in order if it asked for that. One that
failed may have happened in part or in whole, but never twice, and needs a fault to excuse it.
"""

import dataclasses
import mmap
from collections.abc import Callable

import numpy as np

import softub

ORDERED = 150_000
CELLS = 64
SIZE = ORDERED + 8 * CELLS
SIZES = (0, 1, 8, 8, 64, 65, 1000, 1000, 4096, 4097, 9000, 20_000, 70_000, 140_000)
# No request carries this byte. It surrounds each ticket's range, and replaces what is taken back.
SECRET = b"\xee"
GUARD = SECRET * 64
DATA = np.random.default_rng(0).integers(0, 128, 400_000, np.uint8).tobytes()


@dataclasses.dataclass
class Request:
    kind: str
    # What it stores in the ordered bytes, and where.
    offset: int = 0
    stores: bytes = b""
    # What it loaded from there, given its completion.
    loaded: Callable | None = None
    out: bytearray | None = None
    # Which cell it adds 1 to.
    cell: int | None = None
    message: bytes | None = None
    forbidden: bool = False
    done: softub.Completion | None = None

    def __repr__(self):
        return f"<{self.kind} at {self.offset}: {self.done and self.done.status}>"


class Stream:
    def __init__(self, rng, user, home, mtu, *, transport="rtp"):
        self.user, self.home, self.transport = user, home, transport
        self._rng, self._mtu = rng, mtu
        # Page-aligned, since how TP bypass cuts a request depends on its address.
        self._memory = mmap.mmap(-1, SIZE + 2 * len(GUARD), mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        self._memory[: len(GUARD)] = self._memory[-len(GUARD) :] = GUARD
        self._segment = home.device.register(self._memory)
        self._ticket = self._segment.grant(offset=len(GUARD), nbytes=SIZE)
        self._inbox = home.device.create_jetty(depth=CELLS)
        self._remote = user.device.import_segment(self._ticket)
        self._counter = user.device.import_segment(home.counter_ticket)
        self._target = user.device.import_jetty(self._inbox.grant())
        self._forgery = user.device.import_segment(self._forged())
        mode = rng.choice(["rol", "roi"] if transport == "bypass" else ["rol", "roi", "rot"])
        level = rng.choice([0, 0, 1, 5])
        self._jetty = user.device.create_jetty(
            depth=CELLS, mode=mode, transport=transport, service_level=level
        )
        self.title = f"{user.name} to {home.name} by {transport}, {mode}, level {level}"

        self.requests = []
        self.excuses = set()
        self._receives, self._received = [], []
        # The memory as it was when the Home took it back, and the buffers when the user left.
        self._last_memory = self._last_buffers = None
        self._home_left = False

    def _forged(self):
        ticket = self._ticket
        if self._rng.random() < 0.5:
            return dataclasses.replace(ticket, token_value=ticket.token_value ^ 1)
        return dataclasses.replace(ticket, address=ticket.address - len(GUARD))

    @property
    def takes_more(self):
        return len(self.requests) < CELLS and self._last_buffers is None

    def post(self):
        makers = [self._write, self._write, self._read, self._read, self._swap, self._add]
        makers += [self._count, self._trespass]
        if self.transport != "bypass":
            makers += [self._reduce] if self._home_left else [self._reduce, self._send]
        request = self._rng.choice(makers)()
        if self._last_memory is not None and request.kind not in ("count", "send"):
            request.forbidden = True
        self.requests.append(request)

    def post_receives(self):
        """Messages wait for these, so until then they meet a receiver that is not ready."""
        if self._home_left:
            return
        wanted = sum(request.kind == "send" for request in self.requests)
        while len(self._receives) < wanted:
            self._receives.append(bytearray(20_000))
            self._inbox.post_recv(self._receives[-1], wr_id=self._receives[-1])

    def collect(self):
        """Take the completions that are there, and return whether that is all of them."""
        if not self._home_left:
            self._received += self._inbox.poll()
        if self._last_buffers is not None:
            return True
        for done in self._jetty.poll():
            waiting = next(n for n, request in enumerate(self.requests) if request.done is None)
            assert done.wr_id == waiting, f"{done} came before request {waiting}"
            self.requests[waiting].done = done
        return all(request.done for request in self.requests)

    def revoke(self):
        if self._last_memory is None:
            self._segment.revoke(self._ticket)
            self._take_back()

    def home_has_closed(self):
        self._home_left = True
        self.excuses.add(softub.PeerLost)
        if self._last_memory is None:
            self._take_back()

    def user_has_closed(self):
        self._last_buffers = self._buffers()

    def _take_back(self):
        self._last_memory = bytes(self._memory)
        self._memory[:] = SECRET * len(self._memory)
        self.excuses.add(softub.AccessDenied)

    def _buffers(self):
        return [bytes(request.out) for request in self.requests if request.out]

    def _range(self, most=ORDERED):
        size = min(most, self._rng.choice(SIZES))
        return self._rng.choice([0, 0, self._rng.randrange(ORDERED - size)]), size

    def _data(self, size):
        start = self._rng.randrange(len(DATA) - size)
        return DATA[start : start + size]

    def _options(self, ordered=True):
        order = "so" if ordered else self._rng.choice(["so", "ro", "no"])
        return {"wr_id": len(self.requests), "order": order}

    def _largest(self):
        # TP bypass moves a few lines at a time, so long requests would take most of a run.
        return 9000 if self.transport == "bypass" else ORDERED

    def _write(self):
        offset, size = self._range(self._largest())
        data = self._data(size)
        self._jetty.post_write(self._remote, data, offset, **self._options())
        return Request("write", offset, data)

    def _read(self):
        offset, size = self._range(self._largest())
        out = bytearray(size)
        self._jetty.post_read(self._remote, out, offset, **self._options())
        return Request("read", offset, loaded=lambda done: out, out=out)

    def _swap(self):
        data = self._data(8)
        value = int.from_bytes(data, "little")
        self._jetty.post_atomic(self._remote, "swap", 0, value, **self._options())
        return Request("swap", 0, data, lambda done: done.value.to_bytes(8, "little"))

    def _add(self):
        cell = len(self.requests)
        self._jetty.post_atomic(self._remote, "add", ORDERED + 8 * cell, 1, **self._options(False))
        return Request("add", cell=cell)

    def _reduce(self):
        cell, one = len(self.requests), np.ones(1, np.uint64)
        options = self._options(False)
        self._jetty.post_write(self._remote, one, ORDERED + 8 * cell, reduce="sum", **options)
        return Request("reduce", cell=cell)

    def _count(self):
        self._jetty.post_atomic(self._counter, "add", 0, 1, **self._options(False))
        return Request("count")

    def _send(self):
        _, size = self._range(20_000 if self.transport == "rtp" else self._mtu)
        message = self._data(size)
        self._jetty.post_send(
            self._target, message, immediate=len(self.requests), **self._options()
        )
        return Request("send", message=message)

    def _trespass(self):
        if self._rng.random() < 1 / 3:
            self._jetty.post_atomic(self._forgery, "add", 0, 1, **self._options(False))
            return Request("trespass", forbidden=True)
        post = self._rng.choice([self._jetty.post_write, self._jetty.post_read])
        out = bytearray(self._rng.choice([1, 8, 64]))
        post(self._forgery, out, **self._options(False))
        return Request("trespass", out=out, forbidden=True)

    def verify(self):
        try:
            memory = self._last_memory or self._memory[:]
            self._verify_outcomes()
            self._verify_isolation(memory)
            self._verify_order(memory[len(GUARD) :][:ORDERED])
            self._verify_once(np.frombuffer(memory, np.uint64, CELLS, len(GUARD) + ORDERED))
            self._verify_messages()
        except AssertionError as failure:
            failure.add_note(f"{self.title}: {list(enumerate(self.requests))}")
            raise

    def _verify_outcomes(self):
        for number, request in enumerate(self.requests):
            if request.done is None:
                assert self._last_buffers is not None, f"request {number} never completed"
            elif request.done.ok:
                # One of no bytes touches no memory.
                empty = request.kind in ("read", "write") and not (request.stores or request.out)
                assert empty or not request.forbidden, f"request {number} was not refused"
            else:
                error = type(request.done.error)
                refused = request.forbidden and error is softub.AccessDenied
                assert refused or error in self.excuses, f"request {number}: {request.done.error}"

    def _verify_isolation(self, memory):
        assert memory[: len(GUARD)] == memory[-len(GUARD) :] == GUARD, "a guard was overwritten"
        if self._last_memory is not None:
            assert self._memory[:] == SECRET * len(memory), "stored after it was taken back"
        buffers = self._buffers()
        assert not any(SECRET in buffer for buffer in buffers), "a read saw what it had no right to"
        assert self._last_buffers in (None, buffers), "a buffer changed after its device closed"

    def _verify_order(self, memory):
        model, doubtful = bytearray(ORDERED), []
        for number, request in enumerate(self.requests):
            if request.forbidden:
                continue
            succeeded = request.done and request.done.ok
            if succeeded and request.loaded and not doubtful:
                seen = request.loaded(request.done)
                assert seen == model[request.offset :][: len(seen)], f"request {number} misread"
            if succeeded and not doubtful:
                model[request.offset : request.offset + len(request.stores)] = request.stores
            elif request.stores:
                doubtful.append(request)

        found = np.frombuffer(memory, np.uint8)
        explained = found == np.frombuffer(model, np.uint8)
        for request in doubtful:
            span = slice(request.offset, request.offset + len(request.stores))
            explained[span] |= found[span] == np.frombuffer(request.stores, np.uint8)
        assert explained.all(), f"no request explains byte {explained.argmin()}"

    def _verify_once(self, cells):
        for number, count in enumerate(cells.tolist()):
            request = self.requests[number] if number < len(self.requests) else None
            if request is None or request.cell is None or request.forbidden:
                allowed = (0,)
            else:
                allowed = (1,) if request.done and request.done.ok else (0, 1)
            assert count in allowed, f"request {number} took effect {count} times"

    def _verify_messages(self):
        arrived = [done for done in self._received if done.ok]
        numbers = [done.immediate for done in arrived]
        assert len(set(numbers)) == len(numbers), f"a message came twice: {numbers}"
        for done in arrived:
            assert done.wr_id[: done.nbytes] == self.requests[done.immediate].message
        sent = [
            n for n, it in enumerate(self.requests) if it.kind == "send" and it.done and it.done.ok
        ]
        came = [number for number in numbers if number in sent]
        # What a Home receives while it closes is never collected.
        assert came == (sent[: len(came)] if self._home_left else sent), f"{numbers} for {sent}"

    def counts(self):
        """What its adds to the Home's shared counter found there, and how many are in doubt."""
        adds = [request.done for request in self.requests if request.kind == "count"]
        found = [done.value for done in adds if done and done.ok]
        return found, len(adds) - len(found)
