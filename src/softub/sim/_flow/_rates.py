"""Max-min fair rates."""

import numpy as np

from softub.sim._flow._arrays import Ints, Reals, maxima, minima, sums
from softub.sim._flow._network import Crossings

# Offers this close count as equal. The margin widens each round, which bounds the rounds at 13;
# the channels that are left by then are the fastest, and matter least.
_TIE = 0.01
_WIDENING = 1.5


def fair_rates(crossings: Crossings, weight: Reals, limit: Reals, room: Reals) -> Reals:
    """Rates in proportion to `weight`, none of which can rise unless a smaller one falls.

    A crossing's share is the room that it takes for each unit of its channel's rate.
    """
    (channel, wire, share), room = _distinct(crossings, len(weight), room)
    share = share * weight[channel]
    ceiling = limit / weight
    level = np.zeros(len(weight))
    tie = _TIE
    # A wire is full when none of its channels has a tighter limit. Each round fills all such.
    while len(channel):
        offer = np.maximum(room, 0) / (sums(wire, share, len(room)) + 1e-30)
        tightest = np.minimum(minima(channel, offer[wire], len(level)), ceiling)
        full = minima(wire, tightest[channel], len(room)) >= offer * (1 - tie)
        settled = tightest == ceiling
        settled[channel[full[wire]]] = True

        done, rest = np.flatnonzero(settled[channel]), np.flatnonzero(~settled[channel])
        leaving = channel[done]
        level[leaving] = tightest[leaving]
        room -= sums(wire[done], share[done] * level[leaving], len(room))
        channel, wire, share = channel[rest], wire[rest], share[rest]
        tie *= _WIDENING
    return level * weight


def _distinct(crossings: Crossings, channels: int, room: Reals) -> tuple[Crossings, Reals]:
    """One of each set of wires that have the same room and traffic, as spraying makes many do."""
    channel, wire, share = crossings
    marks = np.random.default_rng(0).uniform(1, 2, channels)
    traffic = sums(wire, share * marks[channel], len(room))
    used = np.flatnonzero(traffic)
    kept = used[np.unique(traffic[used] * (np.pi + room[used]), return_index=True)[1]]
    index = np.full(len(room), -1)
    index[kept] = np.arange(len(kept))
    wire = index[wire]
    rows = np.flatnonzero(wire >= 0)
    return Crossings(channel[rows], wire[rows], share[rows]), room[kept]


def rates_by_class(
    crossings: Crossings,
    weight: Reals,
    limit: Reals,
    room: Reals,
    classes: Ints,
    quanta: Reals | None,
) -> Reals:
    """The lowest class goes first. With `quanta`, each first gets its part of every wire."""
    present = np.flatnonzero(np.bincount(classes))
    if len(present) == 1:
        return fair_rates(crossings, weight, limit, room)

    of_crossing = classes[crossings.channel]
    parts = [Crossings._make(column[of_crossing == n] for column in crossings) for n in present]
    rates = np.zeros(len(weight))
    if quanta is not None:
        claims = [
            quanta[n] * (np.bincount(part.wire, minlength=len(room)) > 0)
            for n, part in zip(present, parts, strict=True)
        ]
        unit = room / np.maximum(np.sum(claims, axis=0), 1)
        for part, claim in zip(parts, claims, strict=True):
            rates += fair_rates(part, weight, limit, unit * claim)
    for n, part in zip(present, parts, strict=True):
        rates[classes == n] = 0
        rates += fair_rates(part, weight, limit, room - load(crossings, rates, len(room)))
    return rates


def leave_room_for_acks(crossings: Crossings, rates: Reals, acks: Reals, room: Reals) -> Reals:
    """Slow each channel by what acks take of its wires. They are taken to retrace its path."""
    returning = opposite(load(crossings, rates * acks, len(room)))
    excess = (load(crossings, rates, len(room)) + returning) / room
    return rates / np.maximum(maxima(crossings.channel, excess[crossings.wire], len(rates)), 1)


def opposite(by_wire: Reals) -> Reals:
    """For each wire, the value of the one that runs the other way."""
    return by_wire.reshape(-1, 2)[:, ::-1].ravel()


def load(crossings: Crossings, rates: Reals, wires: int) -> Reals:
    return sums(crossings.wire, crossings.share * rates[crossings.channel], wires)
