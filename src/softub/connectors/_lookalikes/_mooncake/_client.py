"""Mooncake's methods, argument names and return codes. A failure is a code and one logged line.

A batch is one call to the store. Only one that has a bad key or size is taken apart.
"""

import logging
import re
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, TypeAlias, TypeVar

from softub import Closed, Error, InvalidSetting
from softub.connectors._lookalikes._mooncake._deployment import Deployment, host_of
from softub.connectors._lookalikes._mooncake._member import Member
from softub.connectors._lookalikes._mooncake._types import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    NO_AVAILABLE_HANDLE,
    NOT_SUPPORTED,
    OBJECT_NOT_FOUND,
    OK,
    RPC_FAIL,
    BufferHandle,
    MooncakeHostMemAllocator,
    ReplicaDescriptor,
    ReplicateConfig,
    SoftPinAction,
)
from softub.store import Addresses, Outcome, Store

Keys: TypeAlias = Sequence[str]
Ints: TypeAlias = Sequence[int]
Rows: TypeAlias = Sequence[Ints]
Config: TypeAlias = ReplicateConfig | None

_DEFAULT_SIZE = 16 << 20
_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)
# A put that a removal has overtaken is one that came just before it.
_PUT_CODES = {o: OK if o or o is Outcome.DROPPED else NO_AVAILABLE_HANDLE for o in Outcome}

_T = TypeVar("_T")
_log = logging.getLogger("softub.store")


