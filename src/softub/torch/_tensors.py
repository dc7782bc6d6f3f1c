"""Any dense tensor, as the plain memory that softub moves."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from softub._core import check_tensor, is_wrapper, unwrapped


def check(action: str, *tensors: Tensor, anywhere: bool = False) -> None:
    """Only `anywhere` takes a tensor on a GPU."""
    for tensor in tensors:
        try:
            check_tensor(tensor, anywhere=anywhere)
        except TypeError as error:
            raise TypeError(f"{action}: {error}") from None


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds just its elements, in order."""
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return False
    return type(tensor) is Tensor or not is_wrapper(tensor)


def flat(tensor: Tensor) -> Tensor:
    """Its elements in order, in one dimension. They are its own memory if it is plain."""
    dense = unwrapped(tensor).detach().resolve_conj().resolve_neg().contiguous()
    # reshape() would keep the stride of a lone element, which view(dtype) refuses.
    return dense.as_strided([dense.numel()], [1])


@contextmanager
def changing(tensor: Tensor) -> Iterator[Tensor]:
    """`flat(tensor)`, whose changes reach `tensor` by the end of the block."""
    elements = flat(tensor)
    yield elements
    if not is_plain(tensor):
        fill(tensor, elements)


def fill(tensor: Tensor, elements: Tensor) -> None:
    tensor = unwrapped(tensor).detach()
    elements = elements.view(tensor.shape)
    for dimension, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.size(dimension) > 1:  # expanded, which `copy_` refuses
            tensor, elements = tensor.narrow(dimension, 0, 1), elements.narrow(dimension, 0, 1)
    # The tensor may have been made in inference mode, which holds for one thread only.
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(elements)
