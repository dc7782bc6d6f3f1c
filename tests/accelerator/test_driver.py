"""What softub relies on in CUDA's driver. On a real GPU, these tests check the stand-in."""

import ctypes
import mmap
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64

import numpy as np
import pytest
from support import cuda, gpu, standin
from support.homes import pattern
from support.processes import wait_until

MIB = 1 << 20
MEMORY_TYPE, IS_MANAGED, ORDINAL, EXPORTABLE = 2, 8, 9, 10
RANGE_START, RANGE_SIZE, MAPPING_SIZE, MAPPING_BASE = 11, 12, 18, 19
READ_ONLY = 8


class IpcHandle(ctypes.Structure):
    _fields_ = (("words", c_uint64 * 8),)


def refused(name=""):
    return pytest.raises(cuda.CudaError, match=f"CUDA_ERROR_{name}")


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@pytest.fixture
def context():
    with cuda.context():
        yield


@pytest.fixture
def pinned(context):
    address = cuda.get("cuMemHostAlloc", MIB, 1)
    yield address
    cuda.call("cuMemFreeHost", address)


@contextmanager
def registered(address, size, flags=0):
    cuda.call("cuMemHostRegister_v2", address, size, flags)
    try:
        yield
    finally:
        cuda.call("cuMemHostUnregister", address)


def shared_pages(size, protection=mmap.PROT_READ | mmap.PROT_WRITE):
    return np.frombuffer(mmap.mmap(-1, size, prot=protection), np.uint8)


def find_batch_call():
    function, status = ctypes.c_void_p(), c_int()
    name = b"cuMemcpyBatchAsync"
    cuda.call("cuGetProcAddress_v2", name, byref(function), 12080, 0, byref(status))
    return function.value and ctypes.CFUNCTYPE(c_int)(function.value)


def copy_batch(stream, copies):
    """Each copy is a destination, a source and a size."""
    columns = [(c_uint64 * len(copies))(*column) for column in zip(*copies, strict=True)]
    in_stream_order, first, failed = (c_int * 6)(1), c_uint64(0), c_uint64()
    rest = len(copies), in_stream_order, byref(first), 1, byref(failed)
    stream.submit(find_batch_call(), *columns, *rest)


def export(address):
    handle = IpcHandle()
    with cuda.context():
        cuda.call("cuIpcGetMemHandle", byref(handle), address)
    return bytes(handle)


