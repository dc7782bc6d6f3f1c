"""Any dense CPU tensor, as the plain memory that softub moves."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from softub._core import Data, convert


def check(action: str, *tensors: Tensor) -> None:
    for tensor in tensors:
        if not tensor.is_cpu:
            raise TypeError(
                f"{action}: softub moves host memory only, and this tensor is on {tensor.device}; "
                "use tensor.cpu()"
            )
        if tensor.layout != torch.strided or tensor.is_quantized:
            kind = "quantized" if tensor.is_quantized else tensor.layout
            raise TypeError(f"{action}: softub moves dense tensors only, and this one is {kind}")
        if _is_wrapper(tensor) and not hasattr(tensor, "trigger_wait"):
            raise TypeError(
                f"{action}: a {type(tensor).__name__} has no memory of its own; pass the tensor "
                "that it wraps"
            )


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds just its elements, in order."""
    in_order = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return bool(in_order and not _is_wrapper(tensor))


def flat(tensor: Tensor) -> Tensor:
    """Its elements in order, in one dimension. They are its own memory if it is plain."""
    dense = _unwrapped(tensor).detach().resolve_conj().resolve_neg().contiguous()
    # reshape() would keep the stride of a lone element, which view(dtype) refuses.
    return dense.as_strided([dense.numel()], [1])


def memory_of(tensor: Tensor) -> Data:
    """The bytes of `flat(tensor)`, for one call."""
    return convert(flat(tensor), False, briefly=True)


@contextmanager
def changing(tensor: Tensor) -> Iterator[Tensor]:
    """`flat(tensor)`, whose changes reach `tensor` by the end of the block."""
    elements = flat(tensor)
    yield elements
    if not is_plain(tensor):
        fill(tensor, elements)


def fill(tensor: Tensor, elements: Tensor) -> None:
    tensor = _unwrapped(tensor)
    # The tensor may have been made in inference mode, which holds for one thread only.
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(elements.view(tensor.shape))


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__")


def _unwrapped(tensor: Any) -> Tensor:
    """The result of a functional collective wraps a tensor that may not be ready."""
    inner: Tensor = tensor.trigger_wait() if _is_wrapper(tensor) else tensor
    return inner
