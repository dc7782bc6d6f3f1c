"""What cannot be done with GPU memory is refused by name, and changes nothing."""

import numpy as np
import pytest
from support import cuda, gpu
from support.gpu_homes import assert_same
from support.homes import pattern
from support.processes import run_script

import softub
from softub.memory import Lock

SIZE = 1 << 16
DATA = bytes(pattern(SIZE))
ONES = np.ones(16, np.float32)

ON_A_GPU_SEGMENT = {
    "window": [lambda remote, jetty: remote.map()],
    "atomic": [
        lambda remote, jetty: remote.fetch_add(0, 1),
        lambda remote, jetty: remote.compare_swap(0, 0, 1),
        lambda remote, jetty: remote.atomic("xor", 0, 1, width=64),
        lambda remote, jetty: jetty.post_atomic(remote, "add", 0, 1),
        lambda remote, jetty: jetty.post_write(remote, b"x", 8, add=(remote, 0, 1)),
    ],
    "Lock": [lambda remote, jetty: Lock(remote).acquire()],
    "SharedWindow": [lambda remote, jetty: remote.share()],
    "reduc": [
        lambda remote, jetty: remote.write_reduce(ONES),
        lambda remote, jetty: jetty.post_write(remote, ONES, reduce="sum"),
    ],
    "mask": [lambda remote, jetty: jetty.post_write(remote, bytes(64), mask=1)],
}


@pytest.mark.parametrize("name", ON_A_GPU_SEGMENT)
def test_on_a_gpu_segment(connect, device, name):
    home, remote = connect("gpu-alloc", SIZE)
    home.poke(DATA)
    jetty, requests = device.create_jetty(), device.counters()["requests"]
    for call in ON_A_GPU_SEGMENT[name]:
        with pytest.raises(softub.Unsupported, match=name):
            call(remote, jetty)
    assert (device.counters()["requests"], jetty.poll()) == (requests, [])
    assert_same(remote.read(SIZE), DATA)


def test_with_a_gpu_buffer(connect, device):
    home, remote = connect("alloc", SIZE)
    jetty, array = device.create_jetty(), gpu.array(ONES).view(np.float32)
    with pytest.raises(softub.Unsupported, match="reduc"):
        remote.read_reduce(array, dtype="float32")
    with pytest.raises(softub.Unsupported, match="reduc"):
        remote.write_reduce(array, dtype="float32")
    with pytest.raises(softub.Unsupported, match="mask"):
        jetty.post_write(remote, array, mask=1)
    assert array.tobytes() == ONES.tobytes()
    assert_same(home.peek(), bytes(SIZE))


@pytest.mark.parametrize("memory", ["alloc", "gpu-alloc"])
def test_one_request_with_buffers_of_both_kinds(connect, device, memory):
    home, remote = connect(memory, SIZE)
    mixed = [gpu.array(b"gpu"), bytearray(b"host")]
    for call in (remote.write, remote.read_into, device.create_jetty().post_recv):
        with pytest.raises(softub.Unsupported, match="all be on the host, or all on one GPU"):
            call(mixed)
    assert (mixed[0].tobytes(), mixed[1]) == (b"gpu", b"host")
    assert_same(home.peek(), bytes(SIZE))


def test_data_that_is_not_in_one_piece(connect):
    home, remote = connect("alloc", SIZE)
    rows = gpu.array(DATA).view(np.uint16, (256, -1))
    for data in (rows[::2], rows[:, :5]):
        with pytest.raises(ValueError, match="contiguous"):
            remote.write(data)
        with pytest.raises(ValueError, match="contiguous"):
            remote.write_many([(0, rows[0]), (1000, data)])
    assert_same(home.peek(), bytes(SIZE))
    remote.write(rows[3:5])
    assert home.peek(512) == DATA[768:1280]


def test_a_pointer_to_what_is_not_there(connect, device):
    home, remote = connect("alloc", 8 << 20)
    # The addresses after it are reserved, so they are no other allocation's.
    array = gpu.empty(gpu.CHUNK, exportable=False)
    for address, size in [(array.address, gpu.CHUNK + 1), (array.address + gpu.CHUNK, 8), (8, 8)]:
        for call in (remote.write, remote.read_into, device.register):
            with pytest.raises(ValueError, match=f"{address:#x}"):
                call(softub.Pointer(address, size))
    assert_same(home.peek(), bytes(8 << 20))


def test_a_buffer_that_overlaps_the_bytes_that_it_names(device):
    array = gpu.array(DATA)
    remote = device.import_segment(device.register(array).grant())
    with pytest.raises(ValueError, match="also names in the segment"):
        remote.write(array[:1000], 500)
    assert_same(array.tobytes(), DATA)
    remote.write(array[:1000], 1000)
    assert array[1000:2000].tobytes() == DATA[:1000]


@pytest.mark.parametrize("way", ["direct"])
def test_no_such_device(device):
    cuda.call("cuInit", 0)
    missing = f"cuda:{cuda.get('cuDeviceGetCount')}"
    with pytest.raises(softub.AcceleratorError, match=missing):
        device.alloc(8, device=missing)
    for name in ("npu:0", "cuda:-1", "cuda:x"):
        with pytest.raises(ValueError, match=name):
            device.alloc(8, device=name)


ALLOCATE = """
    import softub

    with softub.open() as device:
        try:
            device.alloc(8, device="cuda:0")
        except softub.AcceleratorError as error:
            print(error)
        device.import_segment(device.alloc(8).grant()).write(b"host")
"""


def test_no_gpu_is_visible():
    done = run_script(ALLOCATE, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stderr) == (0, "")
    assert "CUDA_VISIBLE_DEVICES" in done.stdout


def test_the_driver_cannot_be_loaded(tmp_path, monkeypatch):
    (tmp_path / cuda.SONAME).write_text("not a library")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    done = run_script(ALLOCATE)
    assert (done.returncode, done.stderr) == (0, "")
    assert "install NVIDIA's driver" in done.stdout


@pytest.mark.unsanitized
def test_a_forked_child_is_told_why():
    script = """
        import os, softub

        segment = softub.open().alloc(8, device="cuda:0")
        if os.fork() == 0:
            try:
                softub.open().alloc(8, device="cuda:0")
            except softub.AcceleratorError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "fork" in run_script(script).stdout