def open_handle(handle):
    with cuda.context():
        return cuda.get("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(handle), 1)


class Exporter:
    def __init__(self, data):
        self.array = gpu.array(data)

    def export(self, offset=0):
        return export(self.array.address + offset)

    def tobytes(self):
        return self.array.tobytes()


def start_up():
    with refused("NOT_INITIALIZED"):
        cuda.get("cuDeviceGetCount")
    cuda.call("cuInit", 0)
    flags, before, after = c_int(), c_int(), c_int()
    cuda.call("cuDevicePrimaryCtxGetState", 0, byref(flags), byref(before))
    cuda.primary_context(0)
    cuda.call("cuDevicePrimaryCtxGetState", 0, byref(flags), byref(after))
    assert (before.value, after.value) == (0, 1)
    if (child := os.fork()) == 0:
        os._exit(cuda.library().cuInit(0))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_nothing_works_before_init_or_in_a_forked_child(spawn):
    not_initialized = 3
    assert spawn().call(start_up) == not_initialized


@pytest.mark.parametrize(
    "call",
    [("cuMemAlloc_v2", 8), ("cuMemHostAlloc", 8, 0), ("cuStreamCreate", 1), ("cuEventCreate", 2)],
    ids=lambda call: call[0],
)
def test_a_context_is_current_in_one_thread_only(context, call):
    with refused("INVALID_CONTEXT"):
        in_thread(cuda.get, *call)


def test_a_pointer_says_what_it_is_without_a_context(pinned):
    array, plain = gpu.empty(4 * MIB), np.zeros(8)
    asked = MEMORY_TYPE, IS_MANAGED, ORDINAL, EXPORTABLE, RANGE_START, RANGE_SIZE
    answers = [in_thread(cuda.attribute, array.address + 5, number) for number in asked]
    assert answers == [2, 0, 0, 1, array.address, 4 * MIB]
    assert cuda.attribute(pinned + 5, MEMORY_TYPE) == 1
    assert cuda.attribute(plain.ctypes.data, MEMORY_TYPE) == 0


def test_virtual_memory_is_many_mappings_that_cannot_be_exported(context):
    data = pattern(3 * gpu.CHUNK)
    array = gpu.array(data, exportable=False)
    second = array.address + gpu.CHUNK
    asked = MEMORY_TYPE, EXPORTABLE, RANGE_START, RANGE_SIZE, MAPPING_BASE, MAPPING_SIZE
    answers = [cuda.attribute(second + 5, number) for number in asked]
    assert answers == [2, 0, array.address, 5 * gpu.CHUNK, second, gpu.CHUNK]
    base, size = c_uint64(), c_uint64()
    cuda.call("cuMemGetAddressRange_v2", byref(base), byref(size), second + 5)
    assert (base.value, size.value) == (second, gpu.CHUNK)
    assert cuda.attribute(array.address + len(data), MEMORY_TYPE) == 0
    assert array.tobytes() == data
    with refused():
        export(array.address)


def test_a_copy_stays_inside_its_allocation(pinned):
    array = gpu.empty(4 * MIB)
    with refused("INVALID_VALUE"):
        gpu.Stream().submit("cuMemcpyAsync", array.address + 4 * MIB - 8, pinned, 16)


def test_more_than_the_gpu_has_is_refused(context):
    free, total = c_uint64(), c_uint64()
    cuda.call("cuMemGetInfo_v2", byref(free), byref(total))
    assert 0 < free.value <= total.value
    with refused("OUT_OF_MEMORY"):
        gpu.empty(2 * total.value)
    assert gpu.array(b"still works").tobytes() == b"still works"


def test_a_copy_reads_pinned_memory_when_its_turn_comes(pinned):
    array, stream, event = gpu.empty(MIB), gpu.Stream(), cuda.get("cuEventCreate", 2)
    assert cuda.is_ready("cuEventQuery", event)
    with stream.held():
        stream.submit("cuMemcpyAsync", array.address, pinned, MIB)
        stream.submit("cuEventRecord", event)
        ctypes.memset(pinned, 7, MIB)
        assert not stream.is_idle()
        assert not cuda.is_ready("cuEventQuery", event)
    wait_until(lambda: cuda.is_ready("cuEventQuery", event))
    cuda.call("cuEventDestroy_v2", event)
    assert array.tobytes() == b"\7" * MIB


def test_a_copy_is_done_with_pageable_memory_when_it_returns():
    array, stream = gpu.empty(MIB), gpu.Stream()
    source, out = np.full(MIB, 7, np.uint8), np.zeros(MIB, np.uint8)
    stream.sleep(0.02)
    stream.submit("cuMemcpyAsync", array.address, source.ctypes.data, MIB)
    source[:] = 0
    stream.submit("cuMemcpyAsync", out.ctypes.data, array.address, MIB)
    assert (out == 7).all()


@pytest.mark.parametrize("default_first", [True, False])
def test_the_default_stream_and_a_blocking_one_wait_for_each_other(default_first):
    array, streams = gpu.empty(8), [gpu.Stream(blocking=True), gpu.current_stream()]
    first, second = reversed(streams) if default_first else streams
    with first:
        array.fill_late(b"11111111")
    second.submit("cuMemsetD8Async", array.address, ord("2"), 4)
    gpu.synchronize()
    assert array.tobytes() == b"22221111"


def test_a_non_blocking_stream_ignores_the_default_one():
    stream = gpu.Stream()
    with gpu.current_stream().held():
        assert stream.is_idle()


def test_dlpack_makes_the_consumers_stream_wait():
    array, consumer = gpu.array(b"old"), gpu.Stream()
    with gpu.Stream():
        array.fill_late(b"new")
        array.__dlpack__(stream=consumer.handle)
    consumer.synchronize()
    assert gpu.read(array) == b"new"
    assert gpu.read(array[1:]) == b"ew"


def test_freeing_waits_for_every_stream():
    array, other = gpu.array(b"old"), gpu.empty(4 * MIB)
    with gpu.Stream():
        array.fill_late(b"new")
    del other
    assert array.tobytes() == b"new"


@pytest.mark.parametrize("exportable", [True, False])
def test_a_batch_scatters_pages(pinned, exportable):
    data, page = bytes(pattern(MIB)), 4096
    ctypes.memmove(pinned, data, MIB)
    array, stream = gpu.empty(4 * MIB, exportable=exportable), gpu.Stream()
    # One page lies across two mappings.
    places = [gpu.CHUNK - 100 + 2 * page * n for n in range(-128, 128)]
    copies = [(array.address + at, pinned + page * n, page) for n, at in enumerate(places)]
    copy_batch(stream, copies)
    stream.synchronize()
    whole = array.tobytes()
    assert b"".join(whole[at : at + page] for at in places) == data
    with refused("INVALID_VALUE"):
        copy_batch(gpu.Stream(handle=0), copies)


def test_a_copy_stays_inside_one_registration(context):
    pages, array, stream = shared_pages(2 * MIB), gpu.empty(2 * MIB), gpu.Stream()
    first, second = pages.ctypes.data, pages.ctypes.data + MIB
    with registered(first, MIB):
        with refused("HOST_MEMORY_ALREADY_REGISTERED"):
            cuda.call("cuMemHostRegister_v2", first + 4096, MIB, 0)
        with refused("INVALID_VALUE"):
            stream.submit("cuMemcpyAsync", array.address, first, 2 * MIB)
        with registered(second, MIB), refused("INVALID_VALUE"):
            stream.submit("cuMemcpyAsync", array.address, first, 2 * MIB)
    with refused("HOST_MEMORY_NOT_REGISTERED"):
        cuda.call("cuMemHostUnregister", first)


def test_read_only_memory_is_registered_as_such(context):
    pages, array, stream = shared_pages(MIB, mmap.PROT_READ), gpu.array(b"\1" * MIB), gpu.Stream()
    with refused():
        cuda.call("cuMemHostRegister_v2", pages.ctypes.data, MIB, 0)
    with registered(pages.ctypes.data, MIB, READ_ONLY):
        stream.submit("cuMemcpyAsync", array.address, pages.ctypes.data, MIB)
        stream.synchronize()
    assert array.tobytes() == bytes(MIB)


def test_ipc_shares_a_whole_allocation_and_counts_its_opens(spawn, context):
    data = bytes(pattern(4 * MIB))
    exporter = spawn().make(Exporter, data)
    address = open_handle(exporter.export(offset=4096))
    assert open_handle(exporter.export()) == address
    cuda.call("cuIpcCloseMemHandle", address)
    assert gpu.read(address, len(data)) == data
    gpu.write(address, b"stored")
    assert exporter.tobytes() == b"stored" + data[6:]
    cuda.call("cuIpcCloseMemHandle", address)
    assert cuda.attribute(address, MEMORY_TYPE) == 0


def read_after_killing(pid, handle, size):
    address = open_handle(handle)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not os.path.exists(f"/proc/{pid}"))
    return gpu.read(address, size)


