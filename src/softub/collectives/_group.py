"""Groups of ranks, and their collectives."""

import json
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Literal, Protocol, TypeAlias, cast, get_args

import numpy as np

from softub._base import (
    AccessDenied,
    Closed,
    Error,
    PeerLost,
    Resource,
    Timeout,
    public,
    split_address,
)
from softub._core import (
    Data,
    Device,
    OtherUser,
    VirtualClock,
    can_sum,
    checked_range,
    checked_timeout,
    locator_of,
    reductions,
)
from softub._schedules import Algorithm, choose_algorithm
from softub.collectives import _calls, _plan, _wide
from softub.collectives._calls import (
    NOTHING,
    Bytes,
    Mismatch,
    ReduceOp,
    describe,
    flatten,
    one_for_each,
)
from softub.collectives._exchange import Exchange, outbox_size, piece_size
from softub.collectives._mailbox import Mailbox
from softub.collectives._pairs import Pairs, Request

Op: TypeAlias = reductions.Reduction | Literal["average"]
# Reduces this rank's parts into a result.
_Reducer: TypeAlias = Callable[[Bytes, list[Bytes], ReduceOp], None]

_VERSION = 2
_MAX_RANKS = 256
_LEAST_AUTO_TIMEOUT = 300.0


class Store(Protocol):
    def set(self, key: str, value: bytes, /) -> object: ...
    def get(self, key: str, /) -> bytes: ...


