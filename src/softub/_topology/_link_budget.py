"""The credit that a link needs, and how long transfers take over it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from softub._topology import _link_sizes as sizes
from softub._topology._settings import Settings

# Operators add 20 to 30 % to what is in flight.
_MARGIN = 1.25
# The shares of the nominal rate that collectives reach on hardware.
_COLLECTIVE = (0.70, 0.85)


class LinkBudget(NamedTuple):
    """A path of `hops` like links. `round_trip` is one link's, in picoseconds."""

    rate: float
    round_trip: float
    hops: int
    mtu: int

    def time_of(self, nbytes: float) -> float:
        return nbytes * 8e12 / self.rate

    @property
    def in_flight(self) -> float:
        return self.round_trip * self.rate / 8e12

    @property
    def credit(self) -> int:
        """By the operators' rule, in whole cells."""
        return max(sizes.in_cells(self.in_flight * _MARGIN), 2 * sizes.packet_credit(self.mtu))

    @property
    def lane_credit(self) -> int:
        """What softub's links need, which return credit late and in whole cells."""
        packet = sizes.on_link(self.mtu + sizes.DATA_HEADERS)
        paid = (self.in_flight / packet + 1) * sizes.in_cells(packet)
        # A lane reserves credit for the largest packet, and up to an eighth is not yet returned.
        needed = (paid + sizes.packet_credit(max(self.mtu, sizes.MANAGEMENT))) * 8 / 7
        return max(sizes.in_cells(needed), self.credit)

    def write_time(self, nbytes: int) -> float:
        """From posting to completion, on idle links that have the credit they need."""
        full, rest = divmod(nbytes, self.mtu)
        packet = sizes.on_link(min(nbytes, self.mtu) + sizes.DATA_HEADERS)
        last = sizes.on_link(rest + sizes.DATA_HEADERS) if rest or not full else 0
        # Each switch stores a packet before it forwards it.
        there = full * packet + last + (self.hops - 1) * packet
        back = self.hops * sizes.on_link(sizes.ANSWER)
        switching = 2 * self.hops * Settings.allocation_time
        return self.time_of(there + back) + self.hops * self.round_trip + switching


def plan_link(budget: LinkBudget, lengths: Sequence[int], ranks: int | None) -> dict[str, Any]:
    def transfer(nbytes: int) -> dict[str, Any]:
        row: dict[str, Any] = {"bytes": nbytes, "write_us": budget.write_time(nbytes) / 1e6}
        if ranks:
            # A ring: each step moves one rank's share, and crosses the path once.
            steps, latency = 2 * (ranks - 1), budget.hops * budget.round_trip / 2
            row["all_reduce_us"] = [
                steps * (budget.time_of(nbytes / ranks) / share + latency) / 1e6
                for share in reversed(_COLLECTIVE)
            ]
        return row

    warnings = []
    if budget.lane_credit > sizes.MAX_CREDIT:
        warnings.append(
            f"a lane has at most {sizes.MAX_CREDIT:,} bytes of credit, so one lane may not fill "
            "this link; spread the traffic over service levels, or use flow_control=shared"
        )
    packet = sizes.on_link(budget.mtu + sizes.DATA_HEADERS)
    return {
        "in_flight_bytes": round(budget.in_flight),
        "credit_bytes": budget.credit,
        "credit_cells": budget.credit // sizes.CELL,
        "buffer_bytes": math.ceil(budget.lane_credit / Settings.credit_share),
        "payload_bits_per_second": round(budget.rate * budget.mtu / packet),
        "transfers": [transfer(nbytes) for nbytes in lengths],
        "warnings": warnings,
    }
