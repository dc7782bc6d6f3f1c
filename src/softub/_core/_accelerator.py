"""Accelerators: their names, the caller's streams, and their memory as other libraries take it."""

import re
import sys
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from softub._base import public
from softub._core import _native

# Kinds of memory are named as torch names its devices, such as "cuda:0".
HOST = "cpu"
# DLPack's device types: plain and pinned host memory; a GPU's own and its managed memory.
DLPACK_HOST, DLPACK_CUDA = (1, 3), (2, 13)
# See native/protocol/base/tagged_address.hpp.
_TAG_SHIFT, _FIRST_TAG = 56, 128

_thread = threading.local()


@public("softub")
class AcceleratorBuffer:
    """Bytes in a GPU's memory. It is data for any call, and an array for any that takes DLPack.

    The memory stays allocated for as long as this, or a tensor that was made from it, lives.
    """

    __slots__ = ("_memory",)

    def __init__(self, memory: _native.Buffer) -> None:
        self._memory = memory

    @property
    def size(self) -> int:
        return self._memory.size

    @property
    def address(self) -> int:
        """Its CUDA device pointer, in this process."""
        return self._memory.address % (1 << _TAG_SHIFT)

    @property
    def device(self) -> str:
        return self._memory.device

    def tensor(self, dtype: Any = None, shape: int | Sequence[int] | None = None) -> Any:
        """A torch tensor over the same memory, by default of `torch.uint8` in one dimension."""
        import torch

        elements = torch.from_dlpack(self).view(dtype or torch.uint8)
        return elements if shape is None else elements.view(shape)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """softub leaves no work on a stream, so the consumer's has nothing to wait for."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"an AcceleratorBuffer is only shared in place, on {self.device}")
        return _native.export_array(self._memory)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA[0], number_at(self._memory.address)

    def __len__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"<AcceleratorBuffer of {self.size:,} bytes on {self.device}>"


def accelerator_number(device: object) -> int | None:
    """Of a name such as "cuda:0", or a torch.device. None stands for the host."""
    if str(device) == HOST:
        return None
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,3}))?", str(device))):
        raise ValueError(f"device must be 'cpu' or a GPU such as 'cuda:0', got {device!r}")
    if match[1] is not None:
        return int(match[1])
    torch = _torch_with_cuda()
    return int(torch.cuda.current_device()) if torch else 0


def accelerator_memory(device: object) -> tuple[int, int]:
    """The bytes that a GPU has free, and in all."""
    return _native.accelerator_capacity(_gpu_number(device))


def pinned(device: object, size: int) -> _native.Buffer:
    return _native.allocate_pinned(_gpu_number(device), size)


def is_tagged(address: int) -> bool:
    return address >> _TAG_SHIFT >= _FIRST_TAG


def tagged(number: int, address: int) -> int:
    return (_FIRST_TAG + number) << _TAG_SHIFT | address


def number_at(address: int) -> int:
    return (address >> _TAG_SHIFT) - _FIRST_TAG


def current_stream(number: int) -> int:
    """torch's on this thread, or else CUDA's default stream."""
    torch = _torch_with_cuda()
    return int(torch.cuda.current_stream(number).cuda_stream) if torch else 0


def wait_for_stream(device: object, stream: int) -> None:
    _native.wait_for_stream(_gpu_number(device), stream)


def own_stream(number: int) -> _native.Stream:
    """One for each thread, so that none waits for another's arrays."""
    streams: dict[int, _native.Stream] = vars(_thread).setdefault("streams", {})
    if number not in streams:
        streams[number] = _native.Stream(number)
    return streams[number]


@cache
def learn_tensor_type() -> None:
    """From then on, native calls take most CUDA tensors without running Python code."""
    kind = sys.modules["torch"].Tensor
    if api := getattr(kind, "__dlpack_c_exchange_api__", None):
        _native.learn_tensor_type(kind, api)


def _gpu_number(device: object) -> int:
    if (number := accelerator_number(device)) is None:
        raise ValueError(f"device must be a GPU such as 'cuda:0', got {device!r}")
    return number


def _torch_with_cuda() -> Any:
    torch: Any = sys.modules.get("torch")
    return torch if hasattr(torch, "cuda") and torch.cuda.is_initialized() else None
