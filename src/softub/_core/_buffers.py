"""What counts as data, beyond the contiguous buffers that the native core takes by itself."""

import sys
from typing import Any, TypeAlias

# Any contiguous buffer or CPU tensor, or for a request or a receive a list of them. No one type
# covers bytes, numpy and torch before 3.12.
Data: TypeAlias = Any


def convert(data: Data, writable: bool, *, briefly: bool = False) -> Data:
    """Return a contiguous buffer over the same memory, or raise an error that says why not.

    torch then refuses for good to resize a tensor's storage, which keeps the buffer valid. A caller
    that is done with it when it returns says `briefly`, since FSDP frees storage by resizing it.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(data, torch.Tensor):
        if data.device.type != "cpu":
            raise TypeError(f"softub moves host memory only, and this tensor is on {data.device}")
        if not data.is_contiguous():
            raise ValueError("the tensor is not contiguous; use tensor.contiguous()")
        # reshape() would keep the stride of a lone element, which view() refuses.
        memory = data.detach().as_strided([data.numel()], [1]).view(torch.uint8)
        if briefly:
            memory = torch.from_dlpack(torch.to_dlpack(memory))  # under a storage of its own
        return memory.numpy()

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


def in_c_order(data: Data, writable: bool) -> Data:
    """Borrow it for one call. The other end cannot know its layout, so only one is taken."""
    numpy = sys.modules.get("numpy")
    # Some dtypes, such as datetime64, have no memoryview.
    if numpy is not None and isinstance(data, numpy.ndarray) and not data.dtype.hasobject:
        in_order = data.flags.c_contiguous
        if writable and not data.flags.writeable:
            raise TypeError("the array is read-only; use a writable one")
    else:
        data = convert(data, writable, briefly=True)
        with memoryview(data) as view:
            in_order = view.c_contiguous
    if not in_order:
        raise ValueError("the array is not contiguous in C order; use numpy.ascontiguousarray()")
    return data
