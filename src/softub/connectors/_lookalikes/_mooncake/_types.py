"""Mooncake's return codes, and the small classes that go with its store."""

import ctypes
import mmap
import os
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

OK, INTERNAL_ERROR, NO_AVAILABLE_HANDLE, INVALID_PARAMS = 0, -1, -200, -600
OBJECT_NOT_FOUND, RPC_FAIL, NOT_SUPPORTED, FILE_NOT_FOUND = -704, -900, -1012, -1100


class SoftPinAction(IntEnum):
    PRESERVE = 0
    ENABLE = 1
    DISABLE = 2


class ObjectDataType(IntEnum):
    UNKNOWN = 0
    KVCACHE = 1
    TENSOR = 2
    WEIGHT = 3
    SAMPLE = 4
    ACTIVATION = 5
    GRADIENT = 6
    OPTIMIZER_STATE = 7
    METADATA = 8
    GENERAL = 9


@dataclass(slots=True)
class ReplicateConfig:
    """Only `replica_num` and `with_hard_pin` change anything."""

    replica_num: int = 1
    with_hard_pin: bool = False
    with_soft_pin: bool = False
    soft_pin_action: SoftPinAction = SoftPinAction.PRESERVE
    soft_pin_ttl_ms: int | None = None
    preferred_segment: str = ""
    preferred_segments: list[str] = field(default_factory=list)
    prefer_alloc_in_same_node: bool = False
    data_type: ObjectDataType = ObjectDataType.UNKNOWN
    group_ids: list[str] | None = None

    def __setattr__(self, name: str, value: object) -> None:
        is_number = name == "replica_num" or (name == "soft_pin_ttl_ms" and value is not None)
        if is_number and not (isinstance(value, int) and 0 <= value < 1 << 64):
            raise TypeError(f"{name} must be an unsigned 64-bit integer, got {value!r}")
        object.__setattr__(self, name, value)


class ReplicaDescriptor:
    def is_memory_replica(self) -> bool:
        return True

    def is_disk_replica(self) -> bool:
        return False

    is_local_disk_replica = is_disk_replica


class BufferHandle(bytearray):
    def ptr(self) -> int:
        return address_of(self)

    def size(self) -> int:
        return len(self)


# By address. Memory outlives the allocator that gave it.
_allocations: dict[int, mmap.mmap] = {}


class MooncakeHostMemAllocator:
    def alloc(self, size: int) -> int:
        """An address, or 0."""
        try:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            return 0
        _allocations[address := address_of(memory)] = memory
        return address

    def free(self, address: int) -> int:
        return INTERNAL_ERROR if _allocations.pop(address, None) is None else OK


def bind_to_numa_node(node: int) -> None:
    """Keep the calling thread, and so the pages that it touches first, on that node."""
    mask = Path(f"/sys/devices/system/node/node{node:d}/cpumap").read_text()
    cpus = int(mask.replace(",", ""), 16)
    os.sched_setaffinity(0, [n for n in range(cpus.bit_length()) if cpus >> n & 1])


def address_of(memory: bytearray | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
