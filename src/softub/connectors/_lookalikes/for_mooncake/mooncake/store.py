"""softub's store, under Mooncake's name."""

from softub.connectors._lookalikes._mooncake import _tensors
from softub.connectors._lookalikes._mooncake._buffer_pool import BufferLease, BufferPool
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
    "BufferLease",
    "BufferPool",
    "MooncakeDistributedStore",
    "MooncakeHostMemAllocator",
    "ObjectDataType",
    "ReplicaDescriptor",
    "ReplicateConfig",
    "SoftPinAction",
    "bind_to_numa_node",
]

# Mooncake's own `structured_object_store` looks for these.
_serialize_tensor, _deserialize_tensor = _tensors.serialize, _tensors.deserialize
_tensor_metadata_size = _tensors.header_size
