"""The streams that are under way, their channels, and what they have put on each wire."""

from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from softub.sim._flows_arrays import Flags, Ints, Reals, fan_out, least, most, sums
from softub.sim._flows_network import Crossings, Network, Senders
from softub.sim._flows_rates import leave_room_for_acks, load, opposite, rates_by_class
from softub.sim._flows_tasks import SEGMENT, Streams, Transfers
from softub.sim._result import Traffic
from softub.sim._scenario import Scenario

# How many other LBFs a channel tries when its packets are lost.
_FAILOVERS = 16


class _Channels(NamedTuple):
    stream: Ints
    # How many channels it stands for. Sprayed ones that leave by the same port are alike.
    weight: Reals
    # From its last byte leaving to the task's completion.
    latency: Reals
    # When a stream's last segment ends, its other ports have been idle for half a segment each.
    straggle: Reals
    # The most payload that it can send in a picosecond, and how much it has sent.
    limit: Reals
    sent: Reals


_Columns = TypeVar("_Columns", Streams, _Channels, Crossings, Senders)


def _select(table: _Columns, rows: Flags | Ints) -> _Columns:
    return type(table)(*(column[rows] for column in cast(Any, table)))


def _append(table: _Columns, more: _Columns) -> _Columns:
    return type(table)(*map(np.concatenate, cast(Any, zip(table, more, strict=True))))


