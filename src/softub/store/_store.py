"""The handle on a store."""

import enum
import operator
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar, overload

from softub._base import Closed, InvalidSetting, LimitReached, Resource, Timeout, public
from softub._core import Data, StoreBatch, checked_timeout, deadline_after
from softub.memory import SHARD_PREFIX, Pool
from softub.store._arguments import Buffers, Key, Keys, Verb, make_batch
from softub.store._errors import ObjectTooLarge, StoreFull, StoreUnavailable
from softub.store._members import number_of, prefix_of
from softub.store._shards import Shards, checked_store_name, delete_family, time_left
from softub.store._sizing import Sizing

_THREADS = 4
_MAX_PENDING = 4096
_MAX_OFFSET = 1 << 62
_WRONG_SIZE = 6

_T = TypeVar("_T")


@public("softub.store")
class Outcome(enum.IntEnum):
    """What a put did with one key. It is true if the store then had the key."""

    UNAVAILABLE = 0
    STORED = 1
    EXISTS = 2
    FULL = 3
    TOO_LARGE = 4
    # A `clear` or a `remove` has overtaken it.
    DROPPED = 5

    def __bool__(self) -> bool:
        return 0 < self._value_ <= 2


# By the native batch's outcomes.
_OUTCOMES = tuple(Outcome)
FOUND = False, True, True, False, False, False, False, False


