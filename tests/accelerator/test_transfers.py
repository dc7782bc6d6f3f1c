"""Reads and writes with GPU memory at either end, on every path."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import gpu
from support.gpu_homes import GPU_MEMORIES, MEMORIES, PAIRINGS, GpuHome, assert_same, buffer
from support.homes import pattern
from support.processes import MAX_WAIT

import softub
import softub.fabric
import softub.sim
from softub._core import Buffer, copy_many

MIB = 1 << 20
# Around a word, a packet, a request's segment, a staging slot and a mapping of virtual memory.
SIZES = [1, 7, 9, 1399, 4097, 65_535, 65_537, MIB + 1, 2 * MIB + 4099]
# More than any ring holds, and than one block of pinned pool memory.
LARGE = 40 * MIB + 13

pairings = pytest.mark.parametrize(("local", "memory"), PAIRINGS)
every_way = pytest.mark.parametrize("way", ["direct", "wire", "keyed", "lossy"])


def exchange(home, remote, local, sizes):
    """Write and read each size at odd offsets, and check the bytes around them too."""
    expected = bytearray(remote.size)
    for seed, size in enumerate(sizes):
        offset = random.Random(seed).randrange(remote.size - size + 1)
        data = pattern(size + 6, seed)
        remote.write(source := buffer(local, data)[3:-3], offset)
        expected[offset : offset + size] = data[3:-3]
        assert_same(home.peek(size, offset), data[3:-3])
        assert_same(source.tobytes(), data[3:-3])

        expected[offset : offset + size] = data = bytes(pattern(size, seed + 100))
        home.poke(data, offset)
        out = buffer(local, bytes(size + 10))
        remote.read_into(out[5:-5], offset)
        assert_same(out.tobytes(), bytes(5) + data + bytes(5))
    assert_same(home.peek(), expected)
    assert home.margins_are_blank()


@every_way
@pairings
def test_odd_sizes_and_offsets(connect, local, memory):
    exchange(*connect(memory, 3 * MIB), local, SIZES)


@pairings
def test_the_bytes_are_in_place_when_a_call_returns(connect, slow_copies, local, memory):
    exchange(*connect(memory, 3 * MIB), local, [5, 3 * MIB])


@pytest.mark.parametrize("memory", MEMORIES)
def test_the_users_memory_need_not_be_exportable(connect, memory):
    exchange(*connect(memory, 5 * MIB), "gpu-unexportable", [9, 5 * MIB - 10])


@pytest.mark.parametrize("memory", ["alloc", "gpu-register"])
def test_more_than_the_rings_hold(connect, memory):
    exchange(*connect(memory, LARGE + 100), "gpu", [LARGE])


@pytest.mark.slow
@every_way
@pairings
def test_more_than_the_rings_hold_everywhere(connect, local, memory):
    exchange(*connect(memory, LARGE + 100), local, [LARGE])


@pytest.mark.parametrize("way", ["lossy"])
def test_the_lossy_wire_does_lose_packets(connect, device):
    home, remote = connect("gpu-alloc", 2 * MIB)
    exchange(home, remote, "gpu", [2 * MIB])
    for counters in (device.counters(), home.counters()):
        assert all(counters[name] > 0 for name in ("retransmits", "duplicates", "out_of_order"))


@pytest.mark.parametrize("memory", GPU_MEMORIES)
def test_bytes_and_nothing_at_all(connect, memory):
    home, remote = connect(memory)
    assert remote.on_accelerator
    remote.write(b"plain bytes", remote.size - 11)
    remote.write(gpu.empty(8)[:0], 5)
    remote.read_into(gpu.empty(8)[:0], remote.size)
    assert remote.read(12, remote.size - 12) == b"\0plain bytes"
    assert_same(home.peek(), bytes(remote.size - 11) + b"plain bytes")


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("many", [False, True], ids=["one-request", "many"])
def test_a_list_gathers_and_scatters(connect, memory, many):
    home, remote = connect(memory)
    # The buffers of one request cannot be of both kinds.
    other = "host" if many else "gpu"
    kinds, sizes = ["gpu", other, "gpu", "gpu-unexportable", other], [5, 70_001, 1, 200_000, 3]
    parts = [bytes(pattern(size, size)) for size in sizes]
    sources = [buffer(*each) for each in zip(kinds, parts, strict=True)]
    outs = [buffer(kind, bytes(size)) for kind, size in zip(kinds, sizes[::-1], strict=True)]
    if many:
        remote.write_many([(11, sources)])
        remote.read_many([(11, outs)])
    else:
        remote.write(sources, 11)
        remote.read_into(outs, 11)
    assert_same(home.peek(sum(sizes), 11), b"".join(parts))
    assert_same(b"".join(out.tobytes() for out in outs), b"".join(parts))


@pytest.mark.parametrize("memory", ["alloc", "gpu-alloc"])
def test_pointers_and_segments_are_data(connect, device, memory):
    home, remote = connect(memory)
    data, own = pattern(MIB), device.alloc(MIB, device="cuda:0")
    source, host = gpu.array(data), buffer("host", bytes(MIB))
    remote.write(softub.Pointer(source.address, MIB))
    remote.read_into(own.buffer)
    remote.read_into(softub.Pointer(host.ctypes.data, MIB))
    for found in (home.peek(), gpu.read(own.buffer), host):
        assert_same(found, data)


@pytest.mark.parametrize("memory", ["alloc", "gpu-alloc"])
def test_neighbouring_allocations_are_not_taken_for_one(connect, memory):
    home, remote = connect(memory, 8 * MIB)
    arrays = sorted((gpu.empty(2 * MIB) for _ in range(4)), key=lambda array: array.address)
    home.poke(bytes(data := pattern(8 * MIB)))
    remote.read_many([(2 * MIB * n, array) for n, array in enumerate(arrays)])
    assert_same(b"".join(array.tobytes() for array in arrays), data)
    home.poke(bytes(8 * MIB))
    remote.write(arrays)
    assert_same(home.peek(), data)


@every_way
@pairings
def test_thousands_of_scattered_pages(connect, local, memory):
    count, page = 2000, 1000
    home, remote = connect(memory, count * page)
    data = pattern(count * page)
    source, out = buffer(local, data), buffer(local, bytes(count * page))
    places = random.Random(0).sample(range(count), count)

    def pieces(array):
        return [(at * page, array[n * page :][:page]) for n, at in enumerate(places)]

    remote.write_many(pieces(source))
    stored = home.peek()
    assert_same(b"".join(stored[at * page : (at + 1) * page] for at in places), data)
    remote.read_many(pieces(out))
    assert_same(out.tobytes(), data)


@pytest.mark.parametrize("way", ["direct"])
@pytest.mark.parametrize("alignment", [1, 16])
@pytest.mark.parametrize("memory", ["alloc", "gpu-alloc"])
def test_pieces_of_very_different_lengths(connect, memory, alignment):
    """On a real GPU, these are for each branch of softub's copy kernel."""
    rng, size = random.Random(2), 12 * MIB
    home, remote = connect(memory, size)
    data, expected, spans, at = pattern(size), bytearray(size), [], 0
    for _ in range(300):
        length = rng.choice([1, 15, 16, 17, 4096, 8193, 33_000, 100_003])
        at += -at % alignment + alignment
        spans.append(slice(at, at + length))
        expected[spans[-1]] = data[spans[-1]]
        at += length
    source, out = gpu.array(data), gpu.array(bytes(size))
    remote.write_many([(span.start, source[span]) for span in spans])
    assert_same(home.peek(), expected)
    home.poke(bytes(data))
    remote.read_many([(span.start, out[span]) for span in spans])
    assert_same(out.tobytes(), expected)


