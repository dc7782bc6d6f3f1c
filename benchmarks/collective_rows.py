"""Every collective through torch against gloo, by size, ranks, hosts and load."""

from itertools import product

from benchmarks.contenders import collectives
from benchmarks.contenders.collectives import Setting
from benchmarks.model import MIB, MICROSECONDS, Row, Work

_SIZES = {"4 KiB": 4096, "1 MiB": MIB, "64 MiB": 64 * MIB}
_WORKS = {
    f"{name} {op}": Work(op, size)
    for op in ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast", "send")
    for name, size in _SIZES.items()
} | {"barrier": Work("barrier", 4096)}
_METHOD = (
    'Blocking calls of `torch.distributed` on ordinary float32 tensors, on "ub" and on gloo, with '
    "their results checked. The size is that of a call's largest tensor. A send is half a round "
    "trip, between each pair of neighbours at once. Two hosts have half of the ranks each, and "
    "only softub has a key. Busy means that a process spins on each core."
)


def _row(setting: Setting, name: str, work: Work) -> Row:
    where = "two hosts" if setting.two_hosts else "one host"
    return Row(
        f"{where}, {setting.ranks} ranks, {'busy' if setting.busy else 'idle'}: {name}",
        work,
        collectives.softub(setting),
        collectives.gloo(setting),
        MICROSECONDS,
        1 if setting.two_hosts else 2,
        _METHOD,
    )


ROWS = tuple(
    _row(Setting(ranks, two_hosts, busy), name, work)
    for two_hosts, ranks, busy in product((False, True), (2, 4, 8), (False, True))
    for name, work in _WORKS.items()
)
