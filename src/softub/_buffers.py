"""What counts as data, beyond the contiguous buffers that the native core takes by itself."""

import sys
from typing import Any, TypeAlias

# Any contiguous buffer or CPU tensor, or for a request or a receive a list of them. No one type
# covers bytes, numpy and torch before 3.12.
Data: TypeAlias = Any


def convert(data: Data, writable: bool) -> Data:
    """Return a contiguous buffer over the same memory, or raise an error that says why not."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(data, torch.Tensor):
        if data.device.type != "cpu":
            raise TypeError(f"softub moves host memory only, and this tensor is on {data.device}")
        if not data.is_contiguous():
            raise ValueError("the tensor is not contiguous; use tensor.contiguous()")
        # reshape() would keep the stride of a lone element, which view() refuses.
        return data.detach().as_strided([data.numel()], [1]).view(torch.uint8).numpy()

    name = type(data).__name__
    try:
        view = memoryview(data)
    except TypeError:
        hint = "; encode it first" if isinstance(data, str) else ""
        if isinstance(data, int | float):
            hint = "; put numbers, even a list of them, in an array"
        raise TypeError(
            f"expected a buffer such as bytes, a numpy array or a CPU tensor, got {name}{hint}"
        ) from None
    with view:
        if view.format == "O":
            raise TypeError(f"the {name} holds Python objects, not data; give it a numeric dtype")
        if not view.contiguous:
            raise ValueError(f"the {name} is not contiguous; copy it to one that is")
        if writable and view.readonly:
            raise TypeError(f"the {name} is read-only; use a bytearray or a writable array")
    return data