@every_way
@pytest.mark.parametrize("kinds", [["gpu"], ["gpu", "host"]], ids=["gpu", "mixed"])
@pytest.mark.parametrize("memory", MEMORIES)
def test_where_writes_overlap_the_later_wins(connect, memory, kinds):
    size, rng = 100_000, random.Random(1)
    home, remote = connect(memory, size)
    data, expected, pieces = pattern(size), bytearray(size), []
    sources = [buffer(kind, data) for kind in kinds]
    for _ in range(400):
        length = rng.choice([1, 100, 3000, 20_000])
        start, offset = rng.randrange(size - length), rng.randrange(size - length)
        pieces.append((offset, rng.choice(sources)[start : start + length]))
        expected[offset : offset + length] = data[start : start + length]
    remote.write_many(pieces)
    assert_same(home.peek(), expected)


@pairings
def test_asyncio(connect, slow_copies, local, memory):
    home, remote = connect(memory)
    data, part = pattern(MIB), MIB // 8
    source, out = buffer(local, data), buffer(local, bytes(MIB))

    async def there_and_back(at):
        await remote.write_async(source[at : at + part], at)
        await remote.read_into_async(out[at : at + part], at)
        assert_same(out[at : at + part].tobytes(), data[at : at + part])
        assert await remote.read_async(9, at) == data[at : at + 9]

    async def main():
        await asyncio.gather(*map(there_and_back, range(0, MIB, part)))

    asyncio.run(main())
    assert_same(home.peek(), data)


