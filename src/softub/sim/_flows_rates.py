"""Max-min fair rates."""

import numpy as np

from softub.sim._flows_arrays import Ints, Reals, least, most, sums
from softub.sim._flows_network import Crossings

# Shares this close count as equal, which saves most rounds of filling.
_TIE = 0.005


def fair_rates(crossings: Crossings, weight: Reals, limit: Reals, room: Reals) -> Reals:
    """Rates in proportion to `weight`, none of which can rise unless a smaller one falls.

    A crossing's share is the room that it takes for each unit of its channel's rate.
    """
    channel, wire, share = crossings
    share = share * weight[channel]
    ceiling = limit / weight
    level = np.zeros(len(weight))
    room = room.copy()
    # A wire is full when none of its channels has a tighter place. Each round fills all such.
    while len(channel):
        with np.errstate(divide="ignore", invalid="ignore"):
            offer = np.maximum(room, 0) / sums(wire, share, len(room))
        tightest = np.minimum(least(channel, offer[wire], len(level)), ceiling)
        full = least(wire, tightest[channel], len(room)) >= offer * (1 - _TIE)
        settled = tightest == ceiling
        settled[channel[full[wire]]] = True

        done = settled[channel]
        leaving = channel[done]
        level[leaving] = tightest[leaving]
        room -= sums(wire[done], share[done] * level[leaving], len(room))
        channel, wire, share = channel[~done], wire[~done], share[~done]
    return level * weight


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
    returning = load(crossings, rates * acks, len(room)).reshape(-1, 2)[:, ::-1].ravel()
    excess = (load(crossings, rates, len(room)) + returning) / room
    return rates / np.maximum(most(crossings.channel, excess[crossings.wire], len(rates)), 1)


def load(crossings: Crossings, rates: Reals, wires: int) -> Reals:
    return sums(crossings.wire, crossings.share * rates[crossings.channel], wires)