def test_an_ipc_mapping_outlives_its_exporter(spawn):
    data = bytes(pattern(4 * MIB))
    exporter = spawn().make(Exporter, data)
    # In a process of its own, since a wrong guess would cost the context.
    assert (
        spawn().call(read_after_killing, exporter.process.pid, exporter.export(), 64) == data[:64]
    )


def test_a_process_cannot_open_its_own_handle():
    array = gpu.empty(4 * MIB)
    handle = export(array.address)
    with refused():
        open_handle(handle)


def allocate_in_mode(mode):
    with cuda.context():
        cuda.call("cuThreadExchangeStreamCaptureMode", byref(c_int(mode)))
        return cuda.get("cuMemAlloc_v2", 8)


def test_only_a_relaxed_thread_may_allocate_during_a_capture(context):
    stream, status, strict, relaxed = gpu.Stream(), c_int(), 0, 2
    with stream.capturing():
        address = in_thread(allocate_in_mode, relaxed)
        cuda.call("cuStreamIsCapturing", stream.handle, byref(status))
    assert status.value == 1
    cuda.call("cuMemFree_v2", address)
    with refused("STREAM_CAPTURE_INVALIDATED"), stream.capturing(), refused("STREAM_CAPTURE_UNSUP"):
        in_thread(allocate_in_mode, strict)


