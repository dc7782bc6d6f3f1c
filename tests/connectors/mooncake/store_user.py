"""A program for Mooncake's store that knows nothing of softub. It writes what each call gave.

It must run in a network namespace that has only loopback, since Mooncake listens on all addresses.
"""

import ctypes
import json
import mmap
import random
import subprocess
import sys
import zlib
from pathlib import Path

from mooncake.engine import TransferEngine
from mooncake.store import (
    BufferPool,
    MooncakeDistributedStore,
    MooncakeHostMemAllocator,
    ObjectDataType,
    ReplicateConfig,
    SoftPinAction,
)

MIB = 1 << 20
SIZE, SEGMENT = 4 * MIB, 64 * MIB
MASTER = "127.0.0.1:50051"
calls = {}


def connect(segment=SEGMENT, buffer=128 * MIB, name="127.0.0.1", *more):
    store = MooncakeDistributedStore()
    assert store.setup(name, "P2PHANDSHAKE", segment, buffer, "tcp", "", MASTER, *more) == 0
    return store


def data(seed, size):
    return random.Random(seed).randbytes(size)


def plain(value):
    if isinstance(value, list):
        return [plain(each) for each in value]
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if hasattr(value, "is_memory_replica"):
        return [value.is_memory_replica(), value.is_disk_replica(), value.is_local_disk_replica()]
    if hasattr(value, "ptr"):
        return [len(value), plain(bytes(value)), plain(ctypes.string_at(value.ptr(), value.size()))]
    return f"{len(value)} bytes, {zlib.crc32(value):x}" if isinstance(value, bytes) else repr(value)


def note(name, function, *arguments, **options):
    assert name not in calls
    try:
        calls[name] = plain(function(*arguments, **options))
    except (TypeError, RuntimeError) as error:
        calls[name] = type(error).__name__


def config(**fields):
    made = ReplicateConfig()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


class Memory:
    def __init__(self, store, seed):
        self.map = mmap.mmap(-1, SIZE)
        self.map[:] = data(seed, SIZE)
        self.base = ctypes.addressof(ctypes.c_char.from_buffer(self.map))
        assert store.register_buffer(self.base, SIZE) == 0

    def at(self, *offsets):
        return [self.base + offset for offset in offsets]

    def note(self, name, *call):
        """With the bytes that the call left."""
        note(name, *call)
        calls[name] = [calls[name], plain(self.map[:])]


def bytes_(store):
    for size in (1, 4097, 20 * MIB):
        note(f"put {size}", store.put, f"size {size}", data(size, size))
        note(f"get {size}", store.get, f"size {size}")
        note(f"size {size}", store.get_size, f"size {size}")
    note("remove large", store.remove, f"size {20 * MIB}", True)
    note("put again", store.put, "size 1", b"other")
    note("keeps the first", store.get, "size 1")
    note("put nothing", store.put, "empty", b"")
    note("put a str", store.put, "text", "text")
    note("put a bytearray", store.put, "é/ \n*", bytearray(b"odd"))
    note("put with no key", store.put, "", b"value")
    note("put under a number", store.put, 7, b"value")
    note("put no replica", store.put, "none", b"value", config(replica_num=0))
    note("put three replicas", store.put, "three", b"value", config(replica_num=3))
    note("put a tensor's", store.put, "typed", b"value", config(data_type=ObjectDataType.TENSOR))
    note("put in a group", store.put, "grouped", b"value", config(group_ids=["group"]))
    note("put elsewhere", store.put, "wish", b"value", config(preferred_segment="nowhere:1"))
    soft = config(soft_pin_action=SoftPinAction.ENABLE, soft_pin_ttl_ms=1000)
    note("put with a soft pin", store.put, "soft", b"value", soft)
    note("put with a stray ttl", store.put, "ttl", b"value", config(soft_pin_ttl_ms=1000))
    note("put_parts", store.put_parts, "parts", b"head", b"", memoryview(data(1, 5000)))
    note("put_batch", store.put_batch, ["b0", "size 1", "b1"], [b"zero", b"no", b"one"])
    note("put_batch uneven", store.put_batch, ["u0", "u1"], [b"zero"])
    keys = ["size 1", "empty", "é/ \n*", "none", "three", "typed", "grouped", "wish"]
    keys += ["soft", "ttl", "parts", "b0", "b1", "u0", "absent"]
    note("batch_is_exist", store.batch_is_exist, keys)
    note("get_batch", store.get_batch, keys)
    note("batch_get_buffer", store.batch_get_buffer, keys)
    note("batch_get_replica_desc", store.batch_get_replica_desc, ["b0", "absent"])
    for key in ("b0", "absent", ""):
        for method in ("get", "get_size", "is_exist", "get_buffer", "get_replica_desc"):
            note(f"{method} of {key!r}", getattr(store, method), key)
    for method in ("batch_is_exist", "batch_get_buffer", "batch_remove"):
        note(f"{method} of nothing", getattr(store, method), [])


