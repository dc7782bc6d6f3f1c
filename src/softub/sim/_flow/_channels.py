"""The channels of streams: their paths, their latency and their windows."""

from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from softub.sim._flow._arrays import Flags, Ints, Reals, fan_out, maxima, minima, sums
from softub.sim._flow._network import Crossings, Network, Senders
from softub.sim._flow._tasks import SEGMENT, Streams, Transfers

# How many other LBFs a channel tries when its packets are lost.
_FAILOVERS = 16


class Channels(NamedTuple):
    stream: Ints
    # Its first wire.
    egress: Ints
    # How many channels it stands for. Sprayed ones that leave by the same port are alike.
    weight: Reals
    # From its last byte leaving to the task's completion.
    latency: Reals
    # When a stream's last segment ends, its other ports have been idle for half a segment each.
    straggle: Reals
    # The most payload that it can send in a picosecond, and how much it has sent.
    limit: Reals
    sent: Reals


_Columns = TypeVar("_Columns", bound=tuple[Any, ...])


def select(table: _Columns, rows: Flags | Ints) -> _Columns:
    return type(table)(*(column[rows] for column in cast(Any, table)))


def append(table: _Columns, more: _Columns) -> _Columns:
    return type(table)(*map(np.concatenate, cast(Any, zip(table, more, strict=True))))


def open_channels(
    network: Network, transfers: Transfers, streams: Streams
) -> tuple[Channels, Crossings]:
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
    (channel, wire, share), arrived = _find_paths(network, senders)

    count, packet = len(task), transfers.packet[task]
    # A packet is stored and forwarded at every hop, and one of those is in the rate already.
    fixed = network.delay[wire] + network.allocation[network.node[wire]] + network.gap
    fixed = sums(channel, share * fixed, count)
    slowness = sums(channel, share / network.rate[wire], count)
    slowest = maxima(channel, share / network.rate[wire], count)
    back = np.where(arrived > 0, fixed + transfers.answer[task] * slowness, np.inf)
    back = np.where(arrived > 0, minima(stream, back, len(width))[stream], 0)
    latency = fixed + packet * (slowness - slowest) + back

    # What is lost on the way is sent again.
    share = share * (transfers.cost[task] / np.maximum(arrived, 1e-9))[channel]
    if network.stretches(pacing := transfers.pacing[task]):
        share *= network.stretch(wire, pacing[channel])
    # The last window of a stream waits for no ack.
    window, left = weight * transfers.window[task], streams.left[stream]
    trips = np.maximum(left / window - 1, 1e-9)
    limit = left / trips / np.maximum(latency + packet * slowest, 1)
    straggle = (np.minimum(width, ways) - 1)[stream] * (SEGMENT / 2)
    egress = np.full(count, -1)
    first = network.node[wire] == senders.source[channel]
    egress[channel[first]] = wire[first]
    channels = Channels(stream, egress, weight, latency, straggle, limit, np.zeros(count))
    return channels, Crossings(channel, wire, share)


def _find_paths(network: Network, senders: Senders) -> tuple[Crossings, Reals]:
    """A channel whose packets never arrive tries other LBFs, and in the end crosses nothing."""
    crossings, arrived = network.route(senders)
    for attempt in range(1, _FAILOVERS + 2):
        if not len(lost := np.flatnonzero(arrived == 0)):
            break
        crossings = select(crossings, arrived[crossings.channel] > 0)
        if attempt <= _FAILOVERS:
            again = select(senders, lost)
            more, arrived[lost] = network.route(again._replace(lbf=again.lbf + attempt))
            crossings = append(crossings, more._replace(channel=lost[more.channel]))
    return crossings, arrived
