"""The streams that are under way, their channels, and what they have put on each wire."""

import numpy as np

from softub._topology import VIRTUAL_LANES
from softub.sim._flow._arrays import Flags, Ints, Reals, maxima, minima, sums
from softub.sim._flow._channels import Channels, append, open_channels, select
from softub.sim._flow._network import Crossings, Network
from softub.sim._flow._queues import Backlog, Queues
from softub.sim._flow._rates import leave_room_for_acks, load, opposite, rates_by_class
from softub.sim._flow._tasks import Streams, Transfers
from softub.sim._result import Traffic
from softub.sim._scenario import Scenario

# Rates are found again, a few times at most, while backpressure would lower one by this factor.
_BLOCKING_ROUNDS = 3
_BLOCKING_MARGIN = 1.05
# Rates are kept for this part of a task's life. The part grows with the work of finding them:
# among many streams, early and late ones cancel out.
_SLACK = 0.03
_MAX_SLACK = 0.2
_SLACK_PER_CROSSING = 1e-6
# Queues are followed for this many steps each time.
_STEPS = 8
_STEADY = 0.01
_MAX_QUEUED_CROSSINGS = 1_000_000


class InFlight:
    def __init__(self, scenario: Scenario, network: Network, transfers: Transfers) -> None:
        self._network, self._transfers = network, transfers
        model, settings = scenario.model, scenario.topology.settings
        self._quanta = None
        if settings.scheduler == "dwrr":
            self._quanta = np.array([*(model.quanta or settings.weights), *[1] * 16], np.float64)
        self._room = network.capacity()
        # Congestion control slows a channel before it fills a buffer.
        self._blocking = network.credit if settings.congestion == "none" else np.inf
        # Whether hashed channels have collided in a way that is not modelled in full.
        self.blocked = False

        ints, reals = np.zeros(0, np.int64), np.zeros(0)
        self.streams = Streams(ints, ints, ints, reals, reals)
        self._channels = Channels(ints, ints, reals, reals, reals, reals, reals)
        self._crossings = Crossings(ints, ints, reals)
        # By stream: the time at which `left` was true, and when it will have sent everything.
        self._since = self._ends = reals
        self._rates = reals
        # Only while hashed channels collide. `_queues` is made again when channels come or go.
        self._backlog: Backlog | None = None
        self._queues: Queues | None = None
        self._added = False
        # The rates are known to hold until the first time, and may be kept until the second.
        self.horizon = (0.0, np.inf)

        wires = len(network.node)
        self._bytes, self._frames, self._last = np.zeros((3, wires))
        self._first = np.full(wires, np.inf)

    @property
    def crossings(self) -> int:
        return len(self._crossings.wire)

    @property
    def slack(self) -> float:
        return min(max(self.crossings * _SLACK_PER_CROSSING, _SLACK), _MAX_SLACK)

    def add(self, streams: Streams, since: Reals) -> None:
        channels, crossings = open_channels(self._network, self._transfers, streams)
        self._save_backlog()
        self._added = True
        if self._backlog:
            self._backlog = append(self._backlog, Backlog(*np.zeros((2, len(crossings.wire)))))
        crossings.channel[:] += len(self._channels.stream)
        channels.stream[:] += len(self.streams.task)
        self.streams = append(self.streams, streams)
        self._channels = append(self._channels, channels)
        self._crossings = append(self._crossings, crossings)
        self._since = np.append(self._since, since)

    def reroute(self) -> None:
        """Follow a change to the network."""
        streams, since = self.streams, self._since
        self._remove(np.ones(len(since), bool))
        self._room = self._network.capacity()
        self.add(streams, since)

    def share(self, now: float, starts: Reals) -> Reals:
        """Set the rates. Returns when each stream would end at them: never, if it has no route.

        `starts` is when each task began.
        """
        self.horizon = (now, np.inf)
        if self._added or not self._backlog or not self.crossings:
            self._share_fairly()
            self._choose_model()
            self._added = False
        if self._backlog:
            self._follow_queues(self._backlog, now, starts[self.streams.task])
        with np.errstate(divide="ignore"):
            self._ends = self._since + self.streams.left / self._speeds()
        return self._ends

    def _speeds(self) -> Reals:
        return sums(self._channels.stream, self._rates, len(self._since))

    def _share_fairly(self) -> None:
        channels, crossings, transfers = self._channels, self._crossings, self._transfers
        task = self.streams.task[channels.stream]
        self._rates = np.zeros(len(task))
        if len(task):
            classes, limit = transfers.level[task], channels.limit
            for _ in range(_BLOCKING_ROUNDS):
                rates = rates_by_class(
                    crossings, channels.weight, limit, self._room, classes, self._quanta
                )
                held = self._held_back(rates, classes)
                if (rates <= held * _BLOCKING_MARGIN).all():
                    break
                limit = np.minimum(channels.limit, held)
            self._rates = leave_room_for_acks(crossings, rates, self._acks(), self._room)

    def _acks(self) -> Reals:
        """By channel, the time that answers hold the way back, over that of its own packets."""
        transfers, egress = self._transfers, self._channels.egress
        task = self.streams.task[self._channels.stream]
        acks = transfers.acks[task]
        # Only loads and stores have answers enough for their rounds to matter.
        rows = np.flatnonzero(
            transfers.memory[task] & (egress >= 0) & np.isfinite(transfers.pacing[task])
        )
        acks[rows] *= self._network.stretch(egress[rows], transfers.answer[task[rows]])
        acks[rows] /= self._network.stretch(egress[rows], transfers.packet[task[rows]])
        return acks

    def _choose_model(self) -> None:
        """Queues are followed from a collision until the fabric is empty, or they cannot be."""
        task = self.streams.task
        sprays = self._transfers.sprays[task]
        if not self.crossings or self._blocking == np.inf or sprays.all():
            self._backlog = self._queues = None
        elif self._backlog or self._collide():
            mixed = sprays.any() or np.ptp(self._transfers.level[task]) > 0
            if mixed or self.crossings > _MAX_QUEUED_CROSSINGS:
                self._backlog, self._queues, self.blocked = None, None, True
            else:
                self._backlog = self._backlog or Backlog(*np.zeros((2, self.crossings)))
                # Packet mode is up to a fifth slower where such tasks have several channels.
                self.blocked |= bool((self._transfers.width[task] > 1).any())

    def _collide(self) -> bool:
        """Whether the hosts' ports would send more than some later wire can take."""
        channels, room = self._channels, self._room
        cost = self._transfers.cost[self.streams.task[channels.stream]]
        turns = np.bincount(channels.egress + 1)[channels.egress + 1]
        offered = np.minimum(room[channels.egress] / cost / turns, channels.limit)
        return bool((load(self._crossings, offered, len(room)) > room * (1 + _STEADY)).any())

    def _follow_queues(self, backlog: Backlog, now: float, starts: Reals) -> None:
        channels, crossings, left = self._channels, self._crossings, self.streams.left
        self._queues = self._queues or Queues(self._network, channels, crossings, backlog)
        speeds = self._speeds()
        to_go = left / np.maximum(speeds, 1e-12)
        span = self.slack * (now - starts + to_go).min()
        step = min(span, self._queues.longest_step)
        steps = min(int(span / step), _STEPS)
        acks = self._rates * self._acks()
        room = self._room - opposite(load(crossings, acks, len(self._room)))
        self._rates = self._queues.run(left, speeds, room, step, steps)
        if self._rates.sum() < _STEADY * min(channels.limit.min(), room.min()):
            # Given routes may make a cycle of credit. Only packet mode can tell if that is fatal.
            self._backlog, self._queues, self.blocked, self._blocking = None, None, True, np.inf
            self._share_fairly()
            return
        if self._queues.is_steady(self._rates, _STEADY):
            span = max(span, to_go.min() / 2)
        elif steps < _STEPS:
            span = steps * step
        self.horizon = (now + steps * step, now + span)

    def _save_backlog(self) -> None:
        if self._queues:
            self._backlog, self._queues = self._queues.backlog(), None

    def advance(self, now: float) -> tuple[Ints, Reals]:
        """Send at those rates. Returns the task of each stream that ends, and when it is acked."""
        channels, streams, count = self._channels, self.streams, len(self._since)
        until = np.maximum(np.minimum(self._ends, now), self._since)
        sent = self._rates * (until - self._since)[channels.stream]
        channels.sent[:] += sent
        streams.left[:] = np.maximum(streams.left - sums(channels.stream, sent, count), 1e-9)
        self._since = until

        if self._backlog:
            # Rounding leaves fractions of a byte that the queues no longer hold.
            self._ends = np.where(streams.left < 0.5, until, self._ends)
        ended = self._ends <= now
        if not ended.any():
            return streams.task[ended], self._ends[ended]
        used = np.flatnonzero(ended[channels.stream] & (channels.sent > 0))
        latency = maxima(channels.stream[used], self._latency(used), count)
        straggling = maxima(channels.stream, channels.straggle, count)[ended]
        speed = self._speeds()[ended]
        acked = (self._ends + latency)[ended] + (0 if self._backlog else straggling / speed)
        self._remove(ended)
        return streams.task[ended], acked

    def traffic(self) -> list[Traffic]:
        used = np.flatnonzero(self._bytes)
        first = np.minimum(self._first, opposite(self._first))
        last = np.maximum(self._last, opposite(self._last))
        columns = (self._bytes, np.ceil(self._frames - 1e-6), first, last)
        rows = np.rint([c[used] for c in (self._network.node, self._network.port, *columns)])
        return [Traffic._make((*row, 0, 0)) for row in sorted(rows.astype(np.int64).T.tolist())]

    def _held_back(self, rates: Reals, classes: Ints) -> Reals:
        """The most rate that backpressure at its first link leaves to each channel.

        Channels that leave by one port and lane take equal turns and share its credit. So one
        that fills the far buffer holds the rest to its own rate.
        """
        channels, streams = self._channels, self.streams
        backlog = (streams.left / streams.width)[channels.stream]
        fills = (backlog > self._blocking) & (rates > 0) & (rates < channels.limit)
        lanes = np.unique(channels.egress * VIRTUAL_LANES + classes, return_inverse=True)[1]
        level, count = rates / channels.weight, len(lanes)
        held: Reals = minima(lanes[fills], level[fills], count)[lanes] * channels.weight
        return held

    def _latency(self, rows: Ints) -> Reals:
        """Of these channels, with the waits that depend on their rates."""
        channels = select(self._channels, rows)
        task = self.streams.task[channels.stream]
        window = self._transfers.first_window[task] * channels.weight
        rates = np.maximum(self._rates[rows], 1e-30)
        if self._queues:
            # A channel may have ended before its stream.
            age = (self._since - self.streams.begun)[channels.stream]
            rates = np.maximum(rates, channels.sent / np.maximum(age, 1))
        # Where data comes the other way, an ack joins the back of the channels' turns.
        crossings, packet = self._crossings, self._transfers.packet[task]
        opposed = opposite(load(crossings, self._rates, len(self._room)) / self._room)
        busy = maxima(crossings.channel, opposed[crossings.wire], len(self._rates))[rows]
        latency: Reals = channels.latency + busy * packet * channels.weight / rates
        if self._queues:
            latency += self._queues.ack_waits()[rows]
        # A new window doubles each round trip.
        for growth in (1, 2, 4):
            # An ack is asked for a quarter of the way through.
            wait = np.maximum(channels.latency - 0.75 * growth * window / rates, 0)
            latency += wait * (channels.sent > (2 * growth - 1) * window)
        return latency

    def _remove(self, gone: Flags) -> None:
        channels, crossings = self._channels, self._crossings
        closed = gone[channels.stream]
        cut = closed[crossings.channel]
        self._account(select(crossings, np.flatnonzero(cut)))

        self._save_backlog()
        self._backlog = self._backlog and select(self._backlog, ~cut)
        self._rates = self._rates[~closed]
        self.streams, self._since = select(self.streams, ~gone), self._since[~gone]
        channels, crossings = select(channels, ~closed), select(crossings, np.flatnonzero(~cut))
        self._channels = channels._replace(stream=(np.cumsum(~gone) - 1)[channels.stream])
        self._crossings = crossings._replace(channel=(np.cumsum(~closed) - 1)[crossings.channel])

    def _account(self, crossings: Crossings) -> None:
        transfers, sent, wires = self._transfers, self._channels.sent, len(self._bytes)
        stream = self._channels.stream
        task = self.streams.task[stream]
        if self._network.stretches(pacing := transfers.pacing[task]):
            crossings.share[:] /= self._network.stretch(crossings.wire, pacing[crossings.channel])
        returned = sent * transfers.acks[task]
        self._bytes += load(crossings, sent, wires) + opposite(load(crossings, returned, wires))
        self._frames += load(crossings, sent / transfers.packet[task], wires)
        self._frames += opposite(load(crossings, returned / transfers.answer[task], wires))
        np.minimum.at(self._first, crossings.wire, self.streams.begun[stream][crossings.channel])
        np.maximum.at(self._last, crossings.wire, self._since[stream][crossings.channel])
