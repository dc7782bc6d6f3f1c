"""What counts as data: where its memory is, and of what kind.

`Buffer.borrow` and every native call take a plain buffer by themselves, and give anything else to
`locate`. So a new kind of memory, or a new source of it, is added in this file.
"""

import sys
import weakref
from typing import Any, NamedTuple, TypeAlias, cast

from softub._core import _accelerator, _native
from softub._core._accelerator import HOST, AcceleratorBuffer
from softub._core._native import Buffer
from softub._core._pointer import Pointer

# A buffer, tensor, DLPack array or Pointer that is contiguous in C order, or for a request or a
# receive a list of them. No one type covers bytes, numpy and torch before 3.12.
Data: TypeAlias = Any


class Location(NamedTuple):
    # Tagged, if it is an accelerator's: see native/protocol/base/tagged_address.hpp.
    address: int
    size: int
    # What keeps the memory allocated.
    owner: object
    # On an accelerator, the stream whose work a request must follow.
    stream: int = 0


def locate(data: Data, writable: bool, lasting: bool = False) -> Location:
    """Return where the bytes of `data` are, or raise an error that says why they cannot be used.

    `lasting` is for memory that stays in use after its call returns, such as a posted buffer.
    """
    if _is_instance(data, "torch", "Tensor"):
        return _locate_tensor(data, lasting)
    name = type(data).__name__
    if isinstance(data, Pointer | AcceleratorBuffer | Buffer):
        return _locate_own(data, writable)
    # Some dtypes, such as datetime64, have no memoryview.
    if _is_instance(data, "numpy", "ndarray"):
        in_order, readonly = data.flags.c_contiguous, not data.flags.writeable
        has_objects, remedy = data.dtype.hasobject, "use numpy.ascontiguousarray()"
    elif hasattr(data, "__dlpack_device__"):
        return _locate_dlpack(data, writable)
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
    return Location(address, data.nbytes, data)


def _locate_own(data: Pointer | AcceleratorBuffer | Buffer, writable: bool) -> Location:
    memory = data if isinstance(data, Buffer) else data._memory
    if writable and not memory.writable:
        raise TypeError(f"the {type(data).__name__} is read-only; use writable memory")
    stream = data.stream if isinstance(data, Pointer) else None
    if stream is None and memory.on_accelerator:
        stream = _accelerator.current_stream(_accelerator.number_at(memory.address))
    return Location(memory.address, memory.size, memory, stream or 0)


def _locate_dlpack(data: Data, writable: bool) -> Location:
    name = type(data).__name__
    kind, number = data.__dlpack_device__()
    if kind not in (*_accelerator.DLPACK_HOST, *_accelerator.DLPACK_CUDA):
        raise TypeError(
            f"softub moves CUDA and host memory only, and this {name} is on DLPack's device type "
            f"{int(kind)}; copy it to the CPU first"
        )
    # Its producer makes this stream wait for whatever is still to touch the array.
    stream = _accelerator.own_stream(number) if kind in _accelerator.DLPACK_CUDA else None
    handle = stream.handle if stream else None
    try:
        capsule = data.__dlpack__(stream=handle, max_version=(1, 0), copy=False)
    except TypeError:  # as DLPack says to ask a producer that is older than 1.0
        capsule = data.__dlpack__(stream=handle)
    array = _native.ImportedArray(capsule)
    if not array.is_contiguous:
        raise ValueError(f"the {name} is not contiguous in C order; copy it to one that is")
    if writable and not array.writable:
        raise TypeError(f"the {name} is read-only; use a writable array")
    address = _accelerator.tagged(number, array.address) if stream else array.address
    return Location(address if array.nbytes else 0, array.nbytes, (array, stream), handle or 0)


def dlpack_array(data: Data) -> _native.ImportedArray:
    """For its `shape`, and its `dtype` as DLPack's type code, bits and lanes."""
    return cast(tuple[_native.ImportedArray, object], _locate_dlpack(data, False).owner)[0]


def check_tensor(tensor: Any, *, anywhere: bool = False) -> None:
    """Refuse a tensor that no copy would make usable. Only `anywhere` takes one on a GPU."""
    # ROCm's builds of torch call their GPUs "cuda" too.
    is_cuda = tensor.is_cuda and not sys.modules["torch"].version.hip
    if not (tensor.is_cpu or (anywhere and is_cuda)):
        takes = "softub moves CUDA and" if anywhere else "this takes"
        raise TypeError(
            f"{takes} host memory only, and this tensor is on {tensor.device}; use tensor.cpu()"
        )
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
    check_tensor(tensor, anywhere=True)
    tensor = unwrapped(tensor)
    if not tensor.is_contiguous():
        raise ValueError("the tensor is not contiguous; use tensor.contiguous()")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is a lazy conjugate or negation; use tensor.clone()")
    storage, size = tensor.untyped_storage(), tensor.nbytes
    start, offset = storage.data_ptr(), tensor.storage_offset() * tensor.itemsize
    if size and (not start or offset + size > storage.nbytes()):
        raise ValueError("the tensor's storage has been freed or shrunk; allocate it again")
    if tensor.is_cpu or not size:
        return Location(start + offset, size, _freeze(storage) if lasting and size else storage)
    number = tensor.get_device()
    _accelerator.learn_tensor_type()
    address = _accelerator.tagged(number, start + offset)
    return Location(address, size, storage, _accelerator.current_stream(number))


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
            "expected a buffer such as bytes, a numpy array or a tensor, "
            f"got {type(data).__name__}{hint}"
        ) from None
