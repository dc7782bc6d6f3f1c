"""The arrays of torch, CuPy and JAX, on a real GPU."""

import os

import numpy as np
import pytest
from support import gpu
from support.gpu_homes import MEMORIES, assert_same
from support.homes import pattern
from support.processes import MAX_WAIT

import softub

pytestmark = pytest.mark.real_gpu

SIZE = 1 << 20
DATA = bytes(pattern(SIZE))
# About 0.1 s.
BUSY_CYCLES = 200_000_000

memories = pytest.mark.parametrize("memory", ["alloc", "gpu-alloc"])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def as_tensor(data):
    import torch

    return torch.frombuffer(bytearray(data), dtype=torch.uint8).cuda()


def bytes_of(tensor):
    import torch

    return tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy().tobytes()


@pytest.mark.parametrize("memory", MEMORIES)
def test_tensors_of_any_dtype(torch, connect, memory):
    home, remote = connect(memory)
    dtypes = torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.complex64
    for seed, dtype in enumerate(dtypes):
        data = bytes(pattern(SIZE, seed))
        rows = as_tensor(data).view(dtype).reshape(16, -1)
        remote.write(rows[1:], SIZE // 16)
        remote.write(rows[0])
        assert_same(home.peek(), data)
        remote.read_into(out := torch.empty_like(rows))
        assert_same(bytes_of(out), data)


def test_parameters_and_pinned_tensors(torch, connect):
    home, remote = connect("gpu-alloc")
    remote.write(torch.nn.Parameter(as_tensor(DATA).view(torch.float32)))
    assert_same(home.peek(), DATA)
    remote.read_into(out := torch.empty(SIZE, dtype=torch.uint8, pin_memory=True))
    assert_same(out.numpy(), DATA)


def test_a_tensor_that_is_not_contiguous_is_refused(torch, connect, device):
    home, remote = connect("alloc")
    columns = as_tensor(DATA).reshape(16, -1).T
    for call in (remote.write, remote.read_into, device.register):
        with pytest.raises(ValueError, match="contiguous"):
            call(columns)
    assert_same(home.peek(), bytes(SIZE))


@memories
@pytest.mark.parametrize("side", [False, True], ids=["default-stream", "side-stream"])
def test_work_follows_torchs_current_stream(torch, connect, device, memory, side):
    home, remote = connect(memory)
    jetty, tensor = device.create_jetty(), torch.empty(SIZE, dtype=torch.uint8, device="cuda")

    def fill_late(value):
        torch.cuda._sleep(BUSY_CYCLES)
        tensor.fill_(value)

    # A first launch loads its kernel, which may wait for the whole GPU.
    fill_late(0)
    remote.write(tensor)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if side else torch.cuda.default_stream()):
        fill_late(1)
        remote.write(tensor)
        assert_same(home.peek(), b"\1" * SIZE)

        fill_late(2)
        jetty.post_write(remote, tensor)
        assert jetty.wait(1, MAX_WAIT)[0].error is None
        assert_same(home.peek(), b"\2" * SIZE)

        fill_late(3)
        remote.read_many([(0, tensor[:9]), (9, tensor[9:])])
        assert_same(bytes_of(tensor), b"\2" * SIZE)


def test_a_registered_tensor_is_shared_in_place(torch, device, settings, home_process):
    # Small tensors share a block of torch's allocator.
    before, tensor, after = (torch.zeros(1000, dtype=torch.uint8, device="cuda") for _ in range(3))
    with device.register(tensor) as segment:
        home_process.call(write_from_a_gpu, segment.grant(), DATA[:1000], settings)
        assert bytes_of(tensor) == DATA[:1000]
        assert segment.buffer.tensor().data_ptr() == tensor.data_ptr()
    assert bytes_of(before) == bytes_of(after) == bytes(1000)


def write_from_a_gpu(ticket, data, settings):
    with softub.open(**settings) as device:
        device.import_segment(ticket).write(gpu.array(data))