class InFlight:
    def __init__(self, scenario: Scenario, network: Network, transfers: Transfers) -> None:
        self._network, self._transfers = network, transfers
        model, settings = scenario.model, scenario.topology.settings
        self._gap = model.interframe_gap
        self._quanta = None
        if settings.scheduler == "dwrr":
            self._quanta = np.array([*(model.quanta or settings.weights), *[1] * 16], np.float64)
        self._room = network.capacity()

        ints, reals = np.zeros(0, np.int64), np.zeros(0)
        self.streams = Streams(ints, ints, ints, reals, reals)
        self._channels = _Channels(ints, reals, reals, reals, reals, reals)
        self._crossings = Crossings(ints, ints, reals)
        # By stream: the time at which `left` was true, and when it will have sent everything.
        self._since = self._ends = reals
        self._rates = reals

        wires = len(network.node)
        self._bytes, self._frames, self._last = np.zeros((3, wires))
        self._first = np.full(wires, np.inf)

    @property
    def crossings(self) -> int:
        return len(self._crossings.wire)

    def add(self, streams: Streams, since: Reals) -> None:
        channels, crossings = self._route(streams)
        crossings.channel[:] += len(self._channels.stream)
        channels.stream[:] += len(self.streams.task)
        self.streams = _append(self.streams, streams)
        self._channels = _append(self._channels, channels)
        self._crossings = _append(self._crossings, crossings)
        self._since = np.append(self._since, since)

    def reroute(self) -> None:
        """Follow a change to the network."""
        streams, since = self.streams, self._since
        self._remove(np.ones(len(since), bool))
        self._room = self._network.capacity()
        self.add(streams, since)

    def share(self) -> Reals:
        """Set the rates. Returns when each stream would end at them: never, if it has no route."""
        channels, crossings, transfers = self._channels, self._crossings, self._transfers
        task = self.streams.task[channels.stream]
        self._rates = np.zeros(len(task))
        if len(task):
            classes = transfers.level[task]
            rates = rates_by_class(
                crossings, channels.weight, channels.limit, self._room, classes, self._quanta
            )
            self._rates = leave_room_for_acks(crossings, rates, transfers.acks[task], self._room)
        with np.errstate(divide="ignore"):
            speed = sums(channels.stream, self._rates, len(self._since))
            self._ends = self._since + self.streams.left / speed
        return self._ends

    def advance(self, now: float) -> tuple[Ints, Reals]:
        """Send at those rates. Returns the task of each stream that ends, and when it is acked."""
        channels, streams, count = self._channels, self.streams, len(self._since)
        until = np.maximum(np.minimum(self._ends, now), self._since)
        sent = self._rates * (until - self._since)[channels.stream]
        channels.sent[:] += sent
        streams.left[:] = np.maximum(streams.left - sums(channels.stream, sent, count), 1e-9)
        self._since = until

        ended = self._ends <= now
        used = np.flatnonzero(ended[channels.stream] & (channels.sent > 0))
        latency = most(channels.stream[used], self._latency(used), count)
        straggling = most(channels.stream, channels.straggle, count)[ended]
        speed = sums(channels.stream, self._rates, count)[ended]
        acked = (self._ends + latency)[ended] + straggling / speed
        if len(acked):
            self._remove(ended)
        return streams.task[ended], acked

    def traffic(self) -> list[Traffic]:
        used = np.flatnonzero(self._bytes)
        first = np.minimum(self._first, opposite(self._first))
        last = np.maximum(self._last, opposite(self._last))
        columns = (self._bytes, np.ceil(self._frames - 1e-6), first, last)
        rows = np.rint([c[used] for c in (self._network.node, self._network.port, *columns)])
        return [Traffic._make((*row, 0, 0)) for row in sorted(rows.astype(np.int64).T.tolist())]

    def _latency(self, rows: Ints) -> Reals:
        """Of these channels, with their waits while a new window doubles."""
        channels = _select(self._channels, rows)
        window = self._transfers.first_window[self.streams.task[channels.stream]] * channels.weight
        latency, rates = channels.latency, np.maximum(self._rates[rows], 1e-30)
        for growth in (1, 2, 4):
            # An ack is asked for a quarter of the way through.
            wait = np.maximum(channels.latency - 0.75 * growth * window / rates, 0)
            latency = latency + wait * (channels.sent > (2 * growth - 1) * window)
        return latency

    def _remove(self, gone: Flags) -> None:
        channels, crossings = self._channels, self._crossings
        closed = gone[channels.stream]
        cut = closed[crossings.channel]
        self._account(_select(crossings, np.flatnonzero(cut)))

        self.streams, self._since = _select(self.streams, ~gone), self._since[~gone]
        channels, crossings = _select(channels, ~closed), _select(crossings, np.flatnonzero(~cut))
        self._channels = channels._replace(stream=(np.cumsum(~gone) - 1)[channels.stream])
        self._crossings = crossings._replace(channel=(np.cumsum(~closed) - 1)[crossings.channel])

    def _account(self, crossings: Crossings) -> None:
        transfers, sent, wires = self._transfers, self._channels.sent, len(self._bytes)
        stream = self._channels.stream
        task = self.streams.task[stream]
        returned = sent * transfers.acks[task]
        self._bytes += load(crossings, sent, wires) + opposite(load(crossings, returned, wires))
        self._frames += load(crossings, sent / transfers.packet[task], wires)
        self._frames += opposite(load(crossings, returned / transfers.answer[task], wires))
        np.minimum.at(self._first, crossings.wire, self.streams.begun[stream][crossings.channel])
        np.maximum.at(self._last, crossings.wire, self._since[stream][crossings.channel])

    def _route(self, streams: Streams) -> tuple[_Channels, Crossings]:
        network, transfers = self._network, self._transfers
        task, width = streams.task, streams.width
        source, destination = transfers.source[task], transfers.destination[task]
        ways = np.maximum(network.count_ways(source, destination, transfers.detours[task]), 1)
        alike = transfers.sprays[task] & ~transfers.pinned[task]
        distinct = np.where(alike, np.minimum(width, ways), width)
        stream, turn = fan_out(distinct)
        weight = np.ceil((width[stream] - turn) / distinct[stream])

        task, lbf = task[stream], streams.lbf[stream] + turn
        senders = Senders(
            source[stream],
            destination[stream],
            1 + transfers.memory[task].astype(np.int64),
            lbf,
            transfers.port(task, lbf),
            transfers.sprays[task],
            transfers.detours[task],
        )
        (channel, wire, share), arrived = self._find_paths(senders)

        count, packet = len(task), transfers.packet[task]
        # A packet is stored and forwarded at every hop, and one of those is in the rate already.
        fixed = network.delay[wire] + network.allocation[network.node[wire]] + self._gap
        fixed = sums(channel, share * fixed, count)
        slowness = sums(channel, share / network.rate[wire], count)
        slowest = most(channel, share / network.rate[wire], count)
        back = np.where(arrived > 0, fixed + transfers.answer[task] * slowness, np.inf)
        back = np.where(arrived > 0, least(stream, back, len(width))[stream], 0)
        latency = fixed + packet * (slowness - slowest) + back

        # What is lost on the way is sent again.
        share = share * (transfers.cost[task] / np.maximum(arrived, 1e-9))[channel]
        if self._gap:
            share *= 1 + self._gap * network.rate[wire] / packet[channel]
        # The last window of a stream waits for no ack.
        window, left = weight * transfers.window[task], streams.left[stream]
        trips = np.maximum(left / window - 1, 1e-9)
        limit = left / trips / np.maximum(latency + packet * slowest, 1)
        straggle = (np.minimum(width, ways) - 1)[stream] * (SEGMENT / 2)
        channels = _Channels(stream, weight, latency, straggle, limit, np.zeros(count))
        return channels, Crossings(channel, wire, share)

    def _find_paths(self, senders: Senders) -> tuple[Crossings, Reals]:
        """A channel whose packets never arrive tries other LBFs, and in the end crosses nothing."""
        crossings, arrived = self._network.route(senders)
        for attempt in range(1, _FAILOVERS + 2):
            if not len(lost := np.flatnonzero(arrived == 0)):
                break
            crossings = _select(crossings, arrived[crossings.channel] > 0)
            if attempt <= _FAILOVERS:
                again = _select(senders, lost)
                more, arrived[lost] = self._network.route(again._replace(lbf=again.lbf + attempt))
                crossings = _append(crossings, more._replace(channel=lost[more.channel]))
        return crossings, arrived
