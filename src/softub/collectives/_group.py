"""Groups of ranks, and their collectives."""

import json
import math
import operator
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal, Protocol, TypeAlias, get_args

import numpy as np

from softub._base import (
    AccessDenied,
    Closed,
    Error,
    LimitReached,
    PeerLost,
    Resource,
    Timeout,
    public,
)
from softub._core import (
    Data,
    Device,
    OtherUser,
    VirtualClock,
    checked_range,
    checked_timeout,
    divide,
    reductions,
)
from softub._schedules import Algorithm, choose_algorithm
from softub.collectives import _calls, _plan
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
from softub.collectives._pairs import Pairs

Op: TypeAlias = reductions.Reduction | Literal["average"]

_VERSION = 2
_MAX_RANKS = 256


class Store(Protocol):
    def set(self, key: str, value: bytes, /) -> object: ...
    def get(self, key: str, /) -> bytes: ...


@public("softub.collectives")
class Group(Resource):
    """One rank of `size` that compute together. Making it waits for all the others.

    store: where the ranks meet. Its `get` waits for the key, as that of a torch Store does.
    name: tells this group from any other that uses, or has used, the same store.
    timeout: how long a call waits for another rank to do its next part. None is for ever.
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
        timeout: float | None = 300.0,
        shape: Sequence[int] | None = None,
        algorithm: Algorithm | None = None,
    ) -> None:
        self._size = checked_range("size", size, 1, _MAX_RANKS)
        self._rank = checked_range("rank", rank, 0, self._size - 1)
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
        with ExitStack() as held:
            hosts = self._join(device, store, timeout, held)
            self._held = held.pop_all()
        self._network = _plan.network_of(hosts)
        self._shape = grid or _plan.shape_of(hosts)
        try:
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
        return self._mailboxes[0].timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        for mailbox in self._mailboxes:
            mailbox.timeout = checked_timeout(seconds)

    def all_reduce(self, data: Data, op: Op = "sum") -> None:
        """Replace `data`, on every rank, with the same reduction of all ranks' data."""
        memory, dtype = flatten(data, writable=True)
        how = _calls.reduction(op, dtype)

        def work() -> None:
            moves = self._moves("all-reduce", len(memory))
            for whole, chunks in self._slices(memory):
                self._exchange.run(moves, chunks, chunks, how)
                self._average(whole, op, how)

        self._collective(f"all_reduce({describe(memory, dtype)}, op={op!r})", work)

    def reduce(self, data: Data, root: int, op: Op = "sum") -> None:
        """Replace the root's `data` with the reduction of all ranks'. The others keep theirs."""
        at_root = checked_range("root", root, 0, self._size - 1) == self._rank
        memory, dtype = flatten(data, writable=at_root)
        how = _calls.reduction(op, dtype)

        def work() -> None:
            moves = self._moves("reduce", len(memory), root)
            for whole, chunks in self._slices(memory):
                self._exchange.run(moves, chunks, chunks if at_root else [None] * self._size, how)
                if at_root:
                    self._average(whole, op, how)

        self._collective(f"reduce({describe(memory, dtype)}, root={root}, op={op!r})", work)

    def reduce_scatter(self, out: Data, data: Data, op: Op = "sum") -> None:
        """`data` has a part for each rank. Fill `out` with the reduction of this rank's parts."""
        mine, dtype = flatten(out, writable=True)
        parts = one_for_each("data", data, (mine, dtype), self._size)
        how = _calls.reduction(op, dtype)
        if mine.ctypes.data != parts[self._rank].ctypes.data:
            # Results would overwrite such a part before it has been used.
            parts = [part.copy() if np.may_share_memory(mine, part) else part for part in parts]

        def work() -> None:
            moves = self._moves("reduce-scatter", len(mine) * self._size)
            targets: list[Bytes | None] = [None] * self._size
            for piece in self._pieces(len(mine)):
                result = targets[self._rank] = mine[piece]
                chunks = self._exchange.run(moves, [part[piece] for part in parts], targets, how)
                if chunks[self._rank] is not result:
                    result[:] = chunks[self._rank]
                self._average(result, op, how)

        self._collective(f"reduce_scatter({describe(mine, dtype)} each, op={op!r})", work)

    def broadcast(self, data: Data, root: int) -> None:
        """Replace every rank's `data` with the root's."""
        at_root = checked_range("root", root, 0, self._size - 1) == self._rank
        memory, dtype = flatten(data, writable=not at_root)

        def work() -> None:
            moves = self._moves("broadcast", len(memory), root)
            for _, chunks in self._slices(memory):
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
        """Return once `rank` has received `data`."""
        memory, dtype = flatten(data, writable=False)
        with self._point_to_point("send to", operator.index(rank), tag):
            self._pairs.send(memory, dtype, operator.index(rank), operator.index(tag))

    def recv(self, out: Data, rank: int | None = None, *, tag: int = 0) -> int:
        """Fill `out` with the oldest message with this tag from `rank`, or from any rank.

        Return the rank that sent it.
        """
        memory, dtype = flatten(out, writable=True)
        peer = None if rank is None else operator.index(rank)
        with self._point_to_point("recv from", peer, tag):
            return self._pairs.recv(memory, dtype, peer, operator.index(tag))

    def close(self) -> None:
        """Leave the group. Calls in other threads raise Closed, and other ranks' PeerLost."""
        self._failure = self._failure or Closed("the group is closed")
        self._held.close()

    def _join(
        self, device: Device, store: Store, timeout: float | None, held: ExitStack
    ) -> list[str]:
        """Connect to every rank, and return the host of each."""
        rank, size = self._rank, self._size
        outbox = held.enter_context(device.alloc(outbox_size(size), "r"))
        # Two, so that a collective never waits for a thread in send or recv to pass messages on.
        self._mailboxes = [Mailbox(device, rank, size, timeout) for _ in range(2)]
        for mailbox in self._mailboxes:
            held.callback(mailbox.close)
        self._exchange = Exchange(self._mailboxes[0], outbox, size)
        self._pairs = Pairs(device, self._mailboxes[1])
        # Whoever can read the store may be another user, so it gets no ticket.
        label = f"softub-collectives/{secrets.token_hex(8)}"
        tickets = [outbox.grant(), *(mailbox.jetty.grant() for mailbox in self._mailboxes)]
        for number, ticket in enumerate(tickets):
            device.publish(f"{label}/{number}", ticket)
            held.callback(_withdraw, device, f"{label}/{number}")
        mine = {
            "version": _VERSION,
            "size": size,
            "host": device.address.partition(":")[0],
            "eid": device.eid,
            "label": label,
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
            self._connect(device, peer, entries[peer], held)
        return [str(entry["host"]) for entry in entries]

    def _connect(self, device: Device, peer: int, entry: Data, held: ExitStack) -> None:
        try:
            segment, *jetties = (
                device.fetch(entry["eid"], f"{entry['label']}/{number}")
                for number in range(1 + len(self._mailboxes))
            )
            outbox = held.enter_context(device.import_segment(segment))
            for mailbox, ticket in zip(self._mailboxes, jetties, strict=True):
                mailbox.connect(peer, device.import_jetty(ticket), outbox)
        except OtherUser:
            raise
        except (PeerLost, AccessDenied) as error:
            raise PeerLost(
                f"joining group {self._name!r}: rank {peer} is lost ({error}). If the store has "
                "held a group of this name before, choose another name"
            ) from None

    def _collective(self, call: str, work: Callable[[], None]) -> None:
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("another thread is in a collective of this group; call them in turn")
        try:
            self._attend(True)
            if self._failure is None:
                try:
                    self._exchange.agree(call)
                    work()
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
        raise self._explained(call, self._failure)

    def _abort(self, error: BaseException) -> None:
        """The ranks are out of step for good, so let none of them wait for this one."""
        if self._failure is not None:
            return
        told = isinstance(error, PeerLost | Timeout)
        why = str(error) if told else f"rank {self._rank} was stopped by {error!r}"
        kind = type(error) if isinstance(error, Error) else Closed
        self._failure = kind(f"{why}. The group has ended; make a new one")
        try:
            with suppress(Error):
                self._mailboxes[0].abort(why, late=isinstance(error, Timeout))
        finally:
            with suppress(Error):
                self.close()

    @contextmanager
    def _point_to_point(self, verb: str, rank: int | None, tag: int) -> Iterator[None]:
        last = self._size - 1
        if last == 0 if rank is None else checked_range("rank", rank, 0, last) == self._rank:
            raise ValueError(f"rank {self._rank} cannot {verb} itself")
        if not -(1 << 63) <= operator.index(tag) < 1 << 63:
            raise ValueError(f"tag must fit in 64 bits, got {tag}")
        try:
            yield
        except (Closed, LimitReached, PeerLost, Timeout) as error:
            other = "any rank" if rank is None else f"rank {rank}"
            raise self._explained(f"{verb} {other}", self._failure or error) from None

    def _explained(self, call: str, cause: Error | None) -> Error:
        assert cause is not None
        return type(cause)(f"{call} in group {self._name!r}: {cause}")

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

    def _slices(self, memory: Bytes) -> Iterator[tuple[Bytes, list[Bytes]]]:
        """Runs of `memory`, each with its chunks. Those end on cache lines, and so on elements."""
        size = self._size
        for start in range(0, len(memory), self._piece * size):
            whole = memory[start : start + self._piece * size]
            each = -(-len(whole) // (64 * size)) * 64
            yield whole, [whole[rank * each : (rank + 1) * each] for rank in range(size)]

    def _copy(self, pattern: _plan.Pattern, parts: list[Bytes], root: int = 0) -> None:
        each = len(parts[self._rank])
        moves = self._moves(pattern, each * self._size, root)
        for piece in self._pieces(each):
            chunks = [part[piece] for part in parts]
            self._exchange.run(moves, chunks, chunks)

    def _average(self, memory: Bytes, op: Op, how: ReduceOp) -> None:
        if op == "average":
            divide(memory, how.code, self._size)

    def __repr__(self) -> str:
        return f"<Group {self._name!r}, rank {self._rank} of {self._size}>"


def _withdraw(device: Device, label: str) -> None:
    with suppress(Closed):
        device.publish(label, None)
