"""What two hosts get with default settings, and on networks that are shared, long or crowded."""

import os
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

from benchmarks import hosts
from benchmarks.contenders import mooncake, ucx
from benchmarks.contenders.two_hosts import TOPOLOGY, Runs, Setting, contender
from benchmarks.ends import BLOCK, PAGE
from benchmarks.model import (
    GB_PER_SECOND,
    MIB,
    MICROSECONDS,
    MILLISECONDS,
    PERCENT,
    Contender,
    Row,
    Work,
)

_HOSTS = (
    "Two hosts are network namespaces joined by a veth pair at an MTU of 1500. softub has a key "
    "unless the row says otherwise, and of the peers only TLS encrypts. Every library is called "
    "from Python between heap buffers, with one operation in flight, and has its bytes checked."
)
_BUSY = "The same, while a process spins on each core."
_CUBIC = "The same, with cubic as every TCP connection's congestion control, as most machines have."
_BLOCKS = (
    "One `batch_transfer_sync_write` to shuffled places, against one NIXL request that is prepared "
    "once and posted again."
)
_LIKE_NIXL = (
    "One program, with and without `softub run --nixl`: a request that is prepared once, then "
    "posted and polled again and again."
)
_FIRST = (
    "From first hearing of the target until 8 B have reached each of its registrations. softub's "
    "time includes asking for them. NIXL is handed its metadata, and only loads it."
)
_WRITERS = (
    "Each writer is a process that repeats a blocking write of 1 MiB to its own part of the "
    "target's buffer. A preloaded library stands for `rmem_max` and `wmem_max` of 212992."
)
_FABRIC = (
    f"Blocking `write` through three switches of `{TOPOLOGY}`, with one part on each host and "
    "sealed trunks between them, against the same on the flat wire."
)
_SHARED = (
    "Blocking writes of 16 MiB beside one endless TCP flow, through a router whose `tbf` passes "
    "1 Gbit/s. A share is payload over that rate."
)
_RESENT = (
    "The senders' `retransmits` and the kernel's retransmissions on their TCP sockets, over their "
    "UDP packets and those sockets' data segments."
)
_LONG = (
    "Blocking writes of 32 MiB through a forwarder that holds each packet between two TUN devices, "
    "with socket buffers capped as by `rmem_max` and `wmem_max` of 212992."
)

_KEYED, _KEYLESS, _LOADED = Setting(), Setting(keyed=False), Setting(busy=True)
_BULK = [(f"{size} MiB {op}", Work(op, size * MIB)) for op in ("write", "read") for size in (1, 64)]
_GBS = GB_PER_SECOND
_UCX_TCP = {"UCX_TLS": "tcp"}


def _softub(setting: Setting, library: str = "softub") -> Contender:
    return contender("softub", library, setting)


def _mooncake(setting: Setting) -> Contender:
    return contender("Mooncake TCP", "mooncake", setting, {"defaults": {}, "tuned": mooncake.TUNED})


def _nixl(setting: Setting) -> Contender:
    variants = {"defaults": _UCX_TCP, "tuned": _UCX_TCP | ucx.LARGE_SEGMENTS}
    return contender("NIXL", "nixl", setting, variants)