def touch_device_memory():
    array = gpu.empty(8)
    ctypes.string_at(array.address, 1)


def uuids():
    cuda.call("cuInit", 0)
    found = [ctypes.create_string_buffer(16) for _ in range(cuda.get("cuDeviceGetCount"))]
    for ordinal, uuid in enumerate(found):
        cuda.call("cuDeviceGetUuid_v2", uuid, ordinal)
    return [uuid.raw for uuid in found]


def copy_into_a_failure():
    to, source, stream = gpu.empty(8), gpu.empty(8), gpu.Stream()
    standin.configure(copies_until_failure=0)
    stream.submit("cuMemcpyAsync", to.address, source.address, 8)
    with refused("ILLEGAL_ADDRESS"):
        stream.synchronize()
    with refused("ILLEGAL_ADDRESS"):
        gpu.empty(8)


@pytest.mark.standin_only
class TestStandIn:
    def test_the_cpu_faults_on_device_memory(self, spawn):
        with pytest.raises(AssertionError, match=f"died: -{signal.SIGSEGV.value}"):
            spawn().call(touch_device_memory)

    def test_a_missing_wait_gives_wrong_bytes(self, pinned):
        array, stream = gpu.empty(8), gpu.Stream()
        garbage = array.tobytes()
        assert garbage != bytes(8)
        ctypes.memmove(pinned, b"intended", 8)
        with standin.configured(delay_us=60_000_000):
            stream.submit("cuMemcpyAsync", array.address, pinned, 8)
        assert array.tobytes() == garbage
        ctypes.memmove(pinned, b"too soon", 8)
        stream.synchronize()
        assert array.tobytes() == b"too soon"

    def test_a_batch_runs_out_of_order_and_is_counted(self, pinned):
        array, stream = gpu.empty(1), gpu.Stream()
        ctypes.memmove(pinned, b"12", 2)
        with standin.counting() as done:
            copy_batch(stream, [(array.address, pinned, 1), (array.address, pinned + 1, 1)])
        stream.synchronize()
        assert array.tobytes() == b"1"
        assert (done["batch_calls"], done["copies"], done["pinned_to_device_bytes"]) == (1, 2, 2)

    def test_limits_hold(self, context):
        with standin.configured(device_bytes=MIB, pinned_bytes=MIB):
            with refused("OUT_OF_MEMORY"):
                gpu.empty(MIB + 1)
            with refused("OUT_OF_MEMORY"):
                cuda.get("cuMemHostAlloc", MIB + 1, 0)

    def test_a_failure_shows_at_the_wait_and_stays(self, spawn):
        spawn().call(copy_into_a_failure)

    def test_an_old_driver_has_no_batch_call(self):
        with standin.configured(batch_lookup_result=500), refused("NOT_FOUND"):
            find_batch_call()

    def test_two_gpus_can_be_hidden_and_renumbered(self, spawn, monkeypatch):
        first, second = uuids()
        assert first != second
        assert gpu.array(b"second", device=1).tobytes() == b"second"
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
        assert spawn().call(uuids) == [second]
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        with refused("NO_DEVICE"):
            spawn().call(uuids)
