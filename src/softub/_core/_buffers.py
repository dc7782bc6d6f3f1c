"""What counts as data: where its memory is, and of what kind.

`Buffer.borrow` and every native call take a plain buffer by themselves, and give anything else to
`locate`. So a new kind of memory, or a new source of it, is added in this file.
"""

import sys
import weakref
from bisect import bisect_right
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from softub._core._native import Buffer

# A buffer or CPU tensor that is contiguous in C order, or for a request or a receive a list of
# them. No one type covers bytes, numpy and torch before 3.12.
Data: TypeAlias = Any

# Kinds of memory are named as torch names its devices, such as "cuda:0".
HOST = "cpu"


class Location(NamedTuple):
    address: int
    size: int
    kind: str
    # What keeps the memory allocated.
    owner: object


def check_kind(kind: str, finding: str, error: type[Exception] = TypeError) -> None:
    """Refuse memory that softub cannot move. `finding` says what it is, and what to do."""
    if kind.partition(":")[0] != HOST:
        raise error(f"softub moves host memory only, and {finding}")


def locate(data: Data, writable: bool, lasting: bool = False) -> Location:
    """Return where the bytes of `data` are, or raise an error that says why they cannot be used.

    `lasting` is for memory that stays in use after its call returns, such as a posted buffer.
    """
    if _is_instance(data, "torch", "Tensor"):
        return _locate_tensor(data, lasting)
    name = type(data).__name__
    # Some dtypes, such as datetime64, have no memoryview.
    if _is_instance(data, "numpy", "ndarray"):
        in_order, readonly = data.flags.c_contiguous, not data.flags.writeable
        has_objects, remedy = data.dtype.hasobject, "use numpy.ascontiguousarray()"
    else:
        data = _view_of(data)
        in_order, readonly = data.c_contiguous, data.readonly
        has_objects, remedy = "O" in "".join(data.format.split(":")[::2]), "copy it to one that is"
    if has_objects:
        raise TypeError(f"the {name} holds Python objects, not data; give it a numeric dtype")
    # The other end cannot know a buffer's layout, so only one is taken.
    if not in_order:
        raise ValueError(f"the {name} is not contiguous in C order; {remedy}")
    if writable and readonly:
        raise TypeError(f"the {name} is read-only; use a bytearray or a writable array")
    address = Buffer.borrow(data, False).address if type(data) is memoryview else data.ctypes.data
    return Location(address, data.nbytes, HOST, data)


def check_tensor(tensor: Any) -> None:
    """Refuse a tensor that no copy would make usable."""
    if not tensor.is_cpu:
        check_kind(str(tensor.device), f"this tensor is on {tensor.device}; use tensor.cpu()")
    if tensor.layout != sys.modules["torch"].strided or tensor.is_quantized:
        kind = "quantized" if tensor.is_quantized else tensor.layout
        raise TypeError(f"softub moves dense tensors only, and this one is {kind}")
    if is_wrapper(tensor) and not hasattr(tensor, "trigger_wait"):
        raise TypeError(
            f"a {type(tensor).__name__} has no memory of its own; pass the tensor that it wraps"
        )


def is_wrapper(tensor: Any) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def unwrapped(tensor: Any) -> Any:
    """The result of a functional collective wraps a tensor that may not be ready."""
    return tensor.trigger_wait() if is_wrapper(tensor) else tensor


def _locate_tensor(tensor: Any, lasting: bool) -> Location:
    check_tensor(tensor)
    tensor = unwrapped(tensor)
    if not tensor.is_contiguous():
        raise ValueError("the tensor is not contiguous; use tensor.contiguous()")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is a lazy conjugate or negation; use tensor.clone()")
    storage, size = tensor.untyped_storage(), tensor.nbytes
    start, offset = storage.data_ptr(), tensor.storage_offset() * tensor.itemsize
    if size and (not start or offset + size > storage.nbytes()):
        raise ValueError("the tensor's storage has been freed or shrunk; allocate it again")
    owner = _freeze(storage) if lasting and size else storage
    return Location(start + offset, size, tensor.device.type, owner)


class _Frozen:
    """Shared by all who use one storage. Its finalizer keeps the memory, and gives it back."""


_frozen: weakref.WeakValueDictionary[int, _Frozen] = weakref.WeakValueDictionary()


def _freeze(storage: Any) -> object:
    """Have torch refuse to resize `storage`, and so to free it, for as long as the result lives."""
    torch = sys.modules["torch"]
    if not storage.resizable():
        return _frozen.get(id(storage), storage)
    if not hasattr(storage, "_swap_data_ptr_"):
        # An older torch can only refuse for good, which it does once numpy has seen the storage.
        torch.empty(0, dtype=torch.uint8, device=HOST).set_(storage).numpy()
        return storage
    # The storage trades its allocation for a fixed view of the same bytes, and later trades back.
    view = Buffer.at(storage.data_ptr(), storage.nbytes())
    allocation = torch.frombuffer(view, dtype=torch.uint8).untyped_storage()
    frozen = _Frozen()
    storage._swap_data_ptr_(allocation)
    if not allocation.resizable():  # another thread was first
        return _frozen.get(id(storage), storage)
    weakref.finalize(frozen, _thaw, storage, allocation)
    _frozen[id(storage)] = frozen
    return frozen


def _thaw(storage: Any, allocation: Any) -> None:
    # Unless it has moved meanwhile, as by share_memory_().
    if storage.data_ptr() == allocation.data_ptr():
        storage._swap_data_ptr_(allocation)


def _is_instance(data: Data, library: str, name: str) -> bool:
    """Without importing the library, since then `data` cannot be of it."""
    return isinstance(data, getattr(sys.modules.get(library), name, ()))


def _view_of(data: Data) -> memoryview:
    try:
        return memoryview(data)
    except TypeError:
        hint = "; encode it first" if isinstance(data, str) else ""
        if isinstance(data, int | float):
            hint = "; put numbers, even a list of them, in an array"
        raise TypeError(
            "expected a buffer such as bytes, a numpy array or a CPU tensor, "
            f"got {type(data).__name__}{hint}"
        ) from None


class AddressSpace:
    """What is mapped now, so that a wild or GPU address raises `error` and does not crash."""

    def __init__(self, error: type[Exception]) -> None:
        self._error = error
        self._areas = []
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            bounds, rights, _ = line.split(b" ", 2)
            if rights.startswith(b"r"):
                start, _, end = bounds.partition(b"-")
                self._areas.append((int(start, 16), int(end, 16), rights.startswith(b"rw")))

    def check(self, address: int, size: int, storing: bool = False) -> bool:
        """Raise unless the range can be used. Returns whether all of it is writable."""
        index = max(0, bisect_right(self._areas, address, key=lambda area: area[0]) - 1)
        reached, writable = address, True
        while reached < address + size and index < len(self._areas):
            start, end, area_writable = self._areas[index]
            if not start <= reached < end:
                break
            reached, writable, index = end, writable and area_writable, index + 1
        what = describe_range(address, size)
        check_kind(
            HOST if reached >= address + size else "unknown",
            f"{what} are not host memory of this process; it cannot reach a GPU's or NPU's, so "
            "copy the data to the CPU first",
            self._error,
        )
        if storing and not writable:
            raise self._error(f"{what} are read-only; use a writable buffer")
        return writable


def describe_range(address: int, size: int) -> str:
    return f"the {size:,} bytes at {address:#x}"
