"""The comparisons on GPU memory. A side of one names a function of `trials`, and its arguments."""

from collections.abc import Callable
from typing import Any, Literal

from benchmarks.model import GB_PER_SECOND, MIB, MICROSECONDS, Contender, Row, Work

PAGE = 32 << 10
_BULK, _HUGE = 64 * MIB, 1024 * MIB
_PAGES = "2,048 pages of 32 KiB"
_OPS = "write", "read"

_ONE_HOST = (
    "Blocking calls between the tensors of two processes on one GPU, against `copy_` of as many "
    "contiguous bytes within one process and a wait for its stream. Pages are a random half of "
    "those in 64 tensors at the caller, and in one at the Home."
)
_POOL = (
    "Between a lender's or an engine's host memory on the same host and a random half of the pages "
    "of 64 GPU tensors, whose views are made beforehand. The peer is one `copy_` of 64 MiB to or "
    "from pinned memory, or a `non_blocking` one for each page, and then a wait for the stream. "
    "The KV cache is full, so each put evicts."
)
_WIRE = (
    "Blocking calls on the wire with a key, between registered GPU tensors, against the same "
    "between CPU tensors. Two hosts are network namespaces, joined by a veth at an MTU of 1500."
)
_CHECKPOINT = (
    "`torch.distributed.checkpoint` of 64 tensors on one rank, with a lender on the same host, "
    "against the same of CPU tensors."
)

_Side = tuple[str, dict[str, Any]]


def table(sample: Callable[..., float], *, divisor: int = 1, two_hosts: bool = True) -> list[Row]:
    """sample: takes `trial` and that function's arguments, and returns a cost."""
    rows = []

    def add(
        name: str,
        op: Literal["write", "read"],
        size: int,
        ours: dict[str, Any],
        peer: _Side,
        target: float | None,
        method: str,
    ) -> None:
        def contender(label: str, trial: dict[str, Any]) -> Contender:
            return Contender(label, {"": lambda work, peers: sample(size=work.size, **trial)})

        work, unit = (
            Work(op, max(8, size // divisor)),
            GB_PER_SECOND if size > MIB else MICROSECONDS,
        )
        rows.append(
            Row(name, work, contender("softub", ours), contender(*peer), unit, target, method)
        )

    copy = "torch copy", {"trial": "torch_copy"}
    for work, size, options, target in (
        ("64 MiB", _BULK, {}, 0.9),
        ("8 B", 8, {}, None),
        ("1 MiB", MIB, {}, None),
        ("1 GiB", _HUGE, {}, None),
        (_PAGES, _BULK, {"paged": True}, None),
        ("64 MiB from alloc", _BULK, {"allocated": True}, 0.9),
        ("64 MiB, expandable segments", _BULK, {"place": "expandable"}, None),
    ):
        for op in _OPS:
            ours = {"trial": "remote", "op": op, "place": "near", **options}
            add(f"one host: {op} {work}", op, size, ours, copy, target, _ONE_HOST)
    add(f"engine: write {_PAGES}", "write", _BULK, {"trial": "engine"}, copy, None, _ONE_HOST)

    for op, verb in ("read", "get"), ("write", "put"):
        for work, options in (
            (f"engine: {op} {_PAGES} in a managed buffer", {"trial": "managed"}),
            (f"pool: {op}_many of {_PAGES}", {"trial": "region"}),
            (f"KV cache: {verb} 32 blocks of 64 pages", {"trial": "cache", "pages": 64}),
            (f"KV cache: {verb} 2,048 blocks of one page", {"trial": "cache", "pages": 1}),
        ):
            for label, paged, least in ("one pinned copy", False, 0.8), ("torch loop", True, 2.0):
                peer = label, {"trial": "torch_pinned", "op": op, "paged": paged}
                target = least if op == "read" else None
                add(work, op, _BULK, options | {"op": op}, peer, target, _POOL)

    where = "two hosts" if two_hosts else "loopback wire"
    for work, size, paged in ("64 MiB", _BULK, False), ("1 MiB", MIB, False), (_PAGES, _BULK, True):
        for op in _OPS:
            ours = {"trial": "remote", "op": op, "place": "far", "paged": paged}
            peer = "host memory", ours | {"on_host": True}
            add(f"{where}: {op} {work}", op, size, ours, peer, 0.9, _WIRE)

    for op, verb in ("write", "save"), ("read", "load"):
        ours = {"trial": "checkpoint", "op": op}
        peer = "host memory", ours | {"on_host": True}
        add(f"checkpoint: {verb} 1 GiB", op, _HUGE, ours, peer, None, _CHECKPOINT)
    return rows