def _two_hosts() -> Iterator[Row]:
    def row(name: str, *rest: Any) -> Row:
        return Row(f"two hosts: {name}", *rest)

    ours, engine = _softub(_KEYED), _softub(_KEYED, "engine")
    nixl = _nixl(_KEYED)
    # The first release's 1.6x, less a tenth.
    yield row("8 B write", Work("write", 8), ours, nixl, MICROSECONDS, 1.44, _HOSTS)
    cubic = Setting(congestion_control="cubic")
    for prefix, setting, how in ("", _KEYED, _HOSTS), ("cubic, ", cubic, _CUBIC):
        sealing, tls = _softub(setting), contender("TLS", "tls", setting)
        rivals = (_mooncake(setting), 1.5), (_nixl(setting), 1), (tls, 2)
        for (name, work), (peer, target) in product(_BULK, rivals):
            yield row(prefix + name, work, sealing, peer, _GBS, target, how)
    for name, work in _BULK:
        yield row(f"no key, {name}", work, _softub(_KEYLESS), _mooncake(_KEYLESS), _GBS, 2, _HOSTS)
    for name, work in _BULK:
        yield row(f"busy, {name}", work, _softub(_LOADED), _mooncake(_LOADED), _GBS, 1, _BUSY)

    work = Work("blocks", 2048 * BLOCK)
    yield row("engine, 2,048 blocks of 64 KiB", work, engine, nixl, _GBS, 1, _BLOCKS)
    like_nixl = _softub(_KEYED, "like nixl")
    yield row("as NIXL, 2,048 blocks of 64 KiB", work, like_nixl, nixl, _GBS, 1, _LIKE_NIXL)
    yield row("as NIXL, 1 MiB read", Work("read", MIB), like_nixl, nixl, _GBS, 1, _LIKE_NIXL)
    work = Work("first batch", 2000 * PAGE)
    yield row(
        "engine, first batch to 2,000 registrations", work, engine, nixl, MILLISECONDS, 1, _FIRST
    )

    for name, usual, target in ("", False, 1), (", rmem_max 212992", True, 0.8):
        setting = Setting(keyed=False, initiators=8, usual_buffers=usual, seconds=0.4)
        sides = _softub(setting), contender("TCP", "tcp", setting)
        yield row(f"8 writers, no key{name}", Work("write", MIB), *sides, _GBS, target, _WRITERS)

    sides = _softub(_KEYED, "fabric"), contender("softub, flat wire", "softub", _KEYED)
    yield row("managed fabric, 8 B", Work("write", 8), *sides, MICROSECONDS, 0.33, _FABRIC)
    yield row("managed fabric, 1 MiB", Work("write", MIB), *sides, _GBS, 0.6, _FABRIC)


def _shared_links() -> Iterator[Row]:
    for milliseconds, control in (50, None), (5, None), (5, "cubic"):
        link = partial(hosts.bottleneck, milliseconds)
        name = f"network: 1 Gbit/s shared with {control or 'TCP'}, {milliseconds} ms queue"
        yield from _shared(name, Setting(link, rival=True, congestion_control=control, seconds=2))


def _shared(name: str, setting: Setting) -> Iterator[Row]:
    runs, work = Runs(setting), Work("write", 16 * MIB)
    for whose, rate in (
        ("softub", lambda run: work.size / run.cost),
        ("TCP", lambda run: run.rival_rate),
    ):
        share = runs.contender(lambda run, rate=rate: 8 * rate(run) / hosts.BOTTLENECK_BITS)
        yield Row(
            f"{name}, {whose}'s share", work, share, None, PERCENT, 100 / 3, _SHARED, floor=True
        )
    resent = runs.contender(lambda run: run.resent)
    yield Row(f"{name}, resent", work, resent, None, PERCENT, 5, _RESENT)


def _long_link() -> Iterator[Row]:
    setting = Setting(hosts.delayed, usual_buffers=True, seconds=0.8)
    name = f"network: {hosts.ROUND_TRIP_MILLISECONDS} ms round trip, rmem_max 212992"
    sides = _softub(setting), contender("TCP", "tcp", setting)
    yield Row(name, Work("write", 32 * MIB), *sides, _GBS, 0.5, _LONG)


def _crowd() -> Iterator[Row]:
    for name, usual in ("", False), (", rmem_max 212992", True):
        runs = Runs(Setting(initiators=64, usual_buffers=usual, seconds=0.8))
        resent, work = runs.contender(lambda run: run.resent), Work("write", MIB)
        yield Row(f"network: 64 senders{name}, resent", work, resent, None, PERCENT, None, _RESENT)


ROWS = (
    *_two_hosts(),
    *(_shared_links() if shutil.which("ip") and shutil.which("tc") else ()),
    *(_long_link() if os.access("/dev/net/tun", os.R_OK | os.W_OK) else ()),
    *_crowd(),
)
