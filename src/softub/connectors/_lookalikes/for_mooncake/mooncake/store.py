"""softub's store, under Mooncake's name."""

from softub.connectors._lookalikes._mooncake._tensors import MooncakeDistributedStore
from softub.connectors._lookalikes._mooncake._types import (
    BufferHandle,
    MooncakeHostMemAllocator,
    ObjectDataType,
    ReplicaDescriptor,
    ReplicateConfig,
    SoftPinAction,
    bind_to_numa_node,
)

__all__ = [
    "BufferHandle",
    "MooncakeDistributedStore",
    "MooncakeHostMemAllocator",
    "ObjectDataType",
    "ReplicaDescriptor",
    "ReplicateConfig",
    "SoftPinAction",
    "bind_to_numa_node",
]
