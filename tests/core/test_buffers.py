"""What can be written, read into and registered."""

import array
import asyncio
import ctypes
import mmap

import numpy as np
import pytest
from support.homes import pattern
from support.users import User

import softub
from softub.memory import Pool

SIZE = 4096
DATA = bytes(pattern(SIZE))
BLANKS = {
    "bytearray": lambda: bytearray(SIZE),
    "memoryview": lambda: memoryview(bytearray(SIZE + 1))[1:],
    "array": lambda: array.array("d", bytes(SIZE)),
    "mmap": lambda: mmap.mmap(-1, SIZE),
    "ctypes": lambda: (ctypes.c_uint32 * (SIZE // 4))(),
    "matrix": lambda: np.zeros((32, 32), np.float32),
    "column": lambda: np.zeros((SIZE, 1), np.uint8, order="F"),
    "records": lambda: np.zeros(SIZE // 8, [("Odd", "i4"), ("Other", "f4")]),
    "dates": lambda: np.zeros(SIZE // 8, "datetime64[s]"),
}


@pytest.fixture
def memory():
    return "alloc"


def assert_serves_every_purpose(make, device, home, remote):
    home.poke(DATA)
    buffer = make()
    remote.read_into(buffer)
    remote.write(buffer, SIZE)
    assert home.peek(SIZE, SIZE) == DATA

    buffer = make()
    with device.register(buffer) as segment:
        home.process.make(User, segment.grant(), path=remote.path).write(DATA)
        assert segment.buffer == DATA
    remote.write(buffer, 2 * SIZE)
    assert home.peek(SIZE, 2 * SIZE) == DATA


@pytest.mark.parametrize("kind", BLANKS)
def test_any_contiguous_buffer(device, home, remote, kind):
    assert_serves_every_purpose(BLANKS[kind], device, home, remote)


def test_tensors(device, home, remote):
    torch = pytest.importorskip("torch")
    for make in (
        lambda: torch.zeros(32, 32),
        lambda: torch.zeros(SIZE // 2, dtype=torch.bfloat16),
        lambda: torch.zeros(SIZE // 4, requires_grad=True),
        lambda: torch.zeros(2, SIZE // 8, dtype=torch.complex64)[1],
    ):
        assert_serves_every_purpose(make, device, home, remote)
    remote.write(torch.tensor(7))
    remote.write(torch.zeros(0))
    remote.write(torch.arange(4).reshape(1, 4)[:, 3], 8)
    assert (home.word(), home.word(8)) == (7, 3)
    with pytest.raises(ValueError, match=r"tensor\.contiguous"):
        remote.write(torch.zeros(4, 4).T)
    with pytest.raises(TypeError, match="host memory only"):
        remote.write(torch.zeros(4, device="meta"))


def test_read_only_memory_is_lent_for_reading(spawn, path):
    with softub.open() as device:
        ticket = device.register(DATA, access="r").grant()
        assert spawn().make(User, ticket, path=path).read(SIZE) == DATA
        with pytest.raises(TypeError, match="read-only"):
            device.register(DATA)


def test_unusable_data_is_named(device, remote):
    for mistake, kind, cause in (
        (lambda: remote.write("text"), TypeError, "got str; encode it first"),
        (lambda: remote.write(None), TypeError, "got NoneType"),
        (lambda: remote.write([1, 2]), TypeError, "even a list of them"),
        (lambda: remote.write(np.zeros(8)[::2]), ValueError, "not contiguous"),
        (lambda: remote.read_into(b"fixed"), TypeError, "read-only"),
        (lambda: remote.read_into(np.zeros(8, object)), TypeError, "Python objects"),
        (lambda: remote.read_into(np.zeros(8, "i8,O")), TypeError, "Python objects"),
        (lambda: remote.read_into(np.zeros(8, "M8[s],O")), TypeError, "Python objects"),
        (lambda: remote.read(-1), ValueError, "0 or more"),
        (lambda: device.register(bytearray()), ValueError, "empty"),
        (lambda: device.alloc(0), ValueError, "positive"),
        (lambda: device.alloc(1e6), TypeError, "integer"),
    ):
        with pytest.raises(kind, match=cause):
            mistake()


@pytest.fixture
def calls(device, remote, pool_apart):
    """Each kind of call that takes data, by name. Each returns once it is done with its buffer."""
    jetty = device.create_jetty()
    itself = device.import_jetty(jetty.grant())

    def posted(post):
        def call(data):
            post(data)
            assert jetty.wait()[0].ok

        return call

    def exchange(sent, received):
        jetty.post_recv(received)
        jetty.post_send(itself, sent)
        assert all(done.ok for done in jetty.wait(2))

    with Pool() as pool, remote.map() as window:
        pool.lend("4MiB")
        with pool.alloc("2MiB") as region:
            yield {
                "write": remote.write,
                "read_into": remote.read_into,
                "write of a list": lambda data: remote.write([b"", data]),
                "write_many": lambda data: remote.write_many([(0, data)]),
                "read_many": lambda data: remote.read_many([(0, data)]),
                "write_reduce": remote.write_reduce,
                "read_reduce": remote.read_reduce,
                "write_async": lambda data: asyncio.run(remote.write_async(data)),
                "post_write": posted(lambda data: jetty.post_write(remote, data)),
                "post_read": posted(lambda data: jetty.post_read(remote, data)),
                "masked write": posted(lambda data: jetty.post_write(remote, data, mask=1)),
                "post_recv": lambda data: exchange(bytes(64), data),
                "post_send": lambda data: exchange(data, bytearray(64)),
                "uncached write": window.uncached.write,
                "region write": region.write,
                "region read_into": region.read_into,
            }


def test_no_call_takes_a_transposed_array(calls, device, home):
    home.poke(DATA)
    matrix = np.arange(16, dtype=np.float32).reshape(2, 8).T
    before = matrix.copy()
    for call in (*calls.values(), device.register):
        for data in (matrix, memoryview(matrix)):
            with pytest.raises(ValueError, match="not contiguous in C order"):
                call(data)
    assert home.peek(SIZE) == DATA
    assert (matrix == before).all()


def test_a_finished_call_leaves_a_tensor_resizable(calls, jetty):
    torch = pytest.importorskip("torch")
    tensors = {name: torch.ones(16) for name in calls}
    for name, call in calls.items():
        call(tensors[name])
    jetty.close()
    for name, tensor in tensors.items():
        assert tensor.untyped_storage().resizable(), name
        tensor.untyped_storage().resize_(0)


def test_a_tensor_is_resizable_once_its_last_use_ends(device):
    torch = pytest.importorskip("torch")
    jetty, tensor = device.create_jetty(), torch.zeros(8, dtype=torch.uint8)
    storage, address = tensor.untyped_storage(), tensor.data_ptr()
    segment = device.register(tensor[4:])
    jetty.post_recv(tensor[:4])
    device.import_segment(segment.grant()).write(b"tail")
    segment.close()
    assert not storage.resizable()
    jetty.post_send(device.import_jetty(jetty.grant()), b"head")
    jetty.wait(2)
    assert tensor.data_ptr() == address
    storage.resize_(1 << 20)
    assert bytes(tensor.tolist()) == b"headtail"


def test_a_tensor_that_moves_while_it_is_posted_stays_where_it_went(device):
    torch = pytest.importorskip("torch")
    with device.create_jetty() as jetty:
        jetty.post_recv(tensor := torch.ones(4))
        tensor.share_memory_().add_(1)
    assert tensor.is_shared()
    assert tensor.tolist() == [2] * 4


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_reduction_refuses_the_other_byte_order(home, remote, dtype):
    swapped = np.ones(4, np.dtype(np.float32).newbyteorder())
    for call in (remote.write_reduce, remote.read_reduce):
        with pytest.raises(TypeError, match="byte order"):
            call(swapped, dtype=dtype)
    assert not any(home.peek(16))


def test_a_posted_tensor_cannot_be_freed_under_its_sender(device):
    torch = pytest.importorskip("torch")
    jetty, tensor = device.create_jetty(), torch.zeros(4, dtype=torch.uint8)
    jetty.post_recv([tensor])
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    jetty.post_send(device.import_jetty(jetty.grant()), b"safe")
    jetty.wait(2)
    assert bytes(tensor.tolist()) == b"safe"


def test_a_registered_tensor_cannot_be_freed_under_its_users(device):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(16, dtype=torch.uint8)
    remote = device.import_segment(device.register(tensor[4:]).grant())
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    tensor.data = torch.zeros(16)
    assert remote.read(12) == bytes(range(4, 16))


def test_a_tensor_whose_memory_does_not_hold_its_values_is_refused(remote):
    torch = pytest.importorskip("torch")
    freed, shrunk = torch.ones(16), torch.ones(16)[8:]
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(60)
    for tensor, kind, cause in (
        (freed, ValueError, "freed or shrunk"),
        (shrunk, ValueError, "freed or shrunk"),
        (torch.ones(4, dtype=torch.complex64).conj(), ValueError, "lazy conjugate"),
        (torch.ones(4).to_sparse(), TypeError, "dense tensors only"),
    ):
        with pytest.raises(kind, match=cause):
            remote.write(tensor)
