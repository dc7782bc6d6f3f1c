"""Hashed channels that collide, as fluid in the switches' queues.

Max-min rates assume that a slow channel leaves its room to others. Under credit it does not: it
fills the buffer that it shares with them, and they wait too. That depends on what is queued where,
so it is followed in short steps of time by the rules of Node::allocate.
"""

from typing import NamedTuple

import numpy as np

from softub._topology import VIRTUAL_LANES
from softub.sim._flow._arrays import Ints, Reals, fan_out, sums
from softub.sim._flow._channels import Channels, select
from softub.sim._flow._network import Crossings, Network
from softub.sim._flow._tasks import SEGMENT

# A step may fill this part of a buffer.
_STEP = 1 / 4
_FILLING_ROUNDS = 4
# Fewer bytes than this are rounding.
_EPSILON = 1e-3


class Backlog(NamedTuple):
    """By crossing: the payload that waits for the wire, and the rate at which it last left."""

    queued: Reals
    rate: Reals


class Queues:
    """Its rows are the crossings, with each channel's hops in order. Amounts are payload."""

    def __init__(
        self, network: Network, channels: Channels, crossings: Crossings, backlog: Backlog
    ) -> None:
        self._order = order = np.argsort(crossings.channel, kind="stable")
        channel, wire, self._cost = select(crossings, order)
        self._queued, self._rate = select(backlog, order)
        self._channel, self._channel_count = channel, len(channels.stream)
        self._credit = network.credit
        self.longest_step = _STEP * network.credit / network.rate[wire].max()

        hop = fan_out(np.bincount(channel))[1]
        self._first, *self._later = (np.flatnonzero(hop == n) for n in range(hop.max() + 1))
        self._last = np.append(self._first[1:], len(hop)) - 1
        self._routed = channel[self._first]
        self._stream = channels.stream[self._routed]
        self._limit = channels.limit[self._routed]

        climbed = np.cumsum(network.steps_up(np.roll(wire, 1), wire) & (hop > 0))
        layer = climbed - climbed[np.arange(len(hop)) - hop]
        lanes, self._lane = np.unique(wire * VIRTUAL_LANES + layer, return_inverse=True)
        self._wires, self._wire_of = np.unique(lanes // VIRTUAL_LANES, return_inverse=True)

        # Each of a node's own channels has a turn, and so has each source that it relays for.
        rows = np.cumsum(hop == 0) - 1
        source, target = network.node[wire[self._first]][rows], network.far[wire[self._last]][rows]
        whose = np.roll(wire, 1) if network.turns_by_port else source
        whose = np.where(hop == 0, channel * 2, whose * 2 + 1)
        turns, self._turn = np.unique(self._lane << 32 | whose, return_inverse=True)
        self._lane_of = turns >> 32

        # Where each relayed row queues, and where the ack that retraces it would.
        places = np.append(np.where(hop > 0, wire << 32 | source, -1), (wire ^ 1) << 32 | target)
        # A lower bound on each rate, so that a stalled queue does not give an infinite wait.
        self._equal_rate = network.rate[wire] / np.bincount(wire)[wire] / self._cost
        self._place, self._ack_place = np.unique(places, return_inverse=True)[1].reshape(2, -1)

    def ack_waits(self) -> Reals:
        """How long each channel's acks queue behind what their sender has sent the same way."""
        count = 2 * len(self._place)
        rate = sums(self._place, np.maximum(self._rate, self._equal_rate), count)
        waits = sums(self._place, self._queued, count) / (rate + 1e-30)
        return sums(self._channel, waits[self._ack_place], self._channel_count)

    def is_steady(self, rates: Reals, tolerance: float) -> bool:
        """Whether each channel now has its rate on every wire, so that no queue grows."""
        return np.allclose(self._rate, rates[self._channel], rtol=tolerance, atol=0)

    def backlog(self) -> Backlog:
        rows = np.empty_like(self._order)
        rows[self._order] = np.arange(len(rows))
        return Backlog(self._queued[rows], self._rate[rows])

    def run(self, left: Reals, speed: Reals, room: Reals, step: float, steps: int) -> Reals:
        """Each channel's mean rate of arrival over these steps, or until its stream has ended.

        `left` is what each stream has yet to deliver, and `speed` how fast it has been doing so.
        """
        streams, stream = len(left), self._stream
        of_row = np.repeat(stream, self._last - self._first + 1)
        # Time may have gone on since the last run, at the rates that it found.
        queued = sums(of_row, self._queued, streams)
        self._queued *= np.minimum(left / np.maximum(queued, _EPSILON), 1)[of_row]
        unsent = np.maximum(left - queued, 0)

        arrived, busy = np.zeros(len(stream)), np.zeros(streams)
        for _ in range(steps):
            unsent -= self._take_segments(unsent, step)
            delivered = self._step(room[self._wires] * step, step)
            arrived += delivered
            amount = sums(stream, delivered, streams)
            ends = amount >= left - _EPSILON
            busy += np.where(ends, amount / np.maximum(speed, amount / step + 1e-30), step)
            left, speed = left - amount, amount / step
        rates = arrived / np.maximum(busy, 1e-9)[stream]
        return sums(self._routed, rates, self._channel_count)

    def _take_segments(self, unsent: Reals, step: float) -> Reals:
        """A channel that is running out takes its stream's next segment. Returns how much went."""
        first, stream = self._first, self._stream
        # It keeps enough for twice its rate, so that it can speed up.
        short = 2 * step * self._rate[first] + 1 - self._queued[first]
        wanted = SEGMENT * np.ceil(np.maximum(short, 0) / SEGMENT)
        totals = sums(stream, wanted, len(unsent))
        ahead = np.cumsum(wanted) - wanted - (np.cumsum(totals) - totals)[stream]
        self._queued[first] += np.clip(unsent[stream] - ahead, 0, wanted)
        return np.minimum(totals, unsent)

    def _step(self, room: Reals, step: float) -> Reals:
        """Returns what each channel delivers."""
        queued, first, last = self._queued, self._first, self._last
        before = self._rate * step
        wanted = queued + np.roll(before, 1)
        wanted[first] = np.minimum(queued[first], self._limit * step)

        # A lane may send what the far buffer has room for, and what leaves that meanwhile.
        staying = np.roll(queued - before, -1)
        staying[last] = -before[last]
        lanes = len(self._wire_of)
        credit = np.maximum(self._credit - sums(self._lane, staying * self._cost, lanes), 0)

        by_turn = sums(self._turn, wanted * self._cost, len(self._lane_of))
        by_lane = np.minimum(sums(self._lane_of, by_turn, lanes), credit)
        by_lane = _take_turns(self._wire_of, by_lane, room)
        served = _take_turns(self._lane_of, by_turn, by_lane) / (by_turn + 1e-30)
        # Unused capacity goes to data that arrives faster than in the last step.
        spare = (room - sums(self._wire_of, by_lane, len(room)))[self._wire_of]
        spare = np.minimum(spare / np.bincount(self._wire_of)[self._wire_of], credit - by_lane)
        spare = (np.maximum(spare, 0) / np.bincount(self._lane))[self._lane] / self._cost

        moved = wanted * served[self._turn]
        for rows in self._later:
            queued[rows] += moved[rows - 1]
            moved[rows] = np.minimum(moved[rows] + spare[rows], queued[rows])
        queued -= moved
        self._rate = moved / step
        arrived: Reals = moved[last]
        return arrived


def _take_turns(place: Ints, wanted: Reals, room: Reals) -> Reals:
    """Share each place's room equally. What one does not use goes to the others."""
    given = np.zeros(len(place))
    for _ in range(_FILLING_ROUNDS):
        unsatisfied = np.bincount(place, given < wanted, len(room))
        part = (room - sums(place, given, len(room))) / np.maximum(unsatisfied, 1)
        given = np.minimum(given + np.maximum(part, 0)[place], wanted)
    # The small remainder is shared in proportion to unmet demand.
    need = wanted - given
    over = np.maximum(room - sums(place, given, len(room)), 0)
    met = np.minimum(over / (sums(place, need, len(room)) + 1e-30), 1)
    filled: Reals = given + need * met[place]
    return filled
