"""Devices in virtual time on hand-wired nodes, speaking as they do on the flat fabric.

There is no fabric manager and no flow control. Time passes only while a device waits, or in
`run_for`.
"""

import dataclasses
import random
import types
import weakref
from collections import defaultdict
from dataclasses import dataclass

from softub import Device
from softub._core import _native, _testing
from softub._topology._model import Link
from softub._topology._settings import Settings
from softub._topology._tables import Table, Ways, cna_of

# Times are integer picoseconds.
NS = 1000
US = 1000 * NS
MS = 1000 * US

_PORTS = 4
_ENTITY = 1


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What the specification leaves open. native/protocol/profile.hpp describes each field."""

    selective: bool = True
    fast_retransmit: bool = True
    reorder_window: int = 1024
    ack_every: int = 16
    ack_delay: int = 2 * US
    congestion_window: bool = True
    first_psn: int | None = None
    aggregate_taacks: bool = True
    timeout: int = 50 * MS
    idle_timeout: int = 1000 * MS
    mtu: int = 4096
    window: int = 1 << 20
    min_rto: int = 64 * US


class Network:
    """Nodes and links. Add all the links of a node before opening its device."""

    def __init__(self, *, seed=0, start=0):
        self._seed = seed
        self._random = random.Random(seed)
        # For each node and each of its ports: the node at the far end, and the faults.
        self._cables = defaultdict(list)
        settings = Settings(mtu=8192, flow_control="none", buffer=1 << 30)
        self._native = _native.Network(settings, seed, start=start)

    @property
    def now(self):
        """Picoseconds, modulo 2**64."""
        return self._native.now

    def add_node(self):
        """Add a host or a switch. It reaches the nodes that it is linked to."""
        node = self._native.add_node(0, _PORTS)
        self._native.set_cna(node, cna_of(node + 1))
        return node

    def link(self, a, b, *, gbps=400, delay=20 * NS, faults=""):
        """Join two nodes. `faults` act on what a host sends over the link."""
        ports = len(self._cables[a]), len(self._cables[b])
        self._native.connect(Link(a, ports[0], b, ports[1], gbps * 1e9, delay), trained=True)
        for near, far in ((a, b), (b, a)):
            self._cables[near].append((far, faults))
            exact = {cna_of(to + 1): Ways((n,)) for n, (to, _) in enumerate(self._cables[near])}
            self._native.set_routes(near, Table({}, exact, None, {}))

    def open(self, host, profile=None):
        """Open a device that has one channel to each peer from each of the host's links."""
        eid = self._random.getrandbits(96)
        self._native.set_entity(host, _ENTITY, eid, 0)
        self.locate(eid, host)
        whole = types.SimpleNamespace(
            **dataclasses.asdict(profile or Profile()),
            faults=[faults for _, faults in self._cables[host]],
        )
        return Device(_testing.open_with_profile(self._native, host, _ENTITY, self._seed, whole))

    def locate(self, eid, host):
        """Have devices look for `eid` on `host`."""
        self._native.set_directory(eid, cna_of(host + 1) + _ENTITY, 0)

    def tap(self, watcher):
        """Show `watcher` each frame and the host that sends it. It returns False to drop one."""
        self._watcher = watcher
        _testing.set_tap(self._native, watcher)
        weakref.finalize(self, _testing.set_tap, self._native, None)

    def inject(self, host, frame):
        _testing.inject_packet(self._native, host, _ENTITY, frame)

    def run_for(self, duration):
        self._native.run_for(duration)