@public("softub.collectives")
class Group(Resource):
    """One rank of `size` that compute together. Making it waits for all the others.

    store: where the ranks meet. Its `get` waits for the key, as that of a torch Store does.
    name: tells this group from any other that uses, or has used, the same store.
    timeout: how long a call waits for another rank to do its next part. None is for ever.
        By default it outlasts the device's: it is twice that, and at least 300 s.
    shape: the ranks as a grid, whose last dimension joins the nearest. By default, by their hosts.
    algorithm: insists on one, instead of choosing by size and shape.

    One thread at a time may call collectives, and any threads may send and receive meanwhile.
    A collective that fails once it has begun, other than with Mismatch, ends the group for all.
    """

    def __init__(
        self,
        device: Device,
        rank: int,
        size: int,
        store: Store,
        *,
        name: str = "world",
        timeout: float | Literal["auto"] | None = "auto",
        shape: Sequence[int] | None = None,
        algorithm: Algorithm | None = None,
    ) -> None:
        self._size = checked_range("size", size, 1, _MAX_RANKS)
        self._rank = checked_range("rank", rank, 0, self._size - 1)
        if timeout == "auto":
            timeout = max(2 * device.timeout, _LEAST_AUTO_TIMEOUT)
        checked_timeout(timeout)
        grid = None if shape is None else tuple(map(operator.index, shape))
        if grid is not None and (min(grid, default=0) < 1 or math.prod(grid) != size):
            raise ValueError(f"shape must be sides that multiply to {size}, got {shape}")
        if algorithm not in (None, *get_args(Algorithm)):
            choices = ", ".join(get_args(Algorithm))
            raise ValueError(f"algorithm must be one of {choices}, got {algorithm!r}")
        if isinstance(device._clock, VirtualClock):
            raise ValueError(
                "a group's ranks wait in real time, and this device is in virtual time; "
                "simulate the collective as a workload instead"
            )
        self._name = name
        self._algorithm = algorithm
        self._piece = piece_size(self._size)
        # Tells the device that this thread will drive its progress between copies.
        self._attend = device._native.attend
        self._busy = threading.Lock()
        self._failure: Error | None = None
        self._closing = threading.RLock()
        self._held = ExitStack()
        try:
            hosts = self._join(device, store, timeout)
            self._network = _plan.network_of(hosts)
            self._shape = grid or _plan.shape_of(hosts)
            self._collective(f"Group(shape={self._shape}, algorithm={algorithm!r})", lambda: None)
        except BaseException:
            self.close()
            raise

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def timeout(self) -> float | None:
        return self._mailbox.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._mailbox.timeout = checked_timeout(seconds)

    def all_reduce(self, data: Data, op: Op = "sum") -> None:
        """Replace `data`, on every rank, with the same reduction of all ranks' data."""
        memory, dtype = flatten(data, writable=True)

        def run(result: Bytes, _: list[Bytes], how: ReduceOp) -> None:
            moves = self._moves("all-reduce", len(memory))
            for chunks in self._slices(result):
                self._exchange.run(moves, chunks, chunks, how)

        call = f"all_reduce({describe(memory, dtype)}, op={op!r})"
        self._reduce(call, run, memory, [memory], _calls.reduction(op, dtype, self._size))

    def reduce(self, data: Data, root: int, op: Op = "sum") -> None:
        """Replace the root's `data` with the reduction of all ranks'. The others keep theirs."""
        at_root = checked_range("root", root, 0, self._size - 1) == self._rank
        memory, dtype = flatten(data, writable=at_root)

        def run(_: Bytes, parts: list[Bytes], how: ReduceOp) -> None:
            moves = self._moves("reduce", len(memory), root)
            for chunks in self._slices(parts[0]):
                self._exchange.run(moves, chunks, chunks if at_root else [None] * self._size, how)

        call = f"reduce({describe(memory, dtype)}, root={root}, op={op!r})"
        how = _calls.reduction(op, dtype, self._size)
        self._reduce(call, run, memory if at_root else NOTHING, [memory], how)

    def reduce_scatter(self, out: Data, data: Data, op: Op = "sum") -> None:
        """`data` has a part for each rank. Fill `out` with the reduction of this rank's parts."""
        mine, dtype = flatten(out, writable=True)
        parts = one_for_each("data", data, (mine, dtype), self._size)
        how = _calls.reduction(op, dtype, self._size)
        if mine.ctypes.data != parts[self._rank].ctypes.data:
            # Results would overwrite such a part before it has been used.
            parts = [part.copy() if np.may_share_memory(mine, part) else part for part in parts]

        def run(whole: Bytes, parts: list[Bytes], how: ReduceOp) -> None:
            moves = self._moves("reduce-scatter", len(mine) * self._size)
            targets: list[Bytes | None] = [None] * self._size
            for piece in self._pieces(len(whole)):
                result = targets[self._rank] = whole[piece]
                chunks = self._exchange.run(moves, [part[piece] for part in parts], targets, how)
                if chunks[self._rank] is not result:
                    result[:] = chunks[self._rank]

        call = f"reduce_scatter({describe(mine, dtype)} each, op={op!r})"
        self._reduce(call, run, mine, parts, how)

    def broadcast(self, data: Data, root: int) -> None:
        """Replace every rank's `data` with the root's."""
        at_root = checked_range("root", root, 0, self._size - 1) == self._rank
        memory, dtype = flatten(data, writable=not at_root)

        def work() -> None:
            moves = self._moves("broadcast", len(memory), root)
            for chunks in self._slices(memory):
                self._exchange.run(moves, chunks, chunks)

        self._collective(f"broadcast({describe(memory, dtype)}, root={root})", work)

    def all_gather(self, out: Data, data: Data) -> None:
        """Fill `out` with every rank's `data`, in the order of the ranks."""
        mine, dtype = flatten(data, writable=False)
        parts = one_for_each("out", out, (mine, dtype), self._size)

        def work() -> None:
            parts[self._rank][:] = mine
            self._copy("all-gather", parts)

        self._collective(f"all_gather({describe(mine, dtype)} each)", work)

    def gather(self, out: Data | None, data: Data, root: int) -> None:
        """As `all_gather`, but only at the root. The others' `out` is ignored."""
        mine, dtype = flatten(data, writable=False)
        parts = self._parts_at_root("out", out, (mine, dtype), root)

        def work() -> None:
            if root == self._rank:
                parts[root][:] = mine
            self._copy("gather", parts, root)

        self._collective(f"gather({describe(mine, dtype)} each, root={root})", work)

    def scatter(self, out: Data, data: Data | None, root: int) -> None:
        """Fill `out` with this rank's part of the root's `data`. The others' `data` is ignored."""
        mine, dtype = flatten(out, writable=True)
        parts = self._parts_at_root("data", data, (mine, dtype), root)

        def work() -> None:
            self._copy("scatter", parts, root)
            if root == self._rank:
                mine[:] = parts[root]

        self._collective(f"scatter({describe(mine, dtype)} each, root={root})", work)

    def all_to_all(
        self,
        out: Data,
        data: Data,
        *,
        out_splits: Sequence[int] | None = None,
        data_splits: Sequence[int] | None = None,
    ) -> None:
        """Send `data_splits[r]` rows of `data` to each rank r, and get `out_splits[r]` from it.

        Rows lie along the first dimension. Splits that are left out are equal.
        """
        target, out_type = flatten(out, writable=True)
        source, dtype = flatten(data, writable=False)
        if _calls.name_of(out_type) != _calls.name_of(dtype):
            raise ValueError(f"out has elements of {out_type} and data of {dtype}; use one type")
        if np.may_share_memory(target, source):
            raise ValueError("all_to_all cannot work in place; give it an `out` of its own")
        outs = _calls.split("out_splits", out, target, out_splits, self._size)
        parts = _calls.split("data_splits", data, source, data_splits, self._size)
        call = f"all_to_all({_calls.name_of(dtype)})"
        self._collective(call, lambda: self._exchange.all_to_all(outs, parts))

    def barrier(self) -> None:
        """Return once every rank has called this."""
        self._collective("barrier()", lambda: None)

    def send(self, data: Data, rank: int, *, tag: int = 0) -> None:
        """Return once `rank` has received `data`. A send that raises is never received."""
        self._complete(self._start_send(data, rank, tag))

    def recv(self, out: Data, rank: int | None = None, *, tag: int = 0) -> int:
        """Fill `out` with the oldest message with this tag from `rank`, or from any rank.

        Return the rank that sent it.
        """
        request = self._start_recv(out, rank, tag)
        self._complete(request)
        assert request.peer is not None
        return request.peer

    def close(self) -> None:
        """Leave the group. Calls in other threads raise Closed, and other ranks' PeerLost."""
        self._failure = self._failure or Closed("the group is closed")
        # A second caller must not go on while reads can still land.
        with self._closing:
            self._held.close()

    def _start_send(self, data: Data, rank: int, tag: int) -> Request:
        request = self._request("send to", flatten(data, writable=False), operator.index(rank), tag)
        self._pairs.start_send(request)
        return request

    def _start_recv(
        self, out: Data, rank: int | None, tag: int, on_filled: Callable[[], None] | None = None
    ) -> Request:
        request = self._request("recv from", flatten(out, writable=True), rank, tag)
        request.on_filled = on_filled
        self._pairs.start_recv(request)
        return request

    def _request(self, verb: str, data: tuple[Bytes, str], rank: int | None, tag: int) -> Request:
        last = self._size - 1
        peer = None if rank is None else checked_range("rank", rank, 0, last)
        if last == 0 or peer == self._rank:
            raise ValueError(f"rank {self._rank} cannot {verb} itself")
        if not -(1 << 63) <= operator.index(tag) < 1 << 63:
            raise ValueError(f"tag must fit in 64 bits, got {tag}")
        other = "any rank" if peer is None else f"rank {peer}"
        return Request(f"{verb} {other}", *data, peer, operator.index(tag))

    def _complete(self, request: Request) -> None:
        self._pairs.wait(request, self.timeout)
        if request.error is not None:
            raise request.error

    def _join(self, device: Device, store: Store, timeout: float | None) -> list[str]:
        """Connect to every rank, and return the host of each."""
        rank, size = self._rank, self._size
        # Two, so that a collective never waits for a thread in send or recv to pass messages on.
        self._mailbox = Mailbox(device, rank, size, outbox_size(size), timeout)
        self._held.callback(self._mailbox.close)
        self._pairs = Pairs(device, rank, size, self._name)
        self._held.callback(lambda: self._pairs.end(cast("Error", self._failure)))
        self._exchange = Exchange(self._mailbox, size)
        mine = {
            "version": _VERSION,
            "size": size,
            "host": split_address(device.address)[0],
            "eid": locator_of(device.eid),
            "identities": [self._mailbox.identity, self._pairs.identity],
        }
        key = f"softub/collectives/{self._name}/"
        store.set(f"{key}{rank}", device._key.seal(f"{key}{rank}", json.dumps(mine)).encode())

        entries = []
        for peer in range(size):
            entry = mine
            if peer != rank:
                place, sender = f"{key}{peer}", f"joining group {self._name!r}: rank {peer}"
                entry = json.loads(device._key.unseal(place, store.get(place).decode(), sender))
            for field in ("version", "size"):
                if entry[field] != mine[field]:
                    raise Mismatch(
                        f"joining group {self._name!r}: its {field} is {entry[field]} at rank "
                        f"{peer} and {mine[field]} at rank {rank}; make them the same"
                    )
            entries.append(entry)
        # Each begins with its successor, so that they do not all ask the same rank at once.
        for peer in (*range(rank + 1, size), *range(rank)):
            self._connect(peer, entries[peer]["eid"], entries[peer]["identities"])
        return [str(entry["host"]) for entry in entries]

    def _connect(self, peer: int, eid: str, identities: list[int]) -> None:
        joining = f"joining group {self._name!r}: rank {peer}"
        try:
            for messenger, identity in zip((self._mailbox, self._pairs), identities, strict=True):
                messenger.connect(peer, eid, identity, self.timeout)
        except OtherUser:
            raise
        except (PeerLost, AccessDenied) as error:
            raise PeerLost(
                f"{joining} is lost ({error}). If the store has held a group of this name before, "
                "choose another name"
            ) from None
        except Timeout:
            raise Timeout(
                f"{joining} has not answered in {self.timeout:g} s; check that it runs, or raise "
                "the group's timeout"
            ) from None

    def _reduce(
        self, call: str, run: _Reducer, result: Bytes, parts: list[Bytes], how: ReduceOp
    ) -> None:
        if how.divisor == 1:
            self._collective(call, lambda: run(result, parts, how))
            return
        # An average goes slice by slice, so that looking for large values also fills the cache.
        length = self._piece * self._size // len(parts)

        def is_large(at: int) -> bool:
            return not all(can_sum(part[at : at + length], how.code, self._size) for part in parts)

        def average(any_large: bool) -> None:
            for at in range(0, len(parts[0]), length):
                if at:
                    any_large = self._exchange.agree(call, is_large(at))
                sliced = result[at : at + length], [part[at : at + length] for part in parts]
                if any_large:
                    self._average_widely(run, *sliced, how.dtype)
                else:
                    run(*sliced, how)

        self._flagged_collective(call, average, is_large(0))

    def _average_widely(self, run: _Reducer, result: Bytes, parts: list[Bytes], dtype: str) -> None:
        how = _calls.reduction("sum", _wide.sum_type(dtype), self._size)
        wide = [_wide.widen(part, dtype, self._size) for part in parts]
        sums = wide[self._rank if len(wide) > 1 else 0]
        run(sums, wide, how)
        if len(result):
            result[:] = _wide.average(sums, dtype, self._size)

    def _collective(self, call: str, work: Callable[[], None]) -> None:
        self._flagged_collective(call, lambda _: work(), False)

    def _flagged_collective(self, call: str, work: Callable[[bool], None], flag: bool) -> None:
        """`work` is told whether any rank has set its flag."""
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("another thread is in a collective of this group; call them in turn")
        try:
            self._attend(True)
            if self._failure is None:
                try:
                    work(self._exchange.agree(call, flag))
                except Mismatch:
                    self._exchange.finish()
                    raise
                self._exchange.finish()
                return
        except Mismatch:
            raise
        except BaseException as error:
            self._abort(error)
            if not isinstance(error, Error):
                raise
        finally:
            self._attend(False)
            self._busy.release()
        assert self._failure is not None
        raise _calls.explained(call, self._name, self._failure)

    def _abort(self, error: BaseException) -> None:
        """The ranks are out of step for good, so let none of them wait for this one."""
        try:
            if self._failure is None:
                told = isinstance(error, PeerLost | Timeout)
                why = str(error) if told else f"rank {self._rank} was stopped by {error!r}"
                kind = type(error) if isinstance(error, Error) else Closed
                self._failure = kind(f"{why}. The group has ended; make a new one")
                with suppress(Error):
                    self._mailbox.abort(why, late=isinstance(error, Timeout))
        finally:
            with suppress(Error):
                self.close()

    def _parts_at_root(
        self, name: str, data: Data, mine: tuple[Bytes, str], root: int
    ) -> list[Bytes]:
        if checked_range("root", root, 0, self._size - 1) == self._rank:
            return one_for_each(name, data, mine, self._size)
        return [mine[0] if rank == self._rank else NOTHING for rank in range(self._size)]

    def _moves(self, pattern: _plan.Pattern, nbytes: int, root: int = 0) -> list[_plan.Move]:
        algorithm = self._algorithm or choose_algorithm(self._shape, nbytes, self._network)
        return _plan.moves(pattern, algorithm, self._shape, self._rank, operator.index(root))

    def _pieces(self, nbytes: int) -> Iterator[slice]:
        return (slice(at, at + self._piece) for at in range(0, nbytes, self._piece))

    def _slices(self, memory: Bytes) -> Iterator[list[Bytes]]:
        """The chunks of each run of `memory`. They end on cache lines, and so on elements."""
        size = self._size
        for start in range(0, len(memory), self._piece * size):
            whole = memory[start : start + self._piece * size]
            each = -(-len(whole) // (64 * size)) * 64
            yield [whole[rank * each : (rank + 1) * each] for rank in range(size)]

    def _copy(self, pattern: _plan.Pattern, parts: list[Bytes], root: int = 0) -> None:
        each = len(parts[self._rank])
        moves = self._moves(pattern, each * self._size, root)
        for piece in self._pieces(each):
            chunks = [part[piece] for part in parts]
            self._exchange.run(moves, chunks, chunks)

    def __repr__(self) -> str:
        return f"<Group {self._name!r}, rank {self._rank} of {self._size}>"
