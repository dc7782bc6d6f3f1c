"""What is timed. Each function here sets one side of a row up, and `rows` names it."""

import itertools
import os
import random
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

import softub
from benchmarks.cuda.calls import Callee
from benchmarks.cuda.home import open_engine, succeed
from benchmarks.cuda.memory import Memory, verify
from benchmarks.cuda.rows import PAGE
from benchmarks.model import BenchmarkError
from softub.kv import KVCache
from softub.memory import Pool

# The keys and the values of 32 layers.
_TENSORS = 64


class Place(NamedTuple):
    """A Home, and the arguments of `softub.open` that reach it."""

    home: Callee
    options: dict[str, Any]


class Setting(NamedTuple):
    device: str
    places: dict[str, Place]
    # Both last until the end of the row.
    stack: ExitStack
    remarks: list[str]


class Trial(NamedTuple):
    # The bytes are in place when it returns.
    run: Callable[[], object]
    # Changes the source's bytes.
    renew: Callable[[], object]
    check: Callable[[], object]


def torch_copy(setting: Setting, size: int) -> Trial:
    return _by_torch(setting, Memory(size, setting.device), Memory(size, setting.device))


def torch_pinned(setting: Setting, size: int, op: str, paged: bool) -> Trial:
    host = Memory(size, "cpu", paged=paged, pinned=True)
    gpu = _pages(size, setting.device) if paged else Memory(size, setting.device)
    return _by_torch(setting, *((gpu, host) if op == "read" else (host, gpu)))


def remote(
    setting: Setting,
    size: int,
    op: str,
    place: str,
    paged: bool = False,
    allocated: bool = False,
    on_host: bool = False,
) -> Trial:
    home, options = setting.places[place]
    device = "cpu" if on_host else setting.device
    setting.stack.callback(home.call, "end_row")
    lent = home.call("lend", size=size, device=device, paged=paged, allocated=allocated)
    segment = setting.stack.enter_context(softub.open(**options)).import_segment(lent["ticket"])
    if segment.path != options.get("path", "direct"):
        raise BenchmarkError(f"the Home is on the {segment.path} path: {segment.reason}")
    if paged:
        local = _pages(size, device)
        pieces = list(zip(lent["offsets"], local.parts, strict=True))
        run = partial(segment.read_many if op == "read" else segment.write_many, pieces)
    else:
        local = Memory(size, device)
        run = partial(segment.read_into if op == "read" else segment.write, local.tensors[0], 0)

    def check() -> None:
        verify(local.checksum(), home.call("checksum", number=lent["number"]))
        setting.remarks.append(segment.reason)

    renew = partial(home.call, "renew", number=lent["number"]) if op == "read" else local.renew
    return Trial(run, renew, check)


def engine(setting: Setting, size: int) -> Trial:
    home = setting.places["near"].home
    setting.stack.callback(home.call, "end_row")
    lent = home.call("lend_by_engine", size=size, device=setting.device)
    local = _pages(size, setting.device)
    write = setting.stack.enter_context(open_engine(local)).batch_transfer_sync_write
    batch = lent["name"], local.addresses, lent["addresses"], [PAGE] * len(local.parts)
    return Trial(
        lambda: succeed(write(*batch)),
        local.renew,
        lambda: verify(local.checksum(), home.call("checksum", number=lent["number"])),
    )


def managed(setting: Setting, size: int, op: str) -> Trial:
    """As `engine`, but the Home's pages are in host memory."""
    home = setting.places["near"].home
    setting.stack.callback(home.call, "end_row")
    lent, local = home.call("lend_managed", size=size), _pages(size, setting.device)
    move = getattr(setting.stack.enter_context(open_engine(local)), f"batch_transfer_sync_{op}")
    batch = lent["name"], local.addresses, lent["addresses"], [PAGE] * len(local.parts)
    return Trial(
        lambda: succeed(move(*batch)),
        partial(home.call, "renew", number=lent["number"]) if op == "read" else local.renew,
        lambda: verify(local.checksum(), home.call("checksum", number=lent["number"])),
    )


