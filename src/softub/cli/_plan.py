"""`softub plan`."""

import json
import re
from typing import Annotated, Any

from typer import Argument, Option

from softub import _topology
from softub._base import RATE, SIZE, TIME, Quantity, phrases
from softub.cli._failure import BadUsage, Failure
from softub.cli._options import JsonOption, command_group
from softub.cli._output import show, table

app = command_group("Size a link's credit, or check an EID plan.")

_SIZES = ("4KiB", "1MiB", "1GiB")
_FIELD = re.compile(r"\s*([\w.@-]{1,48})\s*:\s*(\d{1,3})\s*=\s*(\d[\d,_]{0,50})\s*", re.ASCII)


@app.command()
def link(
    rate: Annotated[str, Option("--rate", metavar="RATE", help="A link's rate, as in 400Gbps.")],
    rtt: Annotated[
        str | None, Option(metavar="TIME", help="One link's round trip, as in 2us.")
    ] = None,
    delay: Annotated[str | None, Option(metavar="TIME", help="Or its delay, one way.")] = None,
    hops: Annotated[
        int, Option(metavar="N", min=1, max=64, help="The links that a transfer crosses.")
    ] = 1,
    mtu: Annotated[str, Option(metavar="SIZE", help="The most payload in a packet.")] = "4096",
    size: Annotated[
        list[str] | None,
        Option("--size", metavar="SIZE", help="A transfer to time.  [default: 4KiB, 1MiB, 1GiB]"),
    ] = None,
    ranks: Annotated[
        int | None,
        Option(metavar="N", min=2, max=1 << 20, help="Also time an all-reduce among this many."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Give the credit that a link needs, and the times of transfers over it."""
    if (rtt is None) == (delay is None):
        raise BadUsage("give one link's --rtt or its --delay, which is half of that")
    if (payload := round(_amount("--mtu", mtu, SIZE, "0", "1024TiB"))) not in (1024, 4096, 8192):
        raise BadUsage(f"--mtu must be 1024, 4096 or 8192, not {mtu}")
    if rtt is not None:
        round_trip = _amount("--rtt", rtt, TIME, "0", "2s")
    else:
        round_trip = 2 * _amount("--delay", delay, TIME, "0", "1s")
    bits_per_second = _amount("--rate", rate, RATE, "1Mbps", "100Tbps")
    lengths = [round(_amount("--size", text, SIZE, "0", "1024TiB")) for text in size or _SIZES]
    budget = _topology.LinkBudget(bits_per_second, round_trip, hops, payload)
    plan = _topology.plan_link(budget, lengths, ranks)
    show(json.dumps(plan) if as_json else _link_text(plan))


def _amount(option: str, text: str | None, quantity: Quantity, low: str, high: str) -> float:
    try:
        amount = quantity.read(text)
    except ValueError as error:
        raise BadUsage(f"{option} {error}") from None
    if not quantity.read(low) <= amount <= quantity.read(high):
        raise BadUsage(f"{option} must be from {low} to {high}, not {text!r}")
    return float(amount)


def _link_text(plan: dict[str, Any]) -> str:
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
            f"with credit_share={_topology.Settings.credit_share}",
            f"Payload rate  {phrases.rate(plan['payload_bits_per_second'])}",
            "",
            table(rows),
            *(f"\nWarning: {warning}" for warning in plan["warnings"]),
        ]
    )


@app.command()
def eids(
    topology: Annotated[
        str | None, Argument(metavar="TOPOLOGY", help="A TOML file or a short form.")
    ] = None,
    field: Annotated[
        list[str] | None,
        Option(metavar="NAME:BITS=COUNT", help="Or each field of any plan, as in node:10=600."),
    ] = None,
    endpoints: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=1 << 32,
            help="The most names on one host of TOPOLOGY.  [default: 1]",
        ),
    ] = None,
    growth: Annotated[
        float, Option(metavar="TIMES", help="How many times over each field must hold its use.")
    ] = 2,
    as_json: JsonOption = False,
) -> None:
    """Check that each bit field of an EID plan has room to grow."""
    if bool(topology) == bool(field):
        raise BadUsage("give either a TOPOLOGY, or a --field for each bit field of the plan")
    if not 1 <= growth <= 1e9:
        raise BadUsage(f"--growth must be from 1 to 1e9, not {growth}")
    if not topology and endpoints is not None:
        raise BadUsage("--endpoints goes with a TOPOLOGY; give a --field for them instead")
    if topology:
        plan = _topology.eid_room.fields_of(_topology.load_topology(topology), endpoints or 1)
    else:
        plan = [_field(text) for text in field or ()]
    verdict = _topology.eid_room.check_room(plan, growth)
    show(json.dumps(verdict) if as_json else _eids_text(verdict))
    if verdict["problems"]:
        raise Failure(f"the plan has too little room: {'; '.join(verdict['problems'])}")


def _field(text: str) -> "_topology.eid_room.Field":
    limit = _topology.eid_room.EID_BITS
    if match := _FIELD.fullmatch(text):
        bits, used = int(match[2]), int(re.sub("[,_]", "", match[3]))
        if bits <= limit and used:
            return _topology.eid_room.Field(match[1], bits, used)
    raise BadUsage(
        f"--field takes NAME:BITS=COUNT, such as node:10=600, with at most {limit} bits and a "
        f"count above 0, not {text!r}"
    )


def _eids_text(verdict: dict[str, Any]) -> str:
    rows = [["Field", "Bits", "Holds", "Used", "Room", f"Bits for {verdict['growth']:g}x"]]
    for field in verdict["fields"]:
        counts = (f"{field[key]:,}" for key in ("bits", "holds", "used"))
        rows.append([field["name"], *counts, f"{field['room']:,.1f}x", str(field["bits_needed"])])
    return "\n".join([table(rows), *(f"\nNote: {note}" for note in verdict["notes"])])