@public("softub.store")
class Store(Resource):
    """Objects by key, shared by every process that gives the same name and pool.

    Any thread may use it. It stays until `delete`, and evicts what was used longest ago.

    size: how much of the pool to take; "all" for all the room that its lenders have, now and
        later; or None to open a store that exists.
    copies: 2 puts each object on two lenders.
    """

    def __init__(
        self, name: str, pool: Pool, *, size: int | str | None = None, copies: int = 1
    ) -> None:
        self._name, self._pool = checked_store_name(pool, name), pool
        self._copies = _checked_copies(copies)
        sizing = None if size is None else Sizing.of(size, self._copies)
        self._shards = Shards(pool, name, sizing, "store", "softub.store")
        self._threads = ThreadPoolExecutor(_THREADS, "softub")
        self._has_warned = False
        self._lock = threading.Lock()
        self._pending: set[Future[Any]] = set()

    @property
    def name(self) -> str:
        return self._name

    @property
    def pool(self) -> Pool:
        return self._pool

    def put(
        self,
        key: Key,
        data: Data,
        *,
        pin: bool = False,
        replace: bool = False,
        copies: int | None = None,
        timeout: float | None = None,
    ) -> bool:
        """Store an object. False if the key was there: it keeps its bytes, unless `replace`."""
        batch = self._puts((key,), (data,), pin, replace, copies)
        (outcome,) = self._put(batch, timeout, replace)
        if outcome is Outcome.STORED or outcome is Outcome.EXISTS or outcome is Outcome.DROPPED:
            return outcome is not Outcome.EXISTS
        action = f"put of {batch.sizes_of(0)[1]:,} bytes in {self._shards.label}"
        if outcome is Outcome.TOO_LARGE:
            raise ObjectTooLarge(f"{action}: that is more than it holds; make a larger store")
        if outcome is Outcome.FULL:
            raise StoreFull(
                f"{action}: too much is pinned, leased or being written, or its free room is on a "
                "silent lender; unpin or remove something"
            )
        raise StoreUnavailable(
            f"{action}: its lenders are silent or gone, or it was deleted; see `softub pool list`"
        )

    def put_many(
        self,
        keys: Keys,
        datas: Buffers,
        *,
        pin: bool = False,
        replace: bool = False,
        copies: int | None = None,
        timeout: float | None = None,
    ) -> list[Outcome]:
        """`put` each. If not all fit, the first are stored. They are also evicted last."""
        return self._put(self._puts(keys, datas, pin, replace, copies), timeout, replace)

    def get(self, key: Key, *, timeout: float | None = None) -> bytes | None:
        """The object's bytes, or None for a miss."""
        return self._fetch(make_batch(Verb.FETCH, (key,), Verb.USE), timeout)[0]

    def get_into(self, key: Key, out: Data, *, timeout: float | None = None) -> bool:
        """Fill `out`, which has the object's size. After a miss it may hold anything."""
        return self._get(make_batch(Verb.GET, (key,), Verb.USE, (out,)), timeout)[0]

    @overload
    def get_many(self, keys: Keys, *, timeout: float | None = None) -> list[bytes | None]: ...
    @overload
    def get_many(
        self, keys: Keys, outs: Buffers, *, timeout: float | None = None
    ) -> list[bool]: ...
    def get_many(
        self, keys: Keys, outs: Buffers | None = None, *, timeout: float | None = None
    ) -> list[Any]:
        """`get_into` each, or with no `outs`, `get` each."""
        return self._gets(keys, outs)(timeout)

    def read_many(
        self,
        keys: Keys,
        outs: Buffers,
        offsets: Iterable[int] | None = None,
        *,
        timeout: float | None = None,
    ) -> list[int | None]:
        """Fill each of `outs` with as much as its object has from its offset on.

        Return each object's whole size, or None for a miss.
        """
        batch = make_batch(Verb.READ, keys, Verb.USE, outs)
        if offsets is not None:
            numbers = [*map(operator.index, offsets)]
            if len(numbers) != len(batch) or not all(0 <= n < _MAX_OFFSET for n in numbers):
                raise ValueError("give an offset of 0 or more for each key")
            batch.set_offsets(numbers)
        return self._shards.run(batch, timeout).sizes()

    def __contains__(self, key: Key) -> bool:
        return self._found(make_batch(Verb.LOOK_UP, (key,), Verb.USE), None)[0]

    def contains_many(
        self, keys: Keys, *, lease: bool = False, timeout: float | None = None
    ) -> list[bool]:
        """Which keys it has. With `lease`, each is not evicted for 10 s, or until it is got."""
        return self._found(_lookups(keys, lease), timeout)

    def sizes(
        self, keys: Keys, *, lease: bool = False, timeout: float | None = None
    ) -> list[int | None]:
        """As `contains_many`, with each object's size, or None."""
        return self._shards.run(_lookups(keys, lease), timeout).sizes()

    def put_many_async(
        self,
        keys: Keys,
        datas: Buffers,
        *,
        pin: bool = False,
        replace: bool = False,
        copies: int | None = None,
        timeout: float | None = None,
    ) -> Future[list[Outcome]]:
        """`put_many` in another thread. Leave the buffers as they are until it is done."""
        batch = self._puts(keys, datas, pin, replace, copies)
        return self._submit(partial(self._put, batch, replace=replace), timeout)

    def get_many_async(
        self, keys: Keys, outs: Buffers | None = None, *, timeout: float | None = None
    ) -> Future[list[Any]]:
        """`get_many` in another thread."""
        return self._submit(self._gets(keys, outs), timeout)

    def contains_many_async(
        self, keys: Keys, *, lease: bool = False, timeout: float | None = None
    ) -> Future[list[bool]]:
        """`contains_many` in another thread."""
        return self._submit(partial(self._found, _lookups(keys, lease)), timeout)

    def pin(self, keys: Keys, *, timeout: float | None = None) -> list[bool]:
        """Keep these from being evicted, and return which it has."""
        return self._change(make_batch(Verb.LOOK_UP, keys, Verb.PIN), timeout)

    def unpin(self, keys: Keys, *, timeout: float | None = None) -> list[bool]:
        """Undo any number of pins, and return which keys it has."""
        return self._change(make_batch(Verb.LOOK_UP, keys, Verb.UNPIN), timeout)

    def remove(self, keys: Keys, *, timeout: float | None = None) -> list[bool]:
        """Drop these, pinned or not, and return which it had."""
        return self._change(make_batch(Verb.REMOVE, keys, 0), timeout)

    def clear(self, *, timeout: float | None = None) -> None:
        """Drop every object at once, those that are pinned or on their way too."""
        self._await_pending(timeout)
        self._shards.clear(timeout)

    def keys(self) -> Iterator[bytes]:
        """The keys that it has within reach, in no order. That is no use of them."""
        seen: set[bytes] = set()
        for some in self._shards.list_keys():
            new = [key for key in some if key not in seen]
            seen.update(new)
            # A shard may have a piece of an object whose rest has been evicted.
            whole = self._found(make_batch(Verb.LOOK_UP, new, 0), None)
            yield from (key for key, is_whole in zip(new, whole, strict=True) if is_whole)

    def counters(self) -> dict[str, int]:
        """Totals for this handle."""
        return self._shards.counters()

    def describe(self) -> dict[str, Any]:
        """Its shards and what each holds, ready for `json.dumps`."""
        shards = self._shards.describe()
        return {"name": self._name, "size": sum(each["size"] for each in shards), "shards": shards}

    def refresh(self) -> None:
        """Take up new lenders' room now, and not within a second."""
        self._shards.refresh()

    def close(self) -> None:
        """Finish its asynchronous calls, and let go of it. The objects stay for others."""
        if not self._pool.device._native.inherited:
            self._threads.shutdown()
        self._shards.close()

    @staticmethod
    def delete(pool: Pool, name: str) -> None:
        """Give a store's memory back, if there is one. A later put with a size makes it anew."""
        delete_family(pool, prefix_of(checked_store_name(pool, name)))

    @staticmethod
    def names(pool: Pool) -> list[str]:
        """Those of the pool's stores and KV caches."""
        regions = filter(number_of, pool._list_family(SHARD_PREFIX).regions)
        return sorted(
            {each.name.removeprefix(SHARD_PREFIX).rpartition("@")[0] for each in regions} - {""}
        )

    def _puts(
        self, keys: Keys, datas: Buffers, pin: bool, replace: bool, copies: int | None
    ) -> StoreBatch:
        if (found := self._shards.found) and found.block_bytes:
            raise InvalidSetting(f"{self._shards.label} is a KV cache; put with KVCache")
        flags = (Verb.PIN if pin else 0) | (Verb.REPLACE if replace else 0)
        batch = make_batch(Verb.PUT, keys, flags, datas)
        batch.copies = self._copies if copies is None else _checked_copies(copies)
        return batch

    def _put(self, batch: StoreBatch, timeout: float | None, replace: bool) -> list[Outcome]:
        self._shards.put(batch, timeout, replace)
        if batch.copies == 2 and not self._has_warned and self.counters()["single_copies"]:
            self._has_warned = True
            self._shards.log.warning(
                "keeps only one copy of some objects, since no second lender with a shard of it "
                "had room; see `softub store show`"
            )
        return batch.outcomes(_OUTCOMES)

    def _gets(self, keys: Keys, outs: Buffers | None) -> Callable[[float | None], list[Any]]:
        if outs is None:
            return partial(self._fetch, make_batch(Verb.FETCH, keys, Verb.USE))
        return partial(self._get, make_batch(Verb.GET, keys, Verb.USE, outs))

    def _fetch(self, batch: StoreBatch, timeout: float | None) -> list[bytes | None]:
        return self._shards.run(batch, timeout).values()

    def _get(self, batch: StoreBatch, timeout: float | None) -> list[bool]:
        hits = self._found(batch, timeout)
        if (place := batch.find(_WRONG_SIZE)) >= 0:
            size, room = batch.sizes_of(place)
            raise ValueError(
                f"the object of key number {place:,} has {size:,} bytes, and its buffer {room:,}; "
                "see sizes(), or use read_many"
            )
        return hits

    def _found(self, batch: StoreBatch, timeout: float | None) -> list[bool]:
        return self._shards.run(batch, timeout).outcomes(FOUND)

    def _change(self, batch: StoreBatch, timeout: float | None) -> list[bool]:
        self._await_pending(timeout)
        return self._found(batch, timeout)

    def _submit(self, work: Callable[[float | None], _T], timeout: float | None) -> Future[_T]:
        """The timeout runs from now."""
        self._pool._check_open()
        deadline = deadline_after(timeout, time.monotonic())
        with self._lock:
            if len(self._pending) >= _MAX_PENDING:
                raise LimitReached(
                    f"{_MAX_PENDING:,} asynchronous calls on {self._shards.label} are not done; "
                    "wait for some"
                )
            try:
                future = self._threads.submit(lambda: work(time_left(deadline)))
            except RuntimeError:
                raise Closed(f"{self._shards.label} is closed; open it again") from None
            self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def _await_pending(self, timeout: float | None) -> None:
        """So that no earlier put of this handle undoes what is about to be done."""
        if self._pending and wait(self._pending.copy(), checked_timeout(timeout)).not_done:
            raise Timeout(f"earlier calls on {self._shards.label} were not done in time")

    def __repr__(self) -> str:
        return f"<Store {self._name!r} in the pool {self._pool.name!r}>"


def _lookups(keys: Keys, lease: bool) -> StoreBatch:
    return make_batch(Verb.LOOK_UP, keys, Verb.USE | Verb.LEASE if lease else Verb.USE)


def _checked_copies(copies: int) -> int:
    if operator.index(copies) not in (1, 2):
        raise ValueError(f"copies must be 1 or 2, got {copies}")
    return int(copies)
