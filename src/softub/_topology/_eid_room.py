"""Whether each bit field of an EID plan has room to grow."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from softub._topology._model import Topology

EID_BITS = 128
_SHORT_EID_BITS = 20


class Field(NamedTuple):
    name: str
    bits: int
    used: int
    # Values that name nothing, such as node 0.
    reserved: int = 0


def fields_of(topology: Topology, endpoints: int) -> list[Field]:
    return [
        Field("node_bits", topology.eids.node_bits, len(topology.nodes), reserved=1),
        Field("entity_bits", topology.eids.entity_bits, endpoints, reserved=1),
    ]


def check_room(plan: Sequence[Field], growth: float) -> dict[str, Any]:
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
    if bits > EID_BITS:
        problems.append(f"its fields take {bits} bits, and an EID has {EID_BITS}")
    elif bits > _SHORT_EID_BITS:
        notes.append(
            f"the fields take {bits} bits, so the {_SHORT_EID_BITS}-bit short EIDs of host-device "
            "traffic may not be unique"
        )
    return {"growth": growth, "bits": bits, "fields": rows, "problems": problems, "notes": notes}
