"""`softub plan eids`: whether each bit field of an EID plan has room to grow."""

import json
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from softub.cli._failure import BadUsage, Failure
from softub.cli._output import show, table

_EID_BITS = 128
_SHORT_EID_BITS = 20
_FIELD = re.compile(r"\s*([\w.@-]{1,48})\s*:\s*(\d{1,3})\s*=\s*(\d[\d,_]{0,50})\s*", re.ASCII)


class Field(NamedTuple):
    name: str
    bits: int
    used: int
    # Values that name nothing, such as node 0.
    reserved: int = 0


def run(
    topology: str | None, fields: Sequence[str], endpoints: int | None, growth: float, as_json: bool
) -> None:
    if bool(topology) == bool(fields):
        raise BadUsage("give either a TOPOLOGY, or a --field for each bit field of the plan")
    if not 1 <= growth <= 1e9:
        raise BadUsage(f"--growth must be from 1 to 1e9, not {growth}")
    if not topology and endpoints is not None:
        raise BadUsage("--endpoints goes with a TOPOLOGY; give a --field for them instead")
    plan = _of_topology(topology, endpoints or 1) if topology else list(map(_read, fields))
    verdict = _judge(plan, growth)
    show(json.dumps(verdict) if as_json else _text(verdict))
    if verdict["problems"]:
        raise Failure(f"the plan has too little room: {'; '.join(verdict['problems'])}")


def _of_topology(spec: str, endpoints: int) -> list[Field]:
    from softub._topology import load_topology

    topology = load_topology(spec)
    return [
        Field("node_bits", topology.eids.node_bits, len(topology.nodes), reserved=1),
        Field("entity_bits", topology.eids.entity_bits, endpoints, reserved=1),
    ]


def _read(text: str) -> Field:
    if match := _FIELD.fullmatch(text):
        bits, used = int(match[2]), int(re.sub("[,_]", "", match[3]))
        if bits <= _EID_BITS and used:
            return Field(match[1], bits, used)
    raise BadUsage(
        f"--field takes NAME:BITS=COUNT, such as node:10=600, with at most {_EID_BITS} bits and a "
        f"count above 0, not {text!r}"
    )


def _judge(plan: Sequence[Field], growth: float) -> dict[str, Any]:
    rows, problems, notes = [], [], []
    for field in plan:
        holds = (1 << field.bits) - field.reserved
        wanted = math.ceil(field.used * Fraction(str(growth)))
        needs = (wanted + field.reserved - 1).bit_length()
        rows.append(
            {"name": field.name, "bits": field.bits, "holds": holds, "used": field.used}
            | {"room": holds / field.used, "bits_needed": needs}
        )
        if needs > field.bits:
            problems.append(f"{field.name} holds {holds:,} of {wanted:,}, so give it {needs} bits")
    bits = sum(field.bits for field in plan)
    if bits > _EID_BITS:
        problems.append(f"its fields take {bits} bits, and an EID has {_EID_BITS}")
    elif bits > _SHORT_EID_BITS:
        notes.append(
            f"the fields take {bits} bits, so the {_SHORT_EID_BITS}-bit short EIDs of host-device "
            "traffic may not be unique"
        )
    return {"growth": growth, "bits": bits, "fields": rows, "problems": problems, "notes": notes}


def _text(verdict: dict[str, Any]) -> str:
    rows = [["Field", "Bits", "Holds", "Used", "Room", f"Bits for {verdict['growth']:g}x"]]
    for field in verdict["fields"]:
        counts = (f"{field[key]:,}" for key in ("bits", "holds", "used"))
        rows.append([field["name"], *counts, f"{field['room']:,.1f}x", str(field["bits_needed"])])
    return "\n".join([table(rows), *(f"\nNote: {note}" for note in verdict["notes"])])
