"""Random work for one Jetty, with a model of what it must do."""

import mmap

from support.virtual_pair import RELIABLE_MODES

from softub import AccessDenied
from softub._core._jetty import Jetty

# The start of a program's memory is shared by its SO requests. Each other request has bytes of its
# own beyond that, so the model needs no guess about their order.
ORDERED = 150_000
STEPS = 30
SIZES = (0, 1, 8, 64, 65, 1000, 4096, 4097, 20_000, 65_536, 70_000, 140_000)


class Program:
    def __init__(self, rng, user, home, counter):
        self._rng = rng
        self._memory = mmap.mmap(-1, ORDERED + STEPS * max(SIZES))
        self._model = bytearray(ORDERED)
        segment = home.register(self._memory)
        self._remote = user.import_segment(segment.grant())
        ticket = segment.grant()
        self._revoked = user.import_segment(ticket)
        segment.revoke(ticket)
        self._counter = user.import_segment(counter)
        self._inbox = home.create_jetty()
        self._target = user.import_jetty(self._inbox.grant())
        self._jetty = Jetty(user, 2 * STEPS, rng.choice(RELIABLE_MODES))
        # A check for each request's completion, and what each message must bring.
        self._checks = []
        self._messages = []
        self._receives = []
        self.counted = []

    def post(self):
        steps = [self._write, self._read, self._swap, self._send, self._count, self._denied]
        steps += [self._write_immediate, self._relaxed_write, self._fenced_overwrite]
        self._rng.choice(steps)()

    def post_receive(self):
        """Post the next receive that a message needs. False if there is none."""
        if len(self._receives) == len(self._messages):
            return False
        self._receives.append(bytearray(len(self._messages[len(self._receives)][0])))
        self._inbox.post_recv(self._receives[-1])
        return True

    def verify(self):
        completions = self._jetty.wait(len(self._checks), timeout=1)
        for index, (check, done) in enumerate(zip(self._checks, completions, strict=True)):
            assert check(done), f"request {index} of {self._jetty}: {done}"
        immediates = [done.immediate for done in self._inbox.poll()]
        assert list(zip(self._receives, immediates, strict=True)) == self._messages
        self.verify_memory()

    def verify_memory(self):
        assert self._memory[: len(self._model)] == self._model

    def _expect(self, check=lambda done: True):
        self._checks.append(lambda done: done.ok and check(done))

    def _data(self, most=None):
        sizes = [size for size in SIZES if most is None or size <= most]
        return self._rng.randbytes(self._rng.choice(sizes))

    def _write(self, **form):
        data = self._data()
        offset = self._rng.choice([0, self._rng.randrange(ORDERED - len(data))])
        self._jetty.post_write(self._remote, data, offset, **form)
        self._model[offset : offset + len(data)] = data
        self._expect()

    def _write_immediate(self):
        self._write(immediate=(self._target, len(self._messages)))
        self._messages.append((b"", len(self._messages)))

    def _read(self, offset=0, size=None, order="so"):
        size = self._rng.choice(SIZES) if size is None else size
        out, expected = bytearray(size), self._model[offset : offset + size]
        self._jetty.post_read(self._remote, out, offset, order=order)
        self._expect(lambda done: out == expected)

    def _swap(self):
        old, new = int.from_bytes(self._model[:8], "little"), self._rng.getrandbits(64)
        self._jetty.post_atomic(self._remote, "swap", 0, new)
        self._model[:8] = new.to_bytes(8, "little")
        self._expect(lambda done: done.value == old)

    def _send(self):
        message = self._data(65_536), self._rng.choice([None, len(self._messages)])
        self._jetty.post_send(self._target, message[0], immediate=message[1])
        self._messages.append(message)
        self._expect()

    def _count(self):
        self._jetty.post_atomic(self._counter, "add", 0, 1, order=self._any_order())
        self._expect(lambda done: self.counted.append(done.value) is None)

    def _denied(self):
        post = self._rng.choice([self._jetty.post_write, self._jetty.post_read])
        post(self._revoked, bytearray(b"!" + self._data()), order=self._any_order())
        self._checks.append(lambda done: isinstance(done.error, AccessDenied))

    def _relaxed_write(self):
        data, offset = self._data(), len(self._model)
        self._jetty.post_write(self._remote, data, offset, order="ro")
        self._model += data
        self._expect()
        self._read(offset, len(data))

    def _fenced_overwrite(self):
        data, offset = self._data(), len(self._model)
        self._model += bytes(len(data))
        self._read(offset, len(data), order="no")
        self._jetty.post_write(self._remote, data, offset, order="no", fence=True)
        self._model[offset:] = data
        self._expect()

    def _any_order(self):
        return self._rng.choice(["no", "ro", "so"])