@pytest.mark.parametrize("way", ["direct"])
def test_a_view_as_a_tensor(torch, connect, device):
    home, remote = connect("gpu-alloc")
    tensor = remote.view().tensor(torch.float32, (4, -1))
    assert (tensor.shape, tensor.device) == ((4, SIZE // 16), torch.device("cuda:0"))
    home.poke(np.arange(SIZE // 4, dtype=np.float32).tobytes())
    tensor.mul_(2)
    torch.cuda.synchronize()
    del tensor
    assert_same(home.peek(), (2 * np.arange(SIZE // 4, dtype=np.float32)).tobytes())

    own = device.alloc(SIZE, device="cuda:0").buffer
    own.tensor(torch.bfloat16).fill_(1)
    assert bytes_of(torch.from_dlpack(own)) == b"\x80\x3f" * (SIZE // 2)


class ExpandingHome:
    def __init__(self, size):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        import torch

        self.device = softub.open()
        self.tensor = torch.zeros(size, dtype=torch.uint8, device="cuda")
        self.segment = self.device.register(self.tensor)

    def grant(self):
        return self.segment.grant()

    def peek(self):
        return bytes_of(self.tensor)

    def write_to(self, ticket):
        self.device.import_segment(ticket).write(self.tensor)


@pytest.mark.parametrize("way", ["direct"])
def test_expandable_segments_are_staged(torch, spawn, connect, device):
    # Several of the allocator's mappings, which have 20 MiB each.
    size = (50 << 20) + 1
    data, home = bytes(pattern(size)), spawn().make(ExpandingHome, size)
    remote = device.import_segment(home.grant())
    remote.write(as_tensor(data))
    assert "expandable segments" in remote.reason
    assert_same(home.peek(), data)
    remote.read_into(out := torch.empty(size, dtype=torch.uint8, device="cuda"))
    assert_same(bytes_of(out), data)
    for memory in ("alloc", "gpu-alloc"):
        other, _ = connect(memory, size)
        home.write_to(other.grant())
        assert_same(other.peek(), data)


def test_torchs_capture_refuses_a_call_and_goes_on(torch, connect):
    home, remote = connect("alloc")
    tensor, graph = torch.zeros(SIZE, dtype=torch.uint8, device="cuda"), torch.cuda.CUDAGraph()
    tensor.add_(1)
    with torch.cuda.graph(graph):
        tensor.add_(1)
        with pytest.raises(softub.AcceleratorError, match="capturing a graph"):
            remote.write(tensor)
    graph.replay()
    remote.write(tensor)
    assert_same(home.peek(), b"\2" * SIZE)


@memories
def test_cupy(connect, device, memory):
    cupy = pytest.importorskip("cupy")
    home, remote = connect(memory)
    source, out = cupy.asarray(np.frombuffer(DATA, np.uint32)), cupy.zeros(SIZE // 4, np.uint32)
    remote.write(out)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        gpu.Stream(handle=stream.ptr).sleep(0.1)
        out.data.copy_from_device_async(source.data, SIZE, stream)
        remote.write(out)
    assert_same(home.peek(), DATA)
    own = device.alloc(SIZE, device="cuda:0").buffer
    remote.read_into(own)
    assert_same(cupy.from_dlpack(own).get(), DATA)
    home.poke(DATA[::-1])
    remote.read_into(out)
    assert_same(out.get().tobytes(), DATA[::-1])


@memories
def test_jax(connect, device, monkeypatch, memory):
    # Otherwise it takes most of the GPU.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    home, remote = connect(memory)
    array = jnp.arange(SIZE // 4, dtype=jnp.int32) * 3
    expected = (np.arange(SIZE // 4, dtype=np.int32) * 3).tobytes()
    assert array.__dlpack_device__() == (gpu.DLPACK_CUDA, 0)
    remote.write(array)
    assert_same(home.peek(), expected)
    own = device.alloc(SIZE, device="cuda:0").buffer
    remote.read_into(own)
    assert_same(np.asarray(jnp.from_dlpack(own)).tobytes(), expected)
