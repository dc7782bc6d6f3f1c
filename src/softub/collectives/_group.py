"""Groups of ranks, and their collectives."""

import json
import math
import operator
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Literal, Protocol, cast, get_args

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
    checked_range,
    checked_timeout,
    locator_of,
)
from softub._schedules import Algorithm
from softub.collectives import _pairs, _plan
from softub.collectives._calls import Mismatch
from softub.collectives._inbox import Inbox, ring_size
from softub.collectives._offload import Offload, Pending
from softub.collectives._pairs import Pairs, Request
from softub.collectives._planner import Op, Planner, meeting

# Of all that ranks write to each other, and of the programs that they plan.
_VERSION = 3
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
        self._timeout = timeout
        self._failure: Error | None = None
        self._closing = threading.RLock()
        self._held = ExitStack()
        try:
            # Two, so that a collective never waits for a thread in send or recv, nor that for it.
            inbox = Inbox(device, self._rank, self._size, ring_size(self._size))
            self._held.callback(inbox.close)
            pairs_inbox = _pairs.make_inbox(device, self._rank, self._size)
            self._held.callback(pairs_inbox.close)
            hosts = self._join(device, store, [inbox, pairs_inbox])
            self._shape = grid or _plan.shape_of(hosts)
            self._planner = Planner(self._rank, self._shape, _plan.network_of(hosts), algorithm)
            self._pairs = Pairs(pairs_inbox, name)
            self._offload = Offload(inbox, self._planner, name, self._end)
            self._held.callback(lambda: self._pairs.close(cast("Error", self._failure)))
            self._held.callback(lambda: self._offload.close(cast("Error", self._failure)))
            self._offload.run(
                meeting(f"Group(shape={self._shape}, algorithm={algorithm!r})"), timeout
            )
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
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._timeout = checked_timeout(seconds)

    def all_reduce(self, data: Data, op: Op = "sum") -> None:
        """Replace `data`, on every rank, with the same reduction of all ranks' data."""
        self._offload.run(self._planner.all_reduce(data, op), self._timeout)

    def reduce(self, data: Data, root: int, op: Op = "sum") -> None:
        """Replace the root's `data` with the reduction of all ranks'. The others keep theirs."""
        self._offload.run(self._planner.reduce(data, root, op), self._timeout)

    def reduce_scatter(self, out: Data, data: Data, op: Op = "sum") -> None:
        """`data` has a part for each rank. Fill `out` with the reduction of this rank's parts."""
        self._offload.run(self._planner.reduce_scatter(out, data, op), self._timeout)

    def broadcast(self, data: Data, root: int) -> None:
        """Replace every rank's `data` with the root's."""
        self._offload.run(self._planner.broadcast(data, root), self._timeout)

    def all_gather(self, out: Data, data: Data) -> None:
        """Fill `out` with every rank's `data`, in the order of the ranks."""
        self._offload.run(self._planner.all_gather(out, data), self._timeout)

    def gather(self, out: Data | None, data: Data, root: int) -> None:
        """As `all_gather`, but only at the root. The others' `out` is ignored."""
        self._offload.run(self._planner.gather(out, data, root), self._timeout)

    def scatter(self, out: Data, data: Data | None, root: int) -> None:
        """Fill `out` with this rank's part of the root's `data`. The others' `data` is ignored."""
        self._offload.run(self._planner.scatter(out, data, root), self._timeout)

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
        call = self._planner.all_to_all(out, data, out_splits=out_splits, data_splits=data_splits)
        self._offload.run(call, self._timeout)

    def barrier(self) -> None:
        """Return once every rank has called this."""
        self._offload.run(self._planner.barrier(), self._timeout)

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
        self._end(Closed("the group is closed"))

    def _end(self, cause: Error) -> None:
        self._failure = self._failure or cause
        # A second caller must not go on while buffers can still change.
        with self._closing:
            self._held.close()

    def _start(self, collective: str, *args: Any, **options: Any) -> Pending:
        """Start the method of that name. It runs without the GIL, in its turn among all calls."""
        call = getattr(self._planner, collective)(*args, **options)
        return self._offload.start(call, self._timeout)

    def _start_send(self, data: Data, rank: int, tag: int) -> Request:
        return self._request(True, data, operator.index(rank), tag, None)

    def _start_recv(
        self, out: Data, rank: int | None, tag: int, on_filled: Callable[[], None] | None = None
    ) -> Request:
        return self._request(False, out, rank, tag, on_filled)

    def _request(
        self,
        sends: bool,
        data: Data,
        rank: int | None,
        tag: int,
        on_filled: Callable[[], None] | None,
    ) -> Request:
        last = self._size - 1
        peer = None if rank is None else checked_range("rank", rank, 0, last)
        if not -(1 << 63) <= (tag := operator.index(tag)) < 1 << 63:
            raise ValueError(f"tag must fit in 64 bits, got {tag}")
        request = Request(self._pairs, sends, data, peer, tag, on_filled)
        if last == 0 or peer == self._rank:
            verb = "send to" if sends else "recv from"
            raise ValueError(f"rank {self._rank} cannot {verb} itself")
        self._pairs.start(request)
        return request

    def _complete(self, request: Request) -> None:
        self._pairs.wait(request, self.timeout)
        if request.error is not None:
            raise request.error

    def _join(self, device: Device, store: Store, inboxes: list[Inbox]) -> list[str]:
        """Connect to every rank, and return the host of each."""
        rank, size = self._rank, self._size
        mine: dict[str, Any] = {
            "version": _VERSION,
            "size": size,
            "host": split_address(device.address)[0],
            "eid": locator_of(device.eid),
            "identities": [inbox.identity for inbox in inboxes],
        }
        key = f"softub/collectives/{self._name}/"
        store.set(f"{key}{rank}", device._key.seal(f"{key}{rank}", json.dumps(mine)).encode())

        entries = []
        for peer in range(size):
            entry = mine
            if peer != rank:
                place, sender = f"{key}{peer}", f"joining group {self._name!r}: rank {peer}"
                entry = json.loads(device._key.unseal(place, store.get(place).decode(), sender))
            if entry["version"] != _VERSION:
                age = "an older" if entry["version"] < _VERSION else "a newer"
                raise Mismatch(
                    f"joining group {self._name!r}: rank {peer} has {age} version of softub than "
                    f"rank {rank}, and their collectives cannot work together; install the same one"
                )
            if entry["size"] != size:
                raise Mismatch(
                    f"joining group {self._name!r}: its size is {entry['size']} at rank {peer} and "
                    f"{size} at rank {rank}; make them the same"
                )
            entries.append(entry)
        for inbox in inboxes:
            inbox.admit(entry["identities"][0] for entry in entries)
        # Each begins with its successor, so that they do not all ask the same rank at once.
        for peer in (*range(rank + 1, size), *range(rank)):
            self._connect(peer, inboxes, entries[peer]["eid"], entries[peer]["identities"])
        return [str(entry["host"]) for entry in entries]

    def _connect(self, peer: int, inboxes: list[Inbox], eid: str, identities: list[int]) -> None:
        joining = f"joining group {self._name!r}: rank {peer}"
        try:
            for inbox, identity in zip(inboxes, identities, strict=True):
                inbox.connect(peer, eid, identity, self.timeout)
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

    def __repr__(self) -> str:
        return f"<Group {self._name!r}, rank {self._rank} of {self._size}>"
