"""`softub plan link`: the credit that a link needs, and how long transfers take over it."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from softub._base import RATE, SIZE, TIME, Quantity
from softub._topology import Settings
from softub._topology import link_sizes as sizes
from softub.cli._failure import BadUsage
from softub.cli._output import show, table
from softub.sim import phrases as phrases

# Operators add 20 to 30 % to what is in flight.
_MARGIN = 1.25
# The shares of the nominal rate that collectives reach on hardware.
_COLLECTIVE = (0.70, 0.85)
_MTUS = (1024, 4096, 8192)
_SIZES = ("4KiB", "1MiB", "1GiB")


class Budget(NamedTuple):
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
        # A lane keeps the largest packet's worth in hand, and up to an eighth is owed.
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


def run(
    rate: str,
    round_trip: str | None,
    delay: str | None,
    hops: int,
    mtu: int,
    transfers: Sequence[str],
    ranks: int | None,
    as_json: bool,
) -> None:
    if (round_trip is None) == (delay is None):
        raise BadUsage("give one link's --rtt or its --delay, which is half of that")
    if mtu not in _MTUS:
        raise BadUsage(f"--mtu must be 1024, 4096 or 8192, not {mtu}")
    if round_trip is not None:
        there_and_back = _read("--rtt", round_trip, TIME, "0", "2s")
    else:
        there_and_back = 2 * _read("--delay", delay, TIME, "0", "1s")
    budget = Budget(_read("--rate", rate, RATE, "1Mbps", "100Tbps"), there_and_back, hops, mtu)
    lengths = [round(_read("--size", text, SIZE, "0", "1024TiB")) for text in transfers or _SIZES]
    plan = _plan(budget, lengths, ranks)
    show(json.dumps(plan) if as_json else _text(plan))


def _read(option: str, text: str | None, quantity: Quantity, least: str, most: str) -> float:
    try:
        amount = quantity.read(text)
    except ValueError as error:
        raise BadUsage(f"{option} {error}") from None
    if not quantity.read(least) <= amount <= quantity.read(most):
        raise BadUsage(f"{option} must be from {least} to {most}, not {text!r}")
    return float(amount)


def _plan(budget: Budget, lengths: Sequence[int], ranks: int | None) -> dict[str, Any]:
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
    if budget.lane_credit > sizes.MOST_CREDIT:
        warnings.append(
            f"a lane has at most {sizes.MOST_CREDIT:,} bytes of credit, so one lane may not fill "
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


def _text(plan: dict[str, Any]) -> str:
    def duration(microseconds: float) -> str:
        return phrases.duration(microseconds * 1e6)

    rows = [["Size", "Write"]]
    if "all_reduce_us" in plan["transfers"][0]:
        rows[0].append("Ring all-reduce")
    for transfer in plan["transfers"]:
        rows.append([phrases.size(transfer["bytes"]), duration(transfer["write_us"])])
        if span := transfer.get("all_reduce_us"):
            rows[-1].append(" to ".join(map(duration, span)))
    return "\n".join(
        [
            f"In flight     {plan['in_flight_bytes']:,} bytes",
            f"Credit        {plan['credit_bytes']:,} bytes for each lane, "
            f"or {plan['credit_cells']:,} cells",
            f"In softub     buffer={plan['buffer_bytes']}, "
            f"with credit_share={Settings.credit_share}",
            f"Payload rate  {phrases.rate(plan['payload_bits_per_second'])}",
            "",
            table(rows),
            *(f"\nWarning: {warning}" for warning in plan["warnings"]),
        ]
    )