@pytest.mark.parametrize("memory", ["alloc", "register", "gpu-alloc", "gpu-unexportable"])
def test_threads_share_one_import(connect, memory):
    size = MIB + 1
    _, remote = connect(memory, 4 * size)

    def work(n):
        source, out = gpu.empty(size), gpu.empty(size)
        for turn in range(4):
            source.fill(data := pattern(size, 10 * n + turn))
            remote.write(source, n * size)
            remote.read_into(out, n * size)
            assert_same(out.tobytes(), data)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@pairings
def test_a_home_in_the_same_process(device, settings, local, memory):
    home = GpuHome(memory, 3 * MIB, **settings)
    with home.device:
        for user in (device, home.device):
            home.poke(bytes(3 * MIB))
            exchange(home, user.import_segment(home.grant()), local, [9, 2 * MIB + 1])


@pytest.fixture(scope="module")
def topology():
    # `make test-cuda` installs nothing.
    for module in ("pydantic", "rustworkx"):
        pytest.importorskip(module)
    return "star:hosts=2"


@pytest.fixture(scope="module")
def live_fabric(topology):
    with softub.fabric.start(topology) as fabric:
        yield fabric


@pytest.mark.parametrize(("local", "memory"), [("gpu", "alloc"), ("gpu", "gpu-register")])
def test_a_live_fabric(live_fabric, home_process, local, memory):
    home = home_process.make(GpuHome, memory, 3 * MIB, fabric=live_fabric.name, node="host0")
    with live_fabric.open("host1") as device:
        exchange(home, device.import_segment(home.grant()), local, SIZES)
    home.discard()


@pytest.mark.parametrize("transport", ["rtp", "ctp"])
def test_a_fabric_in_virtual_time(topology, slow_copies, transport):
    data = pattern(MIB + 1)
    source, out = gpu.array(data), gpu.empty(len(data))
    with softub.sim.start(topology) as fabric:
        home, user = fabric.open("host0"), fabric.open("host1")
        segment = home.alloc(len(data), device="cuda:0")
        remote, jetty = user.import_segment(segment.grant()), user.create_jetty(transport=transport)
        jetty.post_write(remote, source)
        assert jetty.wait()[0].error is None
        assert_same(gpu.read(segment.buffer), data)
        jetty.post_read(remote, out)
        assert jetty.wait()[0].error is None
        assert_same(out.tobytes(), data)


def exchange_across(ticket, address):
    data = pattern(ticket.size)
    source, out = gpu.array(data), gpu.empty(ticket.size)
    with softub.open(address=address, trusted=True, timeout=MAX_WAIT / 2) as device:
        remote = device.import_segment(ticket)
        remote.write(source)
        remote.read_into(out)
        assert_same(out.tobytes(), data)
        return remote.path, device.counters()["retransmits"] > 0


def test_two_hosts_that_lose_packets(hosts, spawn):
    size, (far, near) = 10 * MIB + 1, hosts
    settings = {"address": far.address, "trusted": True, "tcp": False}
    home = far.adopt(spawn()).make(GpuHome, "gpu-alloc", size, **settings)
    for host in hosts:
        host.drop_udp(percent=2)
    assert near.adopt(spawn()).call(exchange_across, home.grant(), near.address) == ("wire", True)
    assert_same(home.peek(), pattern(size))


@pytest.mark.standin_only
@pytest.mark.parametrize("memory", MEMORIES)
def test_buffers_on_two_gpus(connect, memory):
    home, remote = connect(memory)
    halves = bytes(pattern(MIB // 2, 1)), bytes(pattern(MIB // 2, 2))
    remote.write_many([(0, [gpu.array(halves[0], device=1), gpu.array(halves[1], device=0)])])
    assert_same(home.peek(), b"".join(halves))
    outs = gpu.empty(MIB // 2, device=0), gpu.empty(MIB // 2, device=1)
    remote.read_many([(0, outs[0]), (MIB // 2, outs[1])])
    assert_same(outs[0].tobytes() + outs[1].tobytes(), b"".join(halves))


@pytest.mark.standin_only
@pytest.mark.parametrize("visible", ["1", "1,0"])
def test_a_home_that_numbers_the_gpus_differently(spawn, monkeypatch, device, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    home = spawn().make(GpuHome, "gpu-alloc")
    exchange(home, device.import_segment(home.grant()), "gpu", [9, 100_000])


@pytest.mark.parametrize("to", ["host", "gpu", "pinned"])
@pytest.mark.parametrize("source", ["host", "gpu-unexportable"])
def test_local_copies(slow_copies, source, to):
    size = 3 * MIB + 1
    data = pattern(size)
    whole = Buffer.pinned("cuda:0", size).view() if to == "pinned" else buffer(to, bytes(size))
    parts = buffer(source, data)
    copy_many([(whole[:5], parts[:5]), ([whole[5:MIB], whole[MIB:]], [parts[5:9], parts[9:]])])
    assert_same(whole.tobytes(), data)