def replacing(store, source):
    note("upsert new", store.upsert, "up", b"first")
    note("upsert longer", store.upsert, "up", b"second, longer")
    note("upserted", store.get, "up")
    note("upsert_parts", store.upsert_parts, "up parts", b"a", b"b")
    note("upsert_batch", store.upsert_batch, ["up 0", "up 1"], [b"zero", b"one"])
    note("upsert_from", store.upsert_from, "up 0", source.base, 300)
    note("batch_upsert_from", store.batch_upsert_from, ["up 1", "up 2"], source.at(7, 9), [70, 90])
    note("all upserted", store.get_batch, ["up parts", "up 0", "up 1", "up 2"])


def pointers(store, source, out):
    note("register twice", store.register_buffer, source.base, SIZE)
    note("register inside", store.register_buffer, source.base + 4096, 4096)
    note("register nothing", store.register_buffer, source.base + SIZE, 0)
    note("unregister inside", store.unregister_buffer, source.base + 4096)
    note("put_from", store.put_from, "from", source.base + 3, 70_000)
    out.note("get_into", store.get_into, "from", out.base + 5, 70_000)
    out.note("get_into with room", store.get_into, "from", out.base + MIB, MIB)
    out.note("get_into of a miss", store.get_into, "absent", out.base, MIB)
    keys, sizes = ["p0", "from", "p1", "p2"], [MIB, 5, 1, 65_537]
    note("batch_put_from", store.batch_put_from, keys, source.at(0, 1, 2, 3), sizes)
    note("one has no bytes", store.batch_put_from, ["z0", "z1"], source.at(0, 1), [0, 9])
    note("one has no key", store.batch_put_from, ["", "z2"], source.at(0, 1), [9, 9])
    note("batch_put_from uneven", store.batch_put_from, ["z3", "z4"], source.at(0), [9])
    places = out.at(0, MIB, 2 * MIB, 3 * MIB)
    out.note("batch_get_into", store.batch_get_into, ["p0", "no", "z1", "p2"], places, [MIB] * 4)
    out.note("batch_get_into uneven", store.batch_get_into, ["p0", "p1"], places, [MIB] * 4)

    put, get = store.batch_put_from_multi_buffers, store.batch_get_into_multi_buffers
    parts = [source.at(100, 0, 9000), source.at(MIB)]
    note("gather", put, ["m0", "m1"], parts, [[10, 20, 30_000], [4096]], config())
    note("gather uneven", put, ["m2", "m3"], parts[:1], [[1, 1, 1]])
    parts = [out.at(500, 0), out.at(7), out.at(2 * MIB, MIB, 3 * MIB)]
    out.note("scatter", get, ["m0", "no", "m1"], parts, [[30_000, 30], [1], [96, 3900, 100]])

    ranges = store.batch_get_into_multi_buffer_ranges
    wanted = ["m0", "p0"], [out.at(11, 222), out.at(3333)], [[5, 6], [7000]], [[25, 0], [99]]
    note("session_start", store.batch_get_session_start, ["m0", "p0", "no"])
    out.note("ranges", ranges, *wanted)
    note("ranges past the end", ranges, ["m0"], [out.at(0)], [[8]], [[30_030]])
    note("session_end", store.batch_get_session_end, ["m0", "p0", "no"])
    keys, to, start = [["m0", "no"], ["p0"]], [[[0, 50], [9]], [[4]]], [[[1, 9], [0]], [[77]]]
    sizes = [[[4, 3], [5]], [[600]]]
    out.note("get_into_ranges", store.get_into_ranges, out.at(0, MIB), keys, to, start, sizes)

    # What these leave in the buffer is not said.
    note("get_into with no room", store.get_into, "from", out.base, 69_999)
    note("one has no room", store.batch_get_into, ["p0", "p1"], places[:2], [MIB - 1, 1])
    note("scatter with no room", get, ["m0"], [out.at(0, 99)], [[10, 10]])
    outside = [[[SIZE - 1, 0]]], [[[0, 30_029]]], [[[2, 2]]]
    note("ranges outside", store.get_into_ranges, out.at(0), [["m0"]], *outside)
    note("unregister", store.unregister_buffer, out.base)
    note("unregister twice", store.unregister_buffer, out.base)


