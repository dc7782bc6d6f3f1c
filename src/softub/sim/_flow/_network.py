"""A scenario's links as arrays, and the links that channels cross.

Link n of the topology is wire 2n from `a` to `b`, and wire 2n + 1 back.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from softub._base import InvalidScenario
from softub._topology import ENTITY_BITS, MAX_CREDIT
from softub.sim._flow._arrays import Flags, Ints, Reals, fan_out, sums
from softub.sim._flow._tables import Lookup
from softub.sim._scenario import Fault, Scenario

# Routing a few channels at a time keeps the arrays in the cache.
_BATCH = 8192
# Each costs about 100 bytes at the peak.
_MAX_CROSSINGS = 40_000_000


class Senders(NamedTuple):
    """Channels to be routed."""

    source: Ints
    destination: Ints
    # Which of a node's CNAs each end has.
    entity: Ints
    lbf: Ints
    # The port to leave by, or -1 for the table's choice.
    port: Ints
    sprays: Flags
    detours: Flags


class Crossings(NamedTuple):
    """Each is a channel, a wire, and the share of the channel's packets that cross it."""

    channel: Ints
    wire: Ints
    share: Reals


class Network:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        topology = scenario.topology
        count = len(topology.nodes)
        links = np.array([link[:6] for link in topology.links], np.float64).reshape(-1, 6)
        self.node: Ints = links[:, [0, 2]].astype(np.int64).ravel()
        self.port: Ints = links[:, [1, 3]].astype(np.int64).ravel()
        self.far: Ints = links[:, [2, 0]].astype(np.int64).ravel()
        # Rates are bytes per picosecond.
        self.rate: Reals = np.repeat(links[:, 4] / 8e12, 2)
        self.delay: Reals = np.repeat(links[:, 5], 2)
        self.credit = _credit(scenario)
        self.gap = scenario.model.interframe_gap
        self.turns_by_port = scenario.model.turns == "port"
        self.up = np.ones(len(self.node), bool)
        self.allocation = np.full(count, float(topology.settings.allocation_time))
        self.allocation[list(scenario.allocation_times)] = list(scenario.allocation_times.values())

        self.port_counts = np.array([node.ports for node in topology.nodes])
        self._first_port = np.cumsum(self.port_counts) - self.port_counts
        self._wire_at = np.full(self.port_counts.sum(), -1)
        self._wire_at[self._first_port[self.node] + self.port] = np.arange(len(self.node))

        routes = scenario.routes or scenario.computed_routes()
        self._cnas = np.array(routes.numbers) << ENTITY_BITS
        self._salt = _mix(np.array([scenario.seed % (1 << 64)], np.uint64))
        self._lookup = Lookup(routes.tables)

    def stretch(self, wire: Ints, frame: Reals) -> Reals:
        """The time for which a frame holds a wire, over the time of its bytes.

        A gap follows it, and no frame takes less than a round of the allocator.
        """
        pace = self.rate[wire] / frame
        held: Reals = np.maximum(1 + self.gap * pace, self.allocation[self.node[wire]] * pace)
        return held

    def stretches(self, frames: Reals) -> bool:
        """False if `stretch` is 1 for all of these, which is much quicker to tell."""
        one_round = self.allocation.max() * self.rate.max(initial=0)
        return bool(self.gap or (frames < one_round).any())

    def apply(self, faults: list[Fault]) -> None:
        before = self.up.copy()
        for fault in faults:
            wires = [2 * fault.link + side for side in fault.sides]
            if fault.change == "rate":
                self.rate[wires] = fault.value / 8e12
            elif fault.change != "error_rate":
                self.up[wires] = fault.change == "up"
        if self._scenario.routes is None and (self.up != before).any():
            down = set(np.flatnonzero(~self.up[::2]).tolist())
            self._lookup = Lookup(self._scenario.computed_routes(down).tables)

    def capacity(self) -> Reals:
        """A wire's rate, or less where its credit does not cover a round trip."""
        settings = self._scenario.topology.settings
        held: Reals = 2 * self.delay + self.allocation[self.far] + settings.mtu / self.rate
        return np.minimum(self.rate, self.credit / held)

    def count_ways(self, source: Ints, destination: Ints, detours: Flags) -> Ints:
        """The ports by which each source may send."""
        ways = self._lookup.find(source, self._cnas[destination])
        rows, _, _ = self._candidates(source, ways, np.full(len(source), -1), detours)
        return np.bincount(rows, minlength=len(source))

    def steps_up(self, before: Ints, wire: Ints) -> Flags:
        """Whether a packet moves up a virtual lane as it goes from one wire to the next."""
        return self._lookup.steps_up(self.node[wire], self.port[before ^ 1], self.port[wire])

    def route(self, senders: Senders) -> tuple[Crossings, Reals]:
        """Where their packets go, and the share of each one's that arrives."""
        crossings, arrived = [Crossings(self.node[:0], self.node[:0], self.rate[:0])], [np.zeros(0)]
        total = 0
        for first in range(0, len(senders.source), _BATCH):
            some = Senders._make(column[first : first + _BATCH] for column in senders)
            hops, share = self._follow(some)
            crossings += [hop._replace(channel=hop.channel + first) for hop in hops]
            arrived.append(share)
            if (total := total + sum(len(hop.wire) for hop in hops)) > _MAX_CROSSINGS:
                raise InvalidScenario(
                    f"tasks that start together cross links more than {_MAX_CROSSINGS:,} times, "
                    "which is the most in flow mode; use fewer ranks or channels, or more phases"
                )
        columns = map(np.concatenate, zip(*crossings, strict=True))
        return Crossings._make(columns), np.concatenate(arrived)

    def _follow(self, senders: Senders) -> tuple[list[Crossings], Reals]:
        count, wires = len(senders.source), len(self.node)
        source = self._cnas[senders.source] + senders.entity
        target = self._cnas[senders.destination] + senders.entity
        pair = _mix((source << 32 ^ target).astype(np.uint64)) + self._salt

        hops: list[Crossings] = []
        arrived = np.zeros(count)
        channel, wire, detours = self._leave(senders, target, _hash(pair))
        share = np.ones(len(channel))
        # Packets that still travel after this many hops are in a loop.
        for _ in range(2 * len(self._cnas)):
            hops.append(Crossings(channel, wire, share))
            home = self.far[wire] == senders.destination[channel]
            arrived += sums(channel[home], share[home], count)
            if home.all():
                break
            away = np.flatnonzero(~home)
            channel, wire, share, detours = channel[away], wire[away], share[away], detours[away]

            node, sprays = self.far[wire], senders.sprays[channel]
            ways = self._lookup.find(node, target[channel])
            rows, wire, shortest = self._candidates(node, ways, wire ^ 1, detours)
            choices = np.bincount(rows, minlength=len(channel))
            share = share / np.where(sprays, np.maximum(choices, 1), 1)
            if not sprays.all():
                hashed = _hash(pair[channel] + self._cnas[node].astype(np.uint64))
                choice = hashed % np.maximum(choices, 1) + senders.lbf[channel]
                taken = sprays[rows] | (fan_out(choices)[1] == choice[rows] % choices[rows])
                rows, wire, shortest = rows[taken], wire[taken], shortest[taken]

            channel, share, detours = channel[rows], share[rows], detours[rows] & shortest
            keys = (channel * wires + wire) * 2 + detours
            if (keys[1:] <= keys[:-1]).any():
                # Packets that meet on a wire travel on together.
                _, first, merged = np.unique(keys, return_index=True, return_inverse=True)
                channel, wire, detours = channel[first], wire[first], detours[first]
                share = sums(merged, share, len(first))
        return hops, arrived

    def _leave(self, senders: Senders, target: Ints, hashed: Ints) -> tuple[Ints, Ints, Flags]:
        """The channels that have a port, the wire of each, and whether it may still detour."""
        # Neighbouring channels mostly belong to one task, and have the same candidates.
        keys = (senders.source << 32 | target) * 2 + senders.detours
        is_new = np.diff(keys, prepend=-1) != 0
        row, node = np.cumsum(is_new) - 1, senders.source[is_new]
        ways, nowhere = self._lookup.find(node, target[is_new]), np.full(len(node), -1)
        rows, wires, shortest = self._candidates(node, ways, nowhere, senders.detours[is_new])
        choices = np.bincount(rows, minlength=len(node))
        best = np.bincount(rows[shortest], minlength=len(node))

        place = _first_choice(hashed, senders.lbf, best[row], choices[row])
        pinned = np.flatnonzero(senders.port >= 0)
        channel = np.flatnonzero((choices[row] > 0) & (senders.port < 0))
        at = (np.cumsum(choices) - choices)[row[channel]] + place[channel]
        wire, direct = wires[at], shortest[at]
        if len(pinned):
            given = self._wire_at[self._first_port[senders.source[pinned]] + senders.port[pinned]]
            usable = (given >= 0) & self.up[given]
            pinned, given = pinned[usable], given[usable]
            listed = np.isin(row[pinned] << 32 | given, (rows << 32 | wires)[shortest])
            channel, wire = np.append(channel, pinned), np.append(wire, given)
            direct = np.append(direct, listed)
        return channel, wire, senders.detours[channel] & direct

    def _candidates(
        self, node: Ints, ways: Ints, back: Ints, detours: Flags
    ) -> tuple[Ints, Ints, Flags]:
        """For each wire that a packet may take: its row, the wire, and whether it is a shortest."""
        table = self._lookup
        first, shortest, other = table.first[ways], table.shortest[ways], table.other[ways]
        rows, place = fan_out(shortest + other * detours)
        wire = self._wire_at[self._first_port[node][rows] + table.ports[first[rows] + place]]
        usable = (wire >= 0) & self.up[wire] & (wire != back[rows])
        rows, wire, best = rows[usable], wire[usable], (place < shortest[rows])[usable]

        stranded = np.bincount(rows, minlength=len(node)) == 0
        if not stranded.any():
            return rows, wire, best
        more, place = fan_out(table.backup[ways] * stranded)
        ports = table.ports[(first + shortest + other)[more] + place]
        backup = self._wire_at[self._first_port[node][more] + ports]
        usable = (backup >= 0) & self.up[backup]
        onward = usable & (backup != back[more])
        usable &= onward | (np.bincount(more[onward], minlength=len(node)) == 0)[more]
        rows, wire = np.append(rows, more[usable]), np.append(wire, backup[usable])
        order = np.argsort(rows, kind="stable")
        return rows[order], wire[order], np.append(best, np.zeros(usable.sum(), bool))[order]


def _credit(scenario: Scenario) -> float:
    """The bytes that a lane can have on their way to the far end, or waiting there."""
    model, settings = scenario.model, scenario.topology.settings
    if model.pfc or settings.flow_control != "credits":
        return np.inf
    if model.credits:
        return model.credits.initial * model.credits.cell_size
    # Up to an eighth is used and not yet returned.
    return min(settings.buffer * settings.credit_share, MAX_CREDIT) * 7 / 8


def _first_choice(hashed: Ints, lbf: Ints, shortest: Ints, choices: Ints) -> Ints:
    """As Node::egress: a pair's channels take the shortest ways first."""
    turn = lbf % np.maximum(choices, 1)
    among = np.maximum(np.where(turn < shortest, shortest, choices - shortest), 1)
    place: Ints = (hashed % among + turn) % among
    return np.where(turn < shortest, place, shortest + place)


def _mix(states: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The first output of SplitMix64, from which nodes make their flow hash."""
    z: NDArray[np.uint64] = states + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def _hash(states: NDArray[np.uint64]) -> Ints:
    return (_mix(states) >> np.uint64(1)).astype(np.int64)
