"""A random fabric in virtual time, with random programs and faults, and then calm.

In a mild storm every cut is mended well within the timeout, so RTP must hide it. In a harsh one
cuts outlast the timeout, and requests may fail.
"""

import itertools
import random
from collections import Counter
from contextlib import suppress

import softub
from softub._core import _testing
from softub._topology._loading._load import load_topology
from softub.fabric import Fabric, Store
from softub.sim._backend import VirtualBackend

from .streams import Stream

TIMEOUT = 0.5
SHAPES = (
    "star:hosts=2",
    "star:hosts=3,ports=2",
    "clos:hosts=2,leaves=2,spines=2",
    "clos:hosts=4,leaves=2,spines=2",
    "clos:hosts=3,leaves=3,spines=1,uplinks=2",
    "mesh:3",
    "mesh:2x2",
    "mesh:4,paths=all",
    "torus:5",
)
SETTINGS = {
    "mtu": (1024, 4096, 4096, 8192),
    "balancing": ("flow", "flow", "packet", "adaptive"),
    "channels": (1, 4),
    "congestion": ("none", "none", "dcqcn", "caqm", "ldcp"),
    "scheduler": ("priority", "dwrr"),
    "flow_control": ("credits", "credits", "credits", "shared", "none"),
    "buffer": ("64KiB", "256KiB"),
    "rate": ("100Gbps", "400Gbps"),
    "delay": ("20ns", "20ns", "2us"),
    "error_rate": (0, 0, 0, 1e-6),
    "eid_cache": (1, 1024),
}


class Endpoint:
    """One life of a named device."""

    def __init__(self, fabric, host, name, partition=None):
        self.name = name
        self.device = fabric.open(host, name=name, partition=partition)
        self.counter = bytearray(8)
        self.counter_ticket = self.device.register(self.counter).grant()


