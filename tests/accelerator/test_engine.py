"""The transfer engine, given addresses in a GPU's memory as vLLM and SGLang give them."""

import random

import pytest
from support import gpu as gpus
from support import standin
from support.engines import cause

import softub
from softub.transfer import TransferEngine, TransferNotify, TransferOpcode

PAGE, PAGES, LAYERS = 8192, 64, 4
SIZE = PAGE * PAGES


class Server:
    """An engine that has registered a tensor for each layer."""

    def __init__(self, path, exportable=True, devices=""):
        self.engine = TransferEngine(path=path)
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", devices) == 0
        self.layers = [gpus.empty(SIZE, exportable=exportable) for _ in range(LAYERS)]
        self.bases = [layer.address for layer in self.layers]
        assert self.engine.batch_register_memory(self.bases, [SIZE] * LAYERS, "cuda:0") == 0

    def where(self):
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.bases

    def scramble(self):
        for layer in self.layers:
            layer.fill(random.randbytes(SIZE))
        return self.bytes()

    def bytes(self):
        return [layer.tobytes() for layer in self.layers]

    def call(self, method, *arguments):
        return getattr(self.engine, method)(*arguments)


@pytest.fixture
def pair(spawn):
    servers = []

    def make(path="auto", **options):
        servers.append(Server(path, **options))
        return servers[-1], spawn().make(Server, path, **options)

    yield make
    for server in servers:
        server.engine.close()


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("auto", {}),
        ("auto", {"exportable": False}),
        ("wire", {}),
        ("wire", {"devices": "127.0.0.1,127.0.0.2"}),
    ],
    ids=["ipc", "staged", "wire", "two rails"],
)
def test_scattered_pages_move_between_two_servers(pair, path, options):
    ours, theirs = pair(path, **options)
    name, bases = theirs.where()
    chance = random.Random(1)
    pages = list(zip(*(chance.sample(range(PAGES), 40) for _ in "ab"), strict=True))
    local = [base + here * PAGE for base in ours.bases for here, _ in pages]
    remote = [base + there * PAGE for base in bases for _, there in pages]
    batch = name, local, remote, [PAGE] * len(local)

    def moved(sources, targets, pairs):
        layers = [bytearray(each) for each in targets]
        for source, target in zip(sources, layers, strict=True):
            for start, end in pairs:
                target[end * PAGE : (end + 1) * PAGE] = source[start * PAGE : (start + 1) * PAGE]
        return layers

    mine, others = ours.scramble(), theirs.scramble()
    assert ours.engine.batch_transfer_sync_write(*batch) == 0
    assert theirs.bytes() == moved(mine, others, pages)

    mine, others = ours.scramble(), theirs.scramble()
    assert (
        ours.engine.get_batch_transfer_status([ours.engine.batch_transfer_async_read(*batch)]) == 0
    )
    assert ours.bytes() == moved(others, mine, [each[::-1] for each in pages])


@pytest.mark.parametrize("path", ["auto", "wire"])
def test_one_batch_mixes_host_memory_and_unregistered_gpu_memory(pair, gpu, path):
    ours, theirs = pair(path)
    name, bases = theirs.where()
    first, second = random.randbytes(5000), random.randbytes(70_000)
    on_gpu, on_host = gpu.array(first), ours.engine.allocate_managed_buffer(len(second))
    assert ours.engine.write_bytes_to_buffer(on_host, second, len(second)) == 0

    batch = [on_gpu.address, on_host], [bases[0], bases[0] + 5000], [5000, 70_000]
    note = TransferNotify("request", "done")
    assert ours.engine.batch_transfer_sync(name, *batch, TransferOpcode.Write, note) == 0

    assert theirs.call("get_notifies") == [note]
    assert theirs.call("read_bytes_from_buffer", bases[0], 75_000) == first + second


def test_bytes_are_stored_in_and_loaded_from_a_gpu_address(gpu):
    array = gpu.array(b"." * 10)
    with TransferEngine() as engine:
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
        assert engine.write_bytes_to_buffer(array.address + 2, b"hello", 4) == 0
        assert array.tobytes() == engine.read_bytes_from_buffer(array.address, 10) == b"..hell...."


@pytest.mark.parametrize("path", ["auto", "wire"])
def test_a_transfer_follows_the_stream(pair, gpu, path):
    ours, theirs = pair(path)
    (name, bases), engine, source = theirs.where(), ours.engine, ours.layers[0]
    request = name, source.address, bases[0], SIZE
    assert engine.transfer_sync_write(*request) == 0

    source.fill_late(data := random.randbytes(SIZE))
    assert engine.transfer_sync_write(*request) == 0
    assert theirs.bytes()[0] == data

    source.fill_late(data := random.randbytes(SIZE))
    assert engine.get_batch_transfer_status([engine.transfer_submit_write(*request)]) == 0
    assert theirs.bytes()[0] == data

    with gpu.Stream() as stream:
        source.fill_late(data := random.randbytes(SIZE))
    engine.transfer_write_on_cuda(*request, stream.handle)
    assert theirs.bytes()[0] == data

    with stream:
        source.fill_late(bytes(SIZE))
    engine.batch_transfer_read_on_cuda(name, [source.address], [bases[0]], [SIZE], stream.handle)
    stream.synchronize()
    assert source.tobytes() == data


def test_a_transfer_on_a_stream_raises_when_it_fails(pair):
    ours, theirs = pair()
    with pytest.raises(softub.Error, match="not inside one buffer that the peer has registered"):
        ours.engine.transfer_read_on_cuda(theirs.where()[0], ours.bases[0], 4096, 8)


@pytest.mark.parametrize("path", ["auto", "wire"])
def test_unregistered_memory_is_left_alone(pair, path, caplog):
    ours, theirs = pair(path)
    name, bases = theirs.where()
    assert ours.engine.transfer_sync_write(name, ours.bases[0], bases[0], SIZE) == 0
    assert theirs.call("unregister_memory", bases[0]) == 0
    before = theirs.scramble()

    assert ours.engine.transfer_sync_write(name, ours.bases[0], bases[0], SIZE) == -1

    assert "registered" in cause(caplog)
    assert theirs.bytes() == before


def test_a_range_beyond_gpu_memory_is_refused(pair, caplog):
    ours, theirs = pair()
    name, bases = theirs.where()
    assert ours.engine.transfer_sync_write(name, ours.bases[0], bases[0], 1 << 40) == -1
    assert "nor all on one of its CUDA GPUs" in cause(caplog)
    # As softub itself marks the address of a GPU's memory.
    assert ours.engine.transfer_sync_write(name, 1 << 63 | ours.bases[0], bases[0], 8) == -1
    assert "nor all on one of its CUDA GPUs" in cause(caplog)


@pytest.mark.standin_only
def test_registering_with_no_pinned_memory_fails_and_can_be_repeated(gpu, caplog):
    array = gpu.empty(SIZE)
    with TransferEngine() as engine:
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
        with standin.configured(pinned_bytes=0):
            assert engine.register_memory(array.address, SIZE) == -1
        assert "cannot pin" in cause(caplog)
        assert engine.register_memory(array.address, SIZE) == 0


@pytest.mark.standin_only
def test_a_transfer_follows_a_stream_of_another_gpu(pair, gpu):
    ours, theirs = pair()
    (name, bases), source = theirs.where(), gpu.empty(SIZE, 1)
    with gpu.Stream(1) as stream:
        source.fill_late(data := random.randbytes(SIZE))
    ours.engine.transfer_write_on_cuda(name, source.address, bases[0], SIZE, stream.handle)
    assert theirs.bytes()[0] == data
