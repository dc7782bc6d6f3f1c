"""A small GPU array library, which works alike on a real GPU and on the stand-in.

    source = gpu.array(b"bytes")         # also gpu.empty(size); slices share its memory
    with gpu.Stream():                   # the caller's stream, as with torch.cuda.stream
        source.fill_late(b"later")
        remote.write(0, source)
    gpu.read(segment.buffer)             # the bytes of any DLPack object, as they are right now

It works in child processes too. Freeing an array waits for every stream, as cuMemFree does.
"""

import ctypes
import functools
import gc
import threading
import weakref
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_uint8, c_uint16, c_uint64, c_void_p

import numpy as np
from support import cuda

LEGACY_STREAM = 1
# The size of each mapping of an array that cannot be exported.
CHUNK = 2 << 20
DLPACK_CUDA = 2

_libc = ctypes.CDLL(None)
_thread = threading.local()


class Stream:
    """In a `with`, it is this thread's current stream. `Stream(handle=1)` is the default one."""

    def __init__(self, device=0, *, blocking=False, handle=None):
        self.device = device
        self.handle = handle
        if handle is None:
            with cuda.context(device):
                self.handle = cuda.get("cuStreamCreate", 0 if blocking else 1)
            _release_with(self, device, ("cuStreamDestroy_v2", self.handle))

    def __enter__(self):
        self._outer = getattr(_thread, "stream", None)
        _thread.stream = self
        return self

    def __exit__(self, *exception):
        _thread.stream = self._outer

    def submit(self, function, *arguments):
        """Call a function of the driver whose last parameter is a stream."""
        with cuda.context(self.device):
            cuda.call(function, *arguments, self.handle)

    def synchronize(self):
        self.submit("cuStreamSynchronize")

    def is_idle(self):
        with cuda.context(self.device):
            return cuda.is_ready("cuStreamQuery", self.handle)

    def wait_for(self, other):
        with cuda.context(self.device):
            event = cuda.get("cuEventCreate", 2)  # without timing
            cuda.call("cuEventRecord", event, other.handle)
            cuda.call("cuStreamWaitEvent", self.handle, event, 0)
            cuda.call("cuEventDestroy_v2", event)

    def sleep(self, seconds):
        """Keep the stream busy, and return at once."""
        self._launch(_libc.usleep, round(seconds * 1e6))

    @contextmanager
    def held(self, limit=10):
        """Keep the stream busy during the block, which fails if it waited for the stream.

        A real GPU may hold up other streams too, and calls that allocate or free, so do first
        whatever happens only once.
        """
        semaphore = (c_uint64 * 4)()
        _libc.sem_init(semaphore, 0, 0)
        _semaphores.append(semaphore)
        rescued = threading.Event()
        rescue = threading.Timer(limit, lambda: (rescued.set(), _libc.sem_post(semaphore)))
        self._launch(_libc.sem_wait, semaphore)
        rescue.start()
        try:
            with no_collection():
                yield
        finally:
            rescue.cancel()
            _libc.sem_post(semaphore)
        assert not rescued.is_set(), "the block waited for the stream that it was holding"

    @contextmanager
    def capturing(self):
        """Capture a graph in global mode. Raises CudaError if anything has invalidated it."""
        with cuda.context(self.device):
            cuda.call("cuStreamBeginCapture_v2", self.handle, 0)
        try:
            with no_collection():
                yield
        finally:
            graph = c_void_p()
            with cuda.context(self.device):
                cuda.call("cuStreamEndCapture", self.handle, byref(graph))
                cuda.call("cuGraphDestroy", graph)

    def _launch(self, function, argument):
        # A C function, since one in Python would need the GIL.
        with cuda.context(self.device):
            cuda.call("cuLaunchHostFunc", self.handle, function, argument)


# Never freed, since a stream may reach its semaphore long after the block has ended.
_semaphores = []