class Client:
    """Any thread may use it."""

    def __init__(self) -> None:
        # The garbage collector may release a buffer inside it.
        self._lock = threading.RLock()
        self._member: Member | None = None
        self._finalizer: weakref.finalize[[], Client] | None = None
        self._hostname = ""
        self.local_buffer_size = _DEFAULT_SIZE
        # The registered buffers' starts and ends, in order. Transfers need none.
        self._buffers: list[tuple[int, int]] = []

    def setup(self, *arguments: Any, **options: Any) -> int:
        """Join a deployment, given Mooncake's positional settings or its dictionary."""
        if "config" in options or (arguments and isinstance(arguments[0], Mapping)):
            return self._setup_from(*arguments, **options)
        return self._setup(*arguments, **options)

    def setup_dummy(self, mem_pool_size: int, local_buffer_size: int, server_address: str) -> int:
        """Join the pool "mooncake" and lend nothing. Its lenders stand for `mooncake_client`."""
        return self._setup("localhost", "", 0, local_buffer_size, "", "", "")

    def close(self) -> int:
        """The objects that only its own memory has go with it."""
        with self._lock:
            member, self._member, self._buffers = self._member, None, []
            try:
                if member and self._finalizer and self._finalizer.detach():
                    member.close()
            except Error as error:
                return report("close", error)
        return OK

    def health_check(self) -> int:
        return int(self._member is None)

    def get_hostname(self) -> str:
        return self._hostname

    def mount_segment(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        _log.error("mount_segment is not offered; lend more with `softub pool lend`")
        return {"ret": NOT_SUPPORTED, "segment_ids": []}

    def unmount_segment(self, segment_ids: Keys, grace_period_seconds: int = 0) -> int:
        return INVALID_PARAMS if segment_ids else OK

    def alloc_from_mem_pool(self, size: int) -> int:
        return MooncakeHostMemAllocator().alloc(size)

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        end = buffer_ptr + size
        with self._lock:
            at = bisect_right(self._buffers, (end,))
            if not 0 < buffer_ptr < end or (at and self._buffers[at - 1][1] > buffer_ptr):
                return report("register a buffer", ValueError("it is empty, or overlaps another"))
            self._buffers.insert(at, (buffer_ptr, end))
        return OK

    def unregister_buffer(self, buffer_ptr: int) -> int:
        with self._lock:
            at = bisect_right(self._buffers, (buffer_ptr + 1,))
            if not at or self._buffers[at - 1][0] != buffer_ptr:
                return report("unregister a buffer", ValueError("none starts at that address"))
            del self._buffers[at - 1]
        return OK

    def put(self, key: str, value: Any, config: Config = None) -> int:
        return self._put_values([key], [[value]], config, False)

    def put_parts(self, key: str, *parts: Any, config: Config = None) -> int:
        return self._put_values([key], [parts], config, False)

    def put_batch(self, keys: Keys, values: Sequence[Any], config: Config = None) -> int:
        return self._put_values(keys, [[each] for each in values], config, False)

    def put_from(self, key: str, buffer_ptr: int, size: int, config: Config = None) -> int:
        return self.batch_put_from([key], [buffer_ptr], [size], config)[0]

    def batch_put_from(
        self, keys: Keys, buffer_ptrs: Ints, sizes: Ints, config: Config = None
    ) -> list[int]:
        return self._put_from(keys, buffer_ptrs, sizes, config, False, bool)

    def batch_put_from_multi_buffers(
        self, keys: Keys, all_buffer_ptrs: Rows, all_sizes: Rows, config: Config = None
    ) -> list[int]:
        return self._put_from(keys, all_buffer_ptrs, all_sizes, config, False, any)

    def upsert(self, key: str, value: Any, config: Config = None) -> int:
        return self._put_values([key], [[value]], config, True)

    def upsert_parts(self, key: str, *parts: Any, config: Config = None) -> int:
        return self._put_values([key], [parts], config, True)

    def upsert_batch(self, keys: Keys, values: Sequence[Any], config: Config = None) -> int:
        return self._put_values(keys, [[each] for each in values], config, True)

    def upsert_from(self, key: str, buffer_ptr: int, size: int, config: Config = None) -> int:
        return self.batch_upsert_from([key], [buffer_ptr], [size], config)[0]

    def batch_upsert_from(
        self, keys: Keys, buffer_ptrs: Ints, sizes: Ints, config: Config = None
    ) -> list[int]:
        return self._put_from(keys, buffer_ptrs, sizes, config, True, bool)

    def is_exist(self, key: str) -> int:
        return self.batch_is_exist([key])[0]

    def batch_is_exist(self, keys: Keys) -> list[int]:
        """It leases what it finds. A failure is a miss, since LMCache takes a code for a hit."""
        return list(map(int, self._each(_lease, keys, failed=False)))

    def batch_probe_key(self, keys: Keys) -> list[int]:
        return list(map(int, self._each(Store.contains_many, keys, failed=False)))

    def get_size(self, key: str) -> int:
        (size,) = self._each(Store.sizes, [key], failed=None)
        return OBJECT_NOT_FOUND if size is None else size

    def get_replica_desc(self, key: str) -> list[ReplicaDescriptor]:
        return self.batch_get_replica_desc([key]).get(key, [])

    def batch_get_replica_desc(self, keys: Keys) -> dict[str, list[ReplicaDescriptor]]:
        found = zip(keys, self.batch_probe_key(keys), strict=True)
        return {key: [ReplicaDescriptor()] for key, is_there in found if is_there}

    def get(self, key: str) -> bytes:
        return self.get_batch([key])[0]

    def get_batch(self, keys: Keys) -> list[bytes]:
        return [each or b"" for each in self._each(_get, keys, failed=None)]

    def get_buffer(self, key: str) -> BufferHandle | None:
        return self.batch_get_buffer([key])[0]

    def batch_get_buffer(self, keys: Keys) -> list[BufferHandle | None]:
        return self._each(_get_buffers, keys, failed=None)

    def get_into(self, key: str, buffer_ptr: int, size: int) -> int:
        return self.batch_get_into([key], [buffer_ptr], [size])[0]

    def batch_get_into(self, keys: Keys, buffer_ptrs: Ints, sizes: Ints) -> list[int]:
        """Each object's size, or a code."""
        return self._each(_get_into, keys, buffer_ptrs, sizes, sizes)

    def batch_get_into_multi_buffers(
        self,
        keys: Keys,
        all_buffer_ptrs: Rows,
        all_sizes: Rows,
        prefer_alloc_in_same_node: bool = False,
    ) -> list[int]:
        return self._each(_get_into, keys, all_buffer_ptrs, all_sizes, list(map(sum, all_sizes)))

    def batch_get_session_start(self, keys: Keys) -> list[int]:
        return _codes(self._each(_lease, keys, failed=False))

    def batch_get_session_end(self, keys: Keys) -> int:
        """Leases end by themselves."""
        return OK

    def batch_get_into_multi_buffer_ranges(
        self, keys: Keys, all_buffer_ptrs: Rows, all_sizes: Rows, all_src_offsets: Rows
    ) -> list[int]:
        """The bytes read for each key, or a code."""
        return self._each(_get_ranges, keys, all_buffer_ptrs, all_sizes, all_src_offsets)

    def get_into_ranges(
        self,
        buffer_ptrs: Ints,
        all_keys: Sequence[Keys],
        all_dst_offsets: Sequence[Rows],
        all_src_offsets: Sequence[Rows],
        all_sizes: Sequence[Rows],
    ) -> list[list[list[int]]]:
        """The bytes read, or a code, by registered buffer, key and range."""
        results = [[[INVALID_PARAMS] * len(row) for row in rows] for rows in all_dst_offsets]
        places, ranges = [], []
        by_buffer = buffer_ptrs, all_keys, all_dst_offsets, all_src_offsets, all_sizes, results
        for base, *by_key in _rows(*by_buffer):
            room = self._room_at(base)
            for key, *by_range, result in _rows(*by_key):
                for number, (target, source, size) in enumerate(_rows(*by_range)):
                    if 0 <= target <= room - size:
                        places.append((result, number))
                        ranges.append((key, [base + target], [size], [source]))
        if ranges:
            codes = self._each(_get_ranges, *map(list, zip(*ranges, strict=True)))
            for (result, number), code in zip(places, codes, strict=True):
                result[number] = code
        return results

    def remove(self, key: str, force: bool = False) -> int:
        return self.batch_remove([key])[0]

    def batch_remove(self, keys: Keys, force: bool = False) -> list[int]:
        """A lease does not prevent it."""
        return self._each(lambda store, some: _codes(store.remove(some)), keys)

    def remove_by_regex(self, regex_pattern: str, force: bool = False) -> int:
        try:
            pattern, store = re.compile(regex_pattern), self._joined().store
            matches = (key for key in store.keys() if pattern.search(key.decode(errors="replace")))  # noqa: SIM118
            return sum(store.remove(list(matches)))
        except (Error, re.error) as error:
            return report("remove by a pattern", error)

    def remove_all(self, force: bool = False) -> int:
        try:
            store = self._joined().store
            count = sum(1 for _ in store.keys())  # noqa: SIM118
            store.clear()
        except Error as error:
            return report("remove all", error)
        return count

    def _setup_from(self, config: Mapping[str, Any]) -> int:
        def size(name: str) -> int:
            if not (match := _SIZE.fullmatch(text := str(config.get(name, _DEFAULT_SIZE)))):
                raise InvalidSetting(f"{name} must be a size such as 4GB, not {text!r:.40}")
            return int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))

        try:
            sizes = size("global_segment_size"), size("local_buffer_size")
        except InvalidSetting as error:
            return report("set up", error)
        # LMCache passes on the name that its own settings have.
        master = config.get("master_server_addr", config.get("master_server_address"))
        return self._setup(
            *(config.get("local_hostname", ""), config.get("metadata_server", ""), *sizes),
            *("", "", "127.0.0.1:50051" if master is None else master),
            enable_ssd_offload=str(config.get("enable_ssd_offload")).lower() in ("true", "1"),
            tenant_id=config.get("tenant_id", "default"),
        )

    def _setup(
        self,
        local_hostname: str,
        metadata_server: str,
        global_segment_size: int,
        local_buffer_size: int,
        protocol: str,
        rdma_devices: str,
        master_server_addr: str,
        engine: Any = None,
        enable_ssd_offload: bool = False,
        ssd_offload_path: str = "",
        tenant_id: str = "default",
        enable_client_http_server: bool = False,
        client_http_port: int = 9300,
    ) -> int:
        if enable_ssd_offload:
            _log.warning("enable_ssd_offload changes nothing: objects are kept only in memory")
        try:
            if not local_hostname:
                raise InvalidSetting("local_hostname is empty; give this host's address")
            with self._lock:
                if self._member:
                    raise InvalidSetting("it is set up already; close it, or make another")
                where = Deployment.of(
                    local_hostname, metadata_server, master_server_addr, tenant_id
                )
                self._member = member = Member(where, global_segment_size, engine)
                self._finalizer = weakref.finalize(self, member.close_later)
                self._finalizer.atexit = False
        except (Error, ValueError, OSError) as error:
            return report("set up", error)
        self.local_buffer_size = local_buffer_size
        self._hostname = local_hostname
        if host_of(local_hostname) == local_hostname:
            self._hostname += f":{(member.device.address or '').rpartition(':')[2]}"
        return OK

    def _joined(self) -> Member:
        if (member := self._member) is None:
            raise Closed("the store is not set up; see why `setup` failed, or call it")
        return member

    def _each(
        self, call: Callable[..., list[_T]], keys: Keys, *columns: Sequence[Any], failed: Any = ...
    ) -> list[_T]:
        """`call(store, keys, *columns)`. A key that fails gives `failed`, by default its code."""
        is_even = all(len(each) == len(keys) for each in columns)
        try:
            if not is_even:
                raise ValueError("give as many buffers and sizes as keys")
            return call(self._joined().store, keys, *columns)
        except (Error, ValueError) as error:
            if is_even and len(keys) > 1 and not isinstance(error, Error):
                alone = (([key], *([each] for each in row)) for key, *row in _rows(keys, *columns))
                return [self._each(call, *each, failed=failed)[0] for each in alone]
            code = report("use a key" if len(keys) == 1 else f"use {len(keys):,} keys", error)
            answer: Any = code if failed is ... else failed
            return [answer] * len(keys)

    def _put(self, keys: Keys, datas: Any, config: Config, replace: bool) -> list[int]:
        member = self._joined()
        copies, pin = member.copies, False
        if config is not None:
            if not config.replica_num:
                raise InvalidSetting("replica_num must be 1 or more")
            has_ttl = config.soft_pin_ttl_ms is not None
            if has_ttl and config.soft_pin_action != SoftPinAction.ENABLE:
                raise InvalidSetting("soft_pin_ttl_ms needs SoftPinAction.ENABLE")
            copies, pin = 2 if config.replica_num > 1 else copies, config.with_hard_pin
        outcomes = member.store.put_many(keys, datas, pin=pin, replace=replace, copies=copies)
        return list(map(_PUT_CODES.__getitem__, outcomes))

    def _put_from(
        self,
        keys: Keys,
        addresses: Ints | Rows,
        sizes: Ints | Rows,
        config: Config,
        replace: bool,
        has_bytes: Callable[[Any], bool],
    ) -> list[int]:
        def put(_: Store, keys: Keys, addresses: Any, sizes: Any) -> list[int]:
            _check_filled(map(has_bytes, sizes))
            return self._put(keys, Addresses(addresses, sizes), config, replace)

        return self._each(put, keys, addresses, sizes)

    def _put_values(
        self, keys: Keys, values: Sequence[Sequence[Any]], config: Config, replace: bool
    ) -> int:
        """Each value is a list of parts. It returns the first failure's code."""

        def put(_: Store, keys: Keys, values: Sequence[Sequence[Any]]) -> list[int]:
            if not self.local_buffer_size:
                raise InvalidSetting("with a local_buffer_size of 0, put only from pointers")
            _check_filled(any(memoryview(part).nbytes for part in parts) for parts in values)
            return self._put(keys, list(map(list, values)), config, replace)

        return next(filter(None, self._each(put, keys, values)), OK)

    def _room_at(self, address: int) -> int:
        """The bytes from there to the end of its registered buffer, or none."""
        with self._lock:
            at = bisect_right(self._buffers, (address + 1,))
            return max(0, self._buffers[at - 1][1] - address) if at else 0


