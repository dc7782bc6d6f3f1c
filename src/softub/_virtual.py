"""Devices in virtual time: the real protocol on modelled links, repeatable from a seed.

Time passes only while a device waits, or in `run_for`. Use one network from one thread.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from softub import _native
from softub._device import Device

# Times are integer picoseconds.
NS = 1000
US = 1000 * NS
MS = 1000 * US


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
    patience: int = 64 * US


class Network:
    """Nodes and links. Add all the links of a node before opening its device.

    `frame_sizes` replaces the real header sizes with those of a data packet, a TAACK and a TPACK.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        allocation_time: int = 10 * NS,
        frame_sizes: tuple[int, int, int] | None = None,
        instant_setup: bool = False,
        start: int = 0,
    ) -> None:
        self._seed = seed
        self._opened: Counter[int] = Counter()
        self._native = _native.Network(allocation_time, frame_sizes, instant_setup, start)

    @property
    def now(self) -> int:
        """Picoseconds, modulo 2**64."""
        return self._native.now

    def add_host(self) -> int:
        return self._native.add_node(False)

    def add_switch(self) -> int:
        """Add a switch, which reaches the hosts that are linked to it."""
        return self._native.add_node(True)

    def link(
        self, a: int, b: int, *, gbps: float = 400, delay: int = 20 * NS, faults: str = ""
    ) -> None:
        """Join two nodes. `faults` act on what a host sends over the link."""
        self._native.link(a, b, gbps * 1e9, delay, faults)

    def open(self, host: int, profile: Profile | None = None) -> Device:
        """Open a device that has one channel to each peer from each of the host's links."""
        # A successor on the same host must not get its predecessor's EID and channel numbers.
        seed = (self._seed + (self._opened[host] << 32)) % 2**64
        self._opened[host] += 1
        return Device(self._native.open(host, profile or Profile(), seed))

    def tap(self, watcher: Callable[[int, bytes], bool]) -> None:
        """Show `watcher` each frame and the host that sends it. It returns False to drop one."""
        self._watcher = watcher
        self._native.set_tap(watcher)
        weakref.finalize(self, self._native.set_tap, None)

    def inject(self, host: int, frame: bytes) -> None:
        self._native.inject(host, frame)

    def run_for(self, duration: int) -> None:
        self._native.run_for(duration)
