"""Mooncake's calls for PyTorch tensors. An object is a header in Mooncake's layout, then bytes."""

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any

from softub.connectors._lookalikes._mooncake._client import Client, Config, Ints, Keys, report
from softub.connectors._lookalikes._mooncake._types import FILE_NOT_FOUND, INVALID_PARAMS, OK
from softub.store import Store

_MAGIC, _VERSION, _MAX_DIMS = 0x4D4F4F4E, 1, 8
# The magic, version and size; the dtype and rank; where the bytes are; the whole and local shapes.
_HEADER = struct.Struct("<IHHii8xQQ8q8q136x")
_DTYPES = (
    *("float32", "float64", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"),
    *("uint64", "bool", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
)


class MooncakeDistributedStore(Client):
    def put_tensor(self, key: str, tensor: Any, config: Config = None) -> int:
        return self.batch_put_tensor([key], [tensor], config)[0]

    def batch_put_tensor(
        self, keys: Keys, tensors_list: Sequence[Any], config: Config = None
    ) -> list[int]:
        return self._put_tensors(keys, tensors_list, config, False)

    def upsert_tensor(self, key: str, tensor: Any, config: Config = None) -> int:
        return self.batch_upsert_tensor([key], [tensor], config)[0]

    def batch_upsert_tensor(
        self, keys: Keys, tensors_list: Sequence[Any], config: Config = None
    ) -> list[int]:
        return self._put_tensors(keys, tensors_list, config, True)

    pub_tensor, batch_pub_tensor = put_tensor, batch_put_tensor
    upsert_pub_tensor, batch_upsert_pub_tensor = upsert_tensor, batch_upsert_tensor
    # Their buffers have the header already.
    put_tensor_from, batch_put_tensor_from = Client.put_from, Client.batch_put_from
    upsert_tensor_from, batch_upsert_tensor_from = Client.upsert_from, Client.batch_upsert_from

    def put_tensor_with_tp(
        self, key: str, tensor: Any, tp_rank: int = 0, tp_size: int = 1, split_dim: int = 0
    ) -> int:
        """Store every rank's shard of a whole tensor."""
        if tp_size <= 1:
            return self.put_tensor(key, tensor)
        if not 0 <= split_dim < tensor.dim() or tensor.shape[split_dim] % tp_size:
            return INVALID_PARAMS
        keys = [f"{key}_tp_{rank}" for rank in range(tp_size)]
        return min(self.batch_put_tensor(keys, tensor.tensor_split(tp_size, split_dim)))

    def get_tensor(self, key: str) -> Any:
        return self.batch_get_tensor([key])[0]

    def batch_get_tensor(self, keys: Keys) -> list[Any]:
        return [_tensor_in(buffer or b"") for buffer in self.batch_get_buffer(keys)]

    def get_tensor_into(self, key: str, buffer_ptr: int, size: int) -> Any:
        return self.batch_get_tensor_into([key], [buffer_ptr], [size])[0]

    def batch_get_tensor_into(self, keys: Keys, buffer_ptrs: Ints, sizes: Ints) -> list[Any]:
        """Views of the buffers, which are in host memory."""
        return [
            _tensor_in((ctypes.c_char * size).from_address(buffer_ptrs[n])) if size > 0 else None
            for n, size in enumerate(self.batch_get_into(keys, buffer_ptrs, sizes))
        ]

    def get_tensor_with_tp(
        self, key: str, tp_rank: int = 0, tp_size: int = 1, split_dim: int = 0
    ) -> Any:
        return self.get_tensor(key if tp_size <= 1 else f"{key}_tp_{tp_rank}")

    def save_tensor_to_safetensor(self, key: str, file_name: str | None = None) -> int:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        if (tensor := self.get_tensor(key)) is None:
            return FILE_NOT_FOUND
        try:
            save_file({key: tensor}, key if file_name is None else file_name)
        except (OSError, SafetensorError) as error:
            return report("save a tensor", ValueError(error))
        return OK

    def load_tensor_from_safetensor(self, key: str | None = None, file_name: str = "") -> Any:
        """Put the file's tensor of that name, or else its first, and return it or None."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            found = load_file(file_name)
        except (OSError, SafetensorError) as error:
            report("load a tensor", error)
            return None
        tensor = found.get(key, next(iter(found.values()), None))
        return None if self.put_tensor(file_name if key is None else key, tensor) else tensor

    def _put_tensors(
        self, keys: Keys, tensors: Sequence[Any], config: Config, replace: bool
    ) -> list[int]:
        def put(_: Store, keys: Keys, tensors: Sequence[Any]) -> list[int]:
            return self._put(keys, list(map(_parts_of, tensors)), config, replace)

        return self._each(put, keys, tensors)


def serialize(tensor: Any) -> tuple[bytes, int, int, Any]:
    """The header, the address and size of the bytes, and the flat tensor that has them."""
    import torch

    dtype = str(tensor.dtype).removeprefix("torch.") if isinstance(tensor, torch.Tensor) else None
    if dtype not in _DTYPES or tensor.dim() > _MAX_DIMS:
        raise ValueError(f"give a tensor of up to {_MAX_DIMS} dimensions, of {', '.join(_DTYPES)}")
    shape = [*tensor.shape, *[-1] * (_MAX_DIMS - tensor.dim())]
    fields = _DTYPES.index(dtype), tensor.dim(), _HEADER.size, tensor.nbytes
    header = _HEADER.pack(_MAGIC, _VERSION, _HEADER.size, *fields, *shape, *shape)
    flat = tensor.detach().contiguous().view(-1)
    return header, flat.data_ptr(), flat.nbytes, flat


def deserialize(data: bytes) -> Any:
    return _tensor_in(bytearray(data))


def header_size() -> int:
    return _HEADER.size


def _parts_of(tensor: Any) -> list[Any]:
    header, _, nbytes, flat = serialize(tensor)
    return [header, flat] if nbytes else [header]


def _tensor_in(buffer: Any) -> Any:
    """None unless it holds a tensor."""
    import torch

    if len(buffer) < _HEADER.size:
        return None
    magic, version, _, kind, rank, offset, nbytes, *shapes = _HEADER.unpack_from(buffer)
    shape = shapes[_MAX_DIMS:][:rank]
    if (magic, version) != (_MAGIC, _VERSION) or not 0 <= kind < len(_DTYPES):
        return None
    dtype, count = getattr(torch, _DTYPES[kind]), math.prod(shape)
    if min(shape, default=0) < 0 or not count * dtype.itemsize == nbytes <= len(buffer) - offset:
        return None
    if not count:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(buffer, dtype=dtype, count=count, offset=offset).view(shape)