def _lease(store: Store, keys: Keys) -> list[bool]:
    return store.contains_many(keys, lease=True)


def _get(store: Store, keys: Keys) -> list[bytes | None]:
    return store.get_many(keys)


def _get_buffers(store: Store, keys: Keys) -> list[BufferHandle | None]:
    buffers = [BufferHandle(size or 1) for size in store.sizes(keys, lease=True)]
    sizes = store.read_many(keys, buffers)
    return [each if len(each) == size else None for each, size in zip(buffers, sizes, strict=True)]


def _get_into(store: Store, keys: Keys, addresses: Any, sizes: Any, rooms: Ints) -> list[int]:
    found: list[Any] = store.read_many(keys, Addresses(addresses, sizes))
    if found == rooms:
        return found
    return [
        OBJECT_NOT_FOUND if size is None else size if size <= room else INVALID_PARAMS
        for size, room in zip(found, rooms, strict=True)
    ]


def _get_ranges(store: Store, keys: Keys, addresses: Rows, sizes: Rows, starts: Rows) -> list[int]:
    counts = list(map(len, sizes))
    if not counts == list(map(len, addresses)) == list(map(len, starts)):
        raise ValueError("give as many sizes and offsets as buffers")
    repeated = [key for key, count in zip(keys, counts, strict=True) for _ in range(count)]
    outs, lengths, offsets = (
        list(chain.from_iterable(rows)) for rows in (addresses, sizes, starts)
    )
    found = store.read_many(repeated, Addresses(outs, lengths), offsets)
    # A read ends the lease, and a session reads one layer at a time.
    _lease(store, keys)
    codes = (
        OBJECT_NOT_FOUND if size is None else INVALID_PARAMS if offset + length > size else OK
        for size, offset, length in zip(found, offsets, lengths, strict=True)
    )
    return [min(islice(codes, len(row)), default=OK) or sum(row) for row in sizes]


def _codes(found: Iterable[bool]) -> list[int]:
    return [OK if each else OBJECT_NOT_FOUND for each in found]


def _check_filled(has_bytes: Iterable[object]) -> None:
    if not all(has_bytes):
        raise ValueError("an object needs at least one byte, since `get` gives none for a miss")


def _rows(*columns: Sequence[Any]) -> Iterable[tuple[Any, ...]]:
    """None if their lengths differ."""
    return zip(*columns, strict=True) if len(set(map(len, columns))) == 1 else ()


def report(action: str, error: Exception) -> int:
    _log.error("Mooncake's store could not %s: %s", action, error)
    if isinstance(error, ValueError | re.error | Closed):
        return INVALID_PARAMS
    return RPC_FAIL if isinstance(error, Error) else INTERNAL_ERROR