@contextmanager
def no_collection():
    """Freeing an earlier test's array would wait for every stream, and invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def current_stream(device=0):
    stream = getattr(_thread, "stream", None)
    return stream if stream and stream.device == device else Stream(device, handle=LEGACY_STREAM)


def synchronize(device=0):
    with cuda.context(device):
        cuda.call("cuCtxSynchronize")


class Array:
    """GPU memory with a shape and a dtype. Make one with `empty` or `array`."""

    def __init__(self, memory, layout):
        self._memory = memory
        # A numpy array at the GPU's address. It does the arithmetic, and must never be read.
        self._layout = layout
        self.device = memory.device
        self.address = layout.ctypes.data
        self.nbytes = layout.nbytes
        self.shape = layout.shape

    def __len__(self):
        return len(self._layout)

    def __getitem__(self, index):
        # With the ellipsis, numpy gives a view even of one element.
        return Array(self._memory, self._layout[(*np.index_exp[index], ...)])

    def view(self, dtype=np.uint8, shape=-1):
        assert self._layout.flags.c_contiguous
        return Array(self._memory, self._layout.reshape(-1).view(dtype).reshape(shape))

    def fill(self, data):
        """Store bytes now, whatever the streams are doing."""
        write(self.address, self._checked(data))

    def fill_late(self, data, delay=0.05):
        """Have the current stream store bytes after `delay` seconds, and return at once."""
        source = array(self._checked(data), self.device)
        self._memory.sources.append(source)
        stream = current_stream(self.device)
        stream.sleep(delay)
        stream.submit("cuMemcpyAsync", self.address, source.address, self.nbytes)

    def tobytes(self):
        """The bytes that are there now, whatever the streams are doing."""
        assert self._layout.flags.c_contiguous
        return read(self.address, self.nbytes)

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        assert stream != 0, "DLPack forbids stream 0, which is ambiguous"
        ours = current_stream(self.device)
        theirs = LEGACY_STREAM if stream is None else stream
        if theirs not in (-1, ours.handle):
            Stream(self.device, handle=theirs).wait_for(ours)
        # numpy's capsule has its destructor in C, as a real library's has.
        capsule = self._layout.__dlpack__(**({"max_version": max_version} if max_version else {}))
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule

    def _checked(self, data):
        assert self._layout.flags.c_contiguous
        assert memoryview(data).nbytes == self.nbytes
        return data


def empty(size, device=0, *, exportable=True):
    """Bytes of garbage. Without `exportable` they are like torch's expandable segments."""
    memory = _Memory(size, device, exportable)
    return Array(memory, np.asarray(memory))


def array(data, device=0, *, exportable=True):
    made = empty(memoryview(data).nbytes, device, exportable=exportable)
    made.fill(data)
    return made


def read(source, nbytes=None, offset=0):
    """The bytes that a DLPack object, or an address, has now. It waits for no other stream."""
    address, size, _capsule = _locate(source)
    out = np.empty(size - offset if nbytes is None else nbytes, np.uint8)
    _copy_now(out.ctypes.data, address + offset, out.nbytes, address)
    return out.tobytes()


def write(target, data, offset=0):
    """Store bytes in a DLPack object, or at an address. It waits for no other stream."""
    address, _, _capsule = _locate(target)
    source = np.frombuffer(data, np.uint8)
    _copy_now(address + offset, source.ctypes.data, source.nbytes, address)


class _Memory:
    def __init__(self, size, device, exportable):
        self.device = device
        # What `fill_late` copies from. Freeing it any sooner would wait for the stream.
        self.sources = []
        with cuda.context(device):
            if exportable:
                address = cuda.get("cuMemAlloc_v2", max(size, 1))
                undo = [("cuMemFree_v2", address)]
            else:
                address, undo = _map_chunks(-(-max(size, 1) // CHUNK), device)
        _release_with(self, device, *undo)
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
        }


def _map_chunks(count, device):
    """Returns the address, and the calls that free it. The reservation has room to grow."""
    size, reserved = count * CHUNK, (count + 2) * CHUNK
    address = cuda.get("cuMemAddressReserve", reserved, 0, 0, 0)
    pinned_on_device = (c_int * 8)(1, 0, 1, device)  # CUmemAllocationProp
    read_and_write = (c_int * 3)(1, device, 3)  # CUmemAccessDesc
    chunks = range(address, address + size, CHUNK)
    for chunk in chunks:
        handle = cuda.get("cuMemCreate", CHUNK, pinned_on_device, 0)
        cuda.call("cuMemMap", chunk, CHUNK, 0, handle, 0)
        cuda.call("cuMemRelease", handle)
    cuda.call("cuMemSetAccess", address, size, read_and_write, 1)
    unmap = [("cuMemUnmap", chunk, CHUNK) for chunk in chunks]
    return address, [("cuCtxSynchronize",), *unmap, ("cuMemAddressFree", address, reserved)]


def _release_with(owner, device, *calls):
    def release():
        # A failed context refuses these, and so does a forked child.
        with suppress(cuda.CudaError), cuda.context(device):
            for call in calls:
                cuda.call(*call)

    weakref.finalize(owner, release).atexit = False


@functools.cache
def _private_stream(device):
    return Stream(device)


def _copy_now(to, source, size, on_gpu):
    if size:
        cuda.call("cuInit", 0)
        assert cuda.attribute(on_gpu, 2) == 2, f"{on_gpu:#x} is not GPU memory"
        stream = _private_stream(cuda.attribute(on_gpu, 9))
        stream.submit("cuMemcpyAsync", to, source, size)
        stream.synchronize()


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int),
        ("device_id", c_int),
        ("ndim", c_int),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule):
    name = _capsule_name(capsule)
    header = {b"dltensor": 0, b"dltensor_versioned": 32}[name]
    return _DLTensor.from_address(_capsule_pointer(capsule, name) + header)


def _locate(data):
    """The address, the size, and what keeps the memory."""
    if isinstance(data, int):
        return data, None, None
    capsule = data.__dlpack__(stream=-1)
    tensor = _tensor_in(capsule)
    assert tensor.device_type == DLPACK_CUDA
    size = int(np.prod(tensor.shape[: tensor.ndim])) * tensor.bits * tensor.lanes // 8
    return tensor.data + tensor.byte_offset, size, capsule