def region(setting: Setting, size: int, op: str) -> Trial:
    borrowed = setting.stack.enter_context(Pool()).alloc(2 * size)
    local, mirror = _pages(size, setting.device), Memory(size, "cpu", paged=True)
    pieces = list(zip(mirror.offsets, local.parts, strict=True))

    def fill() -> None:
        mirror.renew()
        borrowed.write(mirror.tensors[0])

    def check() -> None:
        borrowed.read_into(mirror.tensors[0])
        verify(local.checksum(), mirror.checksum())

    fill()
    if op == "read":
        return Trial(partial(borrowed.read_many, pieces), fill, check)
    return Trial(partial(borrowed.write_many, pieces), local.renew, check)


def cache(setting: Setting, size: int, op: str, pages: int) -> Trial:
    """pages: how many make a block."""
    pages = min(pages, size // PAGE)
    pool, name = setting.stack.enter_context(Pool()), f"blocks-{os.getpid()}"
    setting.stack.callback(KVCache.delete, pool, name)
    kv = setting.stack.enter_context(KVCache(pool, name, size=2 * size, block_bytes=pages * PAGE))
    local, mirror = _pages(size, setting.device), _pages(size, "cpu")
    blocks, mirrored = (_grouped(each.parts, pages) for each in (local, mirror))
    # The cache holds two of these sets, so each put evicts one and stores all of its own.
    key_sets = itertools.cycle([[os.urandom(32) for _ in blocks] for _ in range(4)])
    keys: list[bytes] = []

    def put() -> None:
        keys[:], before = next(key_sets), kv.counters()["stored"]
        kv.put(keys, blocks)
        if kv.counters()["stored"] != before + len(keys):
            raise BenchmarkError(f"a put did not store every block: {kv.counters()}")

    def get(out: list[Any]) -> None:
        if not all(kv.get(keys, out)):
            raise BenchmarkError(f"a get missed: {kv.counters()}")

    def fill() -> None:
        """Leave the wanted blocks scattered among as many others."""
        mirror.renew()
        kv.clear()
        keys[:] = next(key_sets)
        pairs = list(zip(keys + next(key_sets), mirrored * 2, strict=True))
        random.shuffle(pairs)
        kv.put(*zip(*pairs, strict=True))

    def check() -> None:
        if op == "write":
            get(mirrored)
        verify(local.checksum(), mirror.checksum())

    if op == "write":
        put()
        put()
        return Trial(put, local.renew, check)
    fill()
    return Trial(partial(get, blocks), fill, check)


def checkpoint(setting: Setting, size: int, op: str, on_host: bool = False) -> Trial:
    import torch.distributed.checkpoint as dcp

    from softub.torch import Checkpoints

    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    series = Checkpoints(f"{os.getpid()}-{on_host}", setting.stack.enter_context(Pool()), keep=1)
    setting.stack.callback(series.clear)
    local = Memory(size, "cpu" if on_host else setting.device, count=_TENSORS)
    state = {f"layer{n}": tensor.view(torch.bfloat16) for n, tensor in enumerate(local.tensors)}
    saved = 0

    def save() -> None:
        dcp.save(state, storage_writer=series.writer())

    def load() -> None:
        dcp.load(state, storage_reader=series.reader())

    def renew() -> None:
        nonlocal saved
        if op == "write":
            local.renew()
        saved = local.checksum()
        if op == "read":
            local.renew()

    def check() -> None:
        if op == "write":
            local.renew()
            load()
        verify(saved, local.checksum())

    if op == "read":
        save()
    return Trial(load if op == "read" else save, renew, check)


def _by_torch(setting: Setting, target: Memory, source: Memory) -> Trial:
    pairs = list(zip(target.parts, source.parts, strict=True))
    wait = (lambda: None) if setting.device == "cpu" else torch.cuda.current_stream().synchronize

    def run() -> None:
        for to, part in pairs:
            to.copy_(part, non_blocking=True)
        wait()

    return Trial(run, source.renew, lambda: verify(source.checksum(), target.checksum()))


def _pages(size: int, device: str) -> Memory:
    return Memory(size, device, paged=True, count=min(_TENSORS, size // PAGE))


def _grouped(parts: list[torch.Tensor], count: int) -> list[Any]:
    return parts if count == 1 else [parts[n : n + count] for n in range(0, len(parts), count)]