class Storm:
    def __init__(self, seed, log=lambda text: None):
        self._rng = rng = random.Random(seed)
        self._log = log
        self.happened = Counter()

        settings = {key: rng.choice(values) for key, values in SETTINGS.items()}
        spec = ",".join([rng.choice(SHAPES), *(f"{k}={v}" for k, v in settings.items())])
        topology = load_topology(f"{spec},timeout={TIMEOUT}s")
        self._harsh = rng.random() < 0.4
        log(f"a {'harsh' if self._harsh else 'mild'} storm on {spec}")
        self._mtu, self._lossless = settings["mtu"], settings["flow_control"] != "none"
        self._nodes = [node.name for node in topology.nodes]
        self._hosts = [node.name for node in topology.nodes if node.kind == "host"]
        self._cables = [(self._nodes[link.a], self._nodes[link.b]) for link in topology.links]

        self._backend = VirtualBackend(topology, seed=seed)
        if rng.random() < 0.5:
            _testing.set_first_psn(self._backend.network, 2**24 - rng.randrange(1, 60))
            self.happened["psn wraps"] += 1
        self._store = Store()
        self._store.lead("the storm", 0)
        self._backend.start_manager(self._store)
        self._fabric = Fabric(topology, self._backend)

        self._endpoints, self._closed, self._streams = {}, [], []
        self._cut, self._unplugged = set(), set()
        self._loss = 0
        self._tap = lambda node, frame: rng.random() >= self._loss
        self._managed = True
        # Whether anything has been lost that only RTP would have sent again.
        self._rough = not self._lossless
        self._timed_out = False

    def run(self):
        """Raises AssertionError if the fabric breaks a promise. Returns what happened."""
        try:
            self._fabric.settle()
            self._rage()
            self._calm()
            self._verify()
        except Exception:
            for node, counters in self._fabric.counters().items():
                self._say(f"{node}: { {k: n for k, n in counters.items() if n and k != 'ports'} }")
            raise
        finally:
            self._fabric.close()
            _testing.set_tap(self._backend.network, None)
        return self.happened

    def _rage(self):
        rng = self._rng
        for name in "abc"[: rng.choice([2, 2, 3])]:
            self._endpoints[name] = Endpoint(self._fabric, rng.choice(self._hosts), name)
        for _ in range(3):
            self._start_stream()
        weights = {
            self._post: 24,
            self._pause: 16,
            self._post_receives: 3,
            self._start_stream: 2,
            self._cut_cable: 3,
            self._unplug: 1,
            self._mend: 3,
            self._lose_packets: 2,
            self._revoke: 1,
            self._restart_device: 1,
            self._stop_or_start_manager: 0.5,
            self._outlast_the_timeout: 1.5 * self._harsh,
        }
        for step in rng.choices(list(weights), list(weights.values()), k=rng.choice([20, 60])):
            step()
            for stream in self._streams:
                stream.collect()
            self._excuse()

    def _calm(self):
        self._say("calm")
        self._loss = 0
        self._mend()
        if not self._managed:
            self._stop_or_start_manager()
        self._post_receives()
        self._finish()
        # Whatever was lost has now had the time to be missed.
        self._fabric.sleep(2 * TIMEOUT)
        self._fabric.settle()
        self._rough, self._timed_out = not self._lossless, False

        storm_tossed, self._streams = self._streams, []
        for user, home in itertools.permutations(self._endpoints.values(), 2):
            self._streams.append(self._connect(user, home, self._transport()))
        self._excuse()
        for _ in range(2 * len(self._streams)):
            self._post()
        self._post_receives()
        self._finish()
        self._streams += storm_tossed
        if self._rng.random() < 0.1:
            self._try_from_another_partition()

        self._fabric.sleep(2 * TIMEOUT)
        sent = self._total("packets_sent")
        self._fabric.sleep(2 * TIMEOUT)
        assert self._total("packets_sent") == sent, "the devices never fall silent"

    def _finish(self):
        """Each request behind one that times out may need a timeout of its own."""
        deadline = self._fabric.now + 100 * TIMEOUT
        pause = 20e-6
        while not all(stream.collect() for stream in self._streams):
            if self._fabric.now > deadline:
                for stream in self._streams:
                    stream.verify()
            self._fabric.sleep(pause)
            pause *= 2

    def _verify(self):
        for stream in self._streams:
            stream.collect()
            stream.verify()
            self.happened.update(it.done.status for it in stream.requests if it.done)
        for home in (*self._endpoints.values(), *self._closed):
            counts = [stream.counts() for stream in self._streams if stream.home is home]
            found = [value for values, _ in counts for value in values]
            total = int.from_bytes(home.counter, "little")
            assert len(set(found)) == len(found), f"two adds on {home.name} found the same: {found}"
            assert max(found, default=-1) < total <= len(found) + sum(n for _, n in counts)
        for name in (
            "retransmits",
            "failovers",
            "duplicates",
            "out_of_order",
            "receiver_not_ready",
        ):
            self.happened[name] += self._total(name)

    def _total(self, counter):
        return sum(each.device.counters()[counter] for each in self._endpoints.values())

    def _say(self, text):
        self._log(f"{self._fabric.now * 1e6:14,.3f} µs  {text}")

    def _fault(self, kind, *details):
        self._say(" ".join([kind, *map(str, details)]))
        self.happened[kind] += 1

    def _excuse(self):
        for stream in self._streams:
            if self._timed_out or (self._rough and stream.transport != "rtp"):
                stream.excuses.add(softub.PeerLost)

    def _transport(self):
        return self._rng.choice(["rtp", "rtp", "rtp", "rtp", "ctp", "bypass"])

    def _connect(self, user, home, transport):
        stream = Stream(self._rng, user, home, self._mtu, transport=transport)
        self._say(f"a stream from {stream.title}")
        return stream

    def _before_blocking(self):
        """Nothing is mended or received while a call blocks."""
        self._post_receives()
        if not self._harsh:
            self._mend()
        elif self._cut or self._unplugged or not self._managed:
            self._timed_out = True

    def _start_stream(self):
        if len(self._endpoints) < 2:
            return
        self._before_blocking()
        user, home = self._rng.sample(list(self._endpoints.values()), 2)
        with suppress(*[softub.PeerLost] * self._timed_out):
            self._streams.append(self._connect(user, home, self._transport()))

    def _post(self):
        if streams := [stream for stream in self._streams if stream.takes_more]:
            stream = self._rng.choice(streams)
            for _ in range(self._rng.choice([1, 2, 5])):
                if stream.takes_more:
                    stream.post()
                    self._say(f"{stream.title}: {len(stream.requests) - 1} {stream.requests[-1]}")

    def _post_receives(self):
        for stream in self._streams:
            stream.post_receives()

    def _pause(self):
        self._fabric.sleep(self._rng.choice([1e-7, 5e-7, 2e-6, 2e-6, 1e-5, 1e-4, 1e-3]))

    def _cut_cable(self):
        self._cut.add(cable := self._rng.choice(self._cables))
        self._fault("cut", *cable)
        self._fabric.link_down(*cable)
        self._rough = True

    def _unplug(self):
        self._unplugged.add(node := self._rng.choice(self._nodes))
        self._fault("unplug", node)
        self._fabric.unplug(node)
        self._rough = True

    def _mend(self):
        if not self._harsh and not self._managed:
            self._stop_or_start_manager()
        if self._cut or self._unplugged:
            self._say("mend")
        for cable in sorted(self._cut):
            self._fabric.link_up(*cable)
        for node in sorted(self._unplugged):
            self._fabric.plug(node)
        self._cut, self._unplugged = set(), set()

    def _lose_packets(self):
        self._loss = self._rng.choice([0, 0.02, 0.1])
        self._fault("loss", self._loss)
        _testing.set_tap(self._backend.network, self._tap if self._loss else None)
        self._rough = True

    def _revoke(self):
        if streams := [it for it in self._streams if it.home in self._endpoints.values()]:
            stream = self._rng.choice(streams)
            self._fault("revoke", stream.title)
            stream.revoke()

    def _restart_device(self):
        name, host = self._rng.choice("abc"), self._rng.choice(self._hosts)
        self._fault("restart", name, "on", host)
        if old := self._endpoints.pop(name, None):
            old.device.close()
            for stream in self._streams:
                if stream.home is old:
                    stream.home_has_closed()
                if stream.user is old:
                    stream.user_has_closed()
            self._closed.append(old)
        self._before_blocking()
        with suppress(*[softub.PathUnavailable, softub.Timeout] * self._timed_out):
            self._endpoints[name] = Endpoint(self._fabric, host, name)

    def _stop_or_start_manager(self):
        self._fault("stop the UBFM" if self._managed else "start the UBFM")
        if self._managed:
            self._backend.stop_manager()
        else:
            self._backend.start_manager(self._store)
        self._managed = not self._managed

    def _outlast_the_timeout(self):
        self._fault("long outage")
        self._before_blocking()
        self._fabric.sleep(self._rng.uniform(0.9, 1.5) * TIMEOUT)

    def _try_from_another_partition(self):
        self._fault("outsider")
        outsider = Endpoint(self._fabric, self._rng.choice(self._hosts), "outsider", "outside")
        for home in self._endpoints.values():
            with suppress(softub.PeerLost):
                outsider.device.import_segment(home.counter_ticket).fetch_add(0, 1 << 32)
                raise AssertionError(f"another partition reached {home.name}")
