"""Two devices on a virtual network, with a tap that records frames and drops chosen ones."""

import dataclasses
import itertools
import mmap
import random

from support import spec_packets as spec
from support.bench import NS, US, Network, Profile

from softub._core import _testing
from softub._core._jetty import Jetty

USER, HOME = 0, 1
MTU = 4096
SEGMENT = 64 << 10
RELIABLE_MODES = ("roi", "rot", "rol")
SCHEMES = {
    "go-back-n-fast": {"selective": False, "fast_retransmit": True},
    "go-back-n-timeout": {"selective": False, "fast_retransmit": False},
    "selective-fast": {"selective": True, "fast_retransmit": True},
    "selective-timeout": {"selective": True, "fast_retransmit": False},
}
# Two links, and so two channels, on which a later packet can overtake an earlier one.
UNEVEN_LINKS = (5 * US, 20 * NS)


def pattern(size, seed=0):
    return random.Random(seed).randbytes(size)


@dataclasses.dataclass
class Frame:
    sender: int
    time: int
    fields: dict
    dropped: bool = False

    def __getitem__(self, name):
        return self.fields[name]

    @property
    def psn(self):
        return self["transport.psn"]

    @property
    def opcode(self):
        return self["transaction.opcode"]

    @property
    def kind(self):
        opcode = self["transport.opcode"]
        if opcode == spec.ACK:
            response = self["transport.response.status"], self["transport.response.info"]
            return {(0, 0): "ack", (5, 2): "ack", (3, 0): "nak"}.get(response, "refusal")
        if opcode == spec.SACK:
            return "sack"
        if self["transport.fake"]:
            return "fake"
        if self.opcode == spec.SEND and self["transaction.target_id"] == 0:
            return {1: "hello", 2: "welcome", 3: "close"}[self["payload"][1]]
        answers = {spec.TAACK: "taack", spec.READ_RESPONSE: "response"}
        return (answers | {spec.ATOMIC_RESPONSE: "response"}).get(self.opcode, "request")


class Pair:
    """A user and a Home that lends `memory`. Other keywords are fields of both Profiles."""

    def __init__(
        self,
        *,
        size=1 << 20,
        delays=(20 * NS,),
        faults="",
        home=None,
        seed=0,
        start=0,
        tapped=True,
        connect=True,
        **profile,
    ):
        self.network = Network(seed=seed, start=start)
        self.network.add_node()
        self.network.add_node()
        for delay in delays:
            self.network.link(USER, HOME, delay=delay, faults=faults)
        self.profile = Profile(**profile)
        self.user = self.network.open(USER, self.profile)
        self.home = self.network.open(HOME, Profile(**profile | (home or {})))
        self.memory = mmap.mmap(-1, size)
        self.segment = self.home.register(self.memory)
        self.ticket = self.segment.grant()
        self.frames = []
        self._rules = []
        if tapped:
            self.network.tap(self._watch)
        if connect:
            self.remote = self.user.import_segment(self.ticket)
            self.frames.clear()

    def close(self):
        self.network.tap(lambda sender, frame: True)
        self.user.close()
        self.home.close()

    def jetty(self, mode="rol", transport=None, depth=4096):
        return Jetty(self.user, depth, mode, transport)

    def inbox(self):
        """A Jetty at the Home, and the user's import of it."""
        jetty = self.home.create_jetty()
        remote = self.user.import_jetty(jetty.grant())
        self.frames.clear()
        return jetty, remote

    def drop(self, rule):
        """From now on, drop each frame for which `rule` is true. It may not call a device."""
        self._rules.append(rule)

    def drop_nth(self, kind, *numbers):
        """Drop the frames of this kind that have these numbers, counting from 0 and from now."""
        seen = itertools.count()
        self.drop(lambda frame: frame.kind == kind and next(seen) in numbers)

    def heal(self):
        self._rules.clear()

    def sent(self, *kinds):
        return [frame for frame in self.frames if frame.kind in kinds]

    def inject(self, host, fields):
        self.network.inject(host, _testing.encode_packet(fields))

    def run_until(self, condition, step=20 * NS, steps=100_000):
        for _ in range(steps):
            if condition():
                return
            self.network.run_for(step)
        raise AssertionError("the condition never held")

    def total(self, counter):
        return self.user.counters()[counter] + self.home.counters()[counter]

    def _watch(self, sender, data):
        frame = Frame(sender, self.network.now, _testing.decode_packet(data))
        frame.dropped = sum(bool(rule(frame)) for rule in self._rules) > 0
        self.frames.append(frame)
        return not frame.dropped


def finish(jetty, count=1):
    """The next completions, which must all be successes."""
    done = jetty.wait(count, timeout=1)
    assert [completion.error for completion in done] == [None] * count
    return done
