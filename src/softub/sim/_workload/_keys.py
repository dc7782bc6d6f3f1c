"""The keys of a workload, with the range of each."""

from typing import Annotated, Literal, Self, get_args

from pydantic import model_validator

from softub._base import SIZE, TIME
from softub._schedules import Algorithm, Collective
from softub._topology import MAX_NODES, Section, amount, whole
from softub.sim._limits import MAX_DELAY

Kind = Literal[
    "permutation", "incast", "all-to-all", Collective, "moe", "kv-transfer", "training-step"
]
COLLECTIVES: dict[str, Collective] = {name: name for name in get_args(Collective)}

_Size = Annotated[int, amount(SIZE, "0", "1024TiB")]
_Time = Annotated[int, amount(TIME, "0", MAX_DELAY)]
_Count = Annotated[int, whole(1, 1 << 20)]

_COMMON_KEYS = ("kind", "size", "op", "ranks", "priority", "repeat")
_OWN_KEYS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(COLLECTIVES, ("algorithm",)),
    "broadcast": ("algorithm", "root"),
    "incast": ("root",),
    "moe": ("tokens", "top_k", "compute"),
    "kv-transfer": ("prefill", "layers", "compute"),
    "training-step": (
        *("algorithm", "tp", "pp", "ep", "layers", "microbatches"),
        *("forward", "backward", "gradients"),
    ),
}


class Workload(Section):
    kind: Kind
    size: _Size
    op: Literal["write", "read", "send", "store", "load"] = "write"
    # None is all of them.
    ranks: Annotated[int, whole(2, MAX_NODES)] | None = None
    priority: Annotated[int, whole(0, 15)] = 0
    repeat: _Count = 1

    algorithm: Literal["auto", Algorithm] = "auto"
    root: Annotated[int, whole(0, MAX_NODES - 1)] = 0

    tokens: _Count = 128
    top_k: _Count = 2
    compute: _Time = 0
    # None is half of the ranks.
    prefill: _Count | None = None
    layers: _Count = 1

    tp: _Count = 1
    pp: _Count = 1
    ep: _Count = 1
    microbatches: _Count = 1
    forward: _Time = 0
    backward: _Time = 0
    gradients: _Size = 0

    @model_validator(mode="after")
    def _only_its_own_keys(self) -> Self:
        keys = (*_COMMON_KEYS, *_OWN_KEYS.get(self.kind, ()))
        for key, field in Workload.model_fields.items():
            if key not in keys and getattr(self, key) != field.default:
                raise ValueError(f"{self.kind} has no use for {key}; it takes {', '.join(keys)}")
        return self