def leasing(store):
    note("a pool with a bad alignment", BufferPool, store, alignment=12345)
    pool = BufferPool(store, MIB, max_regions=1, block_on_exhaustion=False)
    note("lease much", lambda: pool.acquire(2 * MIB).size)
    note("lease too much", pool.acquire, 1 << 40)
    with pool.acquire(100) as lease:
        ranges = [["p0"]], [[[0]]], [[[7]]], [[[100]]]
        note("read into a lease", store.get_into_ranges, [lease.ptr], *ranges)
        note("the lease's bytes", bytes, view := lease.buffer)
        note("release under a view", lease.release)
        note("lease a second", pool.acquire, 1)
        note("close with a lease", pool.close)
        del view
    note("lease again", lambda: pool.acquire(5).size)
    note("close the pool", pool.close)


def removing(store):
    store.put_batch(["r0", "r1", "r2", "rx"], [b"value"] * 4)
    note("remove", store.remove, "r0")
    note("remove twice", store.remove, "r0")
    note("batch_remove", store.batch_remove, ["r1", "no", "b0"], force=True)
    note("remove_by_regex", store.remove_by_regex, r"^r\d", True)
    note("remove_by_regex of nonsense", store.remove_by_regex, "(")
    note("what is left", store.batch_is_exist, ["r0", "r1", "r2", "rx", "b0", "b1"])
    note("remove_all", store.remove_all, force=True)
    note("nothing is left", store.batch_is_exist, ["rx", "b1", "from"])


def evicting(store):
    note("pin", store.put, "pinned", data(0, MIB), config(with_hard_pin=True))
    for number in range(200):
        # Mooncake's master evicts in the background, and refuses meanwhile.
        while (code := store.put(f"fill {number}", data(number, MIB))) == -200:
            pass
        assert code == 0
    note("evicted", store.get_batch, ["pinned", "fill 0", "fill 199"])
    note("put too much", store.put, "huge", bytes(SEGMENT + MIB))


def sharing(store):
    store.put("ours", data(5, 3 * MIB))
    done = subprocess.run([sys.executable, __file__, "--child"], stdout=subprocess.DEVNULL)
    note("a child that lends nothing", lambda: done.returncode)
    note("what it put", store.get, "theirs")

    engine = TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    other = connect(SEGMENT, MIB, f"127.0.0.1:{engine.get_rpc_port()}", engine.get_engine())
    note("through an engine", other.get, "theirs")
    note("two replicas", other.put, "twice", data(7, 5000), config(replica_num=2))
    note("close", store.close)
    note("the other replica", other.get, "twice")
    note("what it held", other.get_batch, ["ours", "theirs"])
    other.close()


def setting_up():
    given = {"local_hostname": "127.0.0.1", "metadata_server": "P2PHANDSHAKE"}
    for name, more in {
        "by default": {},
        "with units": {"global_segment_size": "0.25 GB", "local_buffer_size": "16mb", "other": "1"},
        "with a share": {"global_segment_size": "50%"},
        "with no host": {"local_hostname": ""},
        "with no segment": {"global_segment_size": "0"},
        "with no buffer": {"local_buffer_size": "0"},
    }.items():
        store = MooncakeDistributedStore()
        note(f"setup {name}", store.setup, given | more)
        if calls[f"setup {name}"] == "0":
            note(f"put {name}", store.put, name, b"value")
        store.close()
    store = connect(name="localhost:12345")
    note("hostname", store.get_hostname)
    note("health", store.health_check)
    store.close()

    allocator = MooncakeHostMemAllocator()
    ctypes.memset(address := allocator.alloc(3 * MIB), 7, 3 * MIB)
    note("allocated", ctypes.string_at, address, 3 * MIB)
    note("free", allocator.free, address)
    note("free twice", allocator.free, address)
    fields = ("replica_num", "with_hard_pin", "preferred_segment", "group_ids", "soft_pin_ttl_ms")
    note("a config", lambda: [getattr(config(), each) for each in fields])


def main():
    setting_up()
    store = connect()
    source, out = Memory(store, 1), Memory(store, 2)
    bytes_(store)
    replacing(store, source)
    pointers(store, source, out)
    leasing(store)
    removing(store)
    sharing(store)
    evicting(store := connect())
    store.close()
    module = MooncakeDistributedStore.__module__
    Path(sys.argv[1]).write_text(json.dumps({"module": module, "calls": calls}))


if sys.argv[1] == "--child":
    guest = connect(0)
    assert guest.get("ours") == data(5, 3 * MIB)
    assert guest.put("theirs", data(6, 100_000)) == 0
    guest.close()
else:
    main()
