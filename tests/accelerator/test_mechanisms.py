"""How the bytes move, what `remote.reason` says of it, and what is given back afterwards."""

import random
import re
from ctypes import byref, c_int

import pytest
from support import cuda, gpu, standin
from support.gpu_homes import MEMORIES, PAIRINGS, GpuHome, assert_same, buffer
from support.homes import pattern
from support.processes import run_script, wait_until

import softub

MIB = 1 << 20
PAGES, PAGE = 2048, 2048

direct = pytest.mark.parametrize("way", ["direct"])


@direct
@pytest.mark.parametrize(
    ("memory", "words"),
    [
        ("gpu-alloc", "mapped by CUDA IPC"),
        ("gpu-register", "mapped by CUDA IPC"),
        ("gpu-unexportable", "cannot be exported.*expandable segments.*staged"),
    ],
)
def test_the_reason_names_the_mechanism(connect, device, memory, words):
    _, remote = connect(memory)
    sent = device.counters()["bytes_sent"]
    remote.write(gpu.empty(MIB))
    assert re.search(words, remote.reason)
    assert (device.counters()["bytes_sent"] - sent >= MIB) == ("staged" in words)


def scattered(array):
    places = random.Random(0).sample(range(PAGES), PAGES)
    return [(n * PAGE, array[at * PAGE :][:PAGE]) for n, at in enumerate(places)]


def move_pages(ticket, settings):
    """Write scattered pages, and read them back. Returns what the driver did for each."""
    data = pattern(PAGES * PAGE)
    source, out = gpu.array(data), gpu.empty(len(data))
    with softub.open(**settings) as device:
        remote = device.import_segment(ticket)
        with standin.counting() as writing:
            remote.write_many(scattered(source))
        with standin.counting() as reading:
            remote.read_many(scattered(out))
    assert_same(out.tobytes(), data)
    return writing, reading


@pytest.mark.standin_only
@direct
@pytest.mark.parametrize(("memory", "kind"), [("alloc", "registered"), ("gpu-alloc", "imported")])
def test_mapped_memory_is_copied_once(connect, settings, memory, kind):
    home, _ = connect(memory, PAGES * PAGE)
    writing, reading = move_pages(home.grant(), settings)
    for done, way in [(writing, f"device_to_{kind}_bytes"), (reading, f"{kind}_to_device_bytes")]:
        moved = {name: n for name, n in done.items() if "_to_" in name and name.endswith("bytes")}
        assert moved == {way: PAGES * PAGE}


@pytest.mark.standin_only
@pytest.mark.parametrize("memory", MEMORIES)
def test_many_pages_make_few_calls(connect, settings, memory):
    home, _ = connect(memory, PAGES * PAGE)
    before = home.process.call(standin.counters)
    writing, reading = move_pages(home.grant(), settings)
    for done in (writing, reading, home.process.call(standin.counters) - before):
        assert done["copy_calls"] + done["batch_calls"] + done["kernel_calls"] < PAGES / 4
        assert not any("pageable" in name for name in done)


@pytest.mark.standin_only
@pytest.mark.parametrize("memory", ["register", "gpu-unexportable"])
def test_staging_is_bounded(connect, memory):
    size = 96 * MIB
    home, remote = connect(memory, size)
    array = gpu.empty(size)
    with standin.counting() as done:
        remote.write(array)
        remote.read_into(array)
    assert done["peak_locked_bytes"] <= (33 + 2) * MIB
    assert home.process.call(standin.counters)["locked_bytes"] < size


@pytest.mark.standin_only
# A driver may answer CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE or CUDA_ERROR_NOT_FOUND.
@pytest.mark.parametrize(("answer", "memory"), [(0, "alloc"), (1, "gpu-alloc"), (500, "register")])
def test_an_old_driver_with_no_batch_call_and_no_compiler(connect, spawn, settings, answer, memory):
    home, _ = connect(memory, PAGES * PAGE)
    user = spawn()
    user.call(standin.configure, batch_lookup_result=answer, has_compiler=0)
    for done in user.call(move_pages, home.grant(), settings):
        assert done["batch_calls"] == done["kernel_calls"] == 0


def test_a_process_with_only_host_memory_never_loads_the_driver(connect, settings):
    script = """
        import sys, softub

        with softub.open(path=sys.argv[1]) as device:
            remote = device.import_segment(sys.argv[2])
            remote.write(b"from the host", 5)
            remote.write_many([(100, b"x"), (200, b"y")])
            assert remote.read(4, 5) == b"from"
            device.register(bytearray(8)), device.alloc(8), remote.reason, device.counters()
            assert "libcuda" not in open("/proc/self/maps").read()
    """
    home, _ = connect("gpu-alloc")
    done = run_script(script, settings["path"], home.grant())
    assert (done.returncode, done.stderr) == (0, "")
    assert home.peek(13, 5) == b"from the host"


def use_host_memory_beside_cuda(ticket):
    cuda.call("cuInit", 0)
    with softub.open() as device:
        device.import_segment(ticket).write(b"x")
    active = c_int()
    cuda.call("cuDevicePrimaryCtxGetState", 0, byref(c_int()), byref(active))
    return active.value


@direct
def test_host_memory_makes_no_context(connect, spawn):
    home, _ = connect("gpu-alloc")
    assert not spawn().call(use_host_memory_beside_cuda, home.grant())
    assert home.peek(1) == b"x"


ENDED_BY_HOME, ENDED_BY_USER = ["revoke", "segment", "home", "death"], ["remote", "device"]


class Mapper:
    def __init__(self, ticket):
        self.device = softub.open()
        self.remote = self.device.import_segment(ticket)
        self.remote.read_into(gpu.empty(MIB))

    def close(self, what):
        getattr(self, what).close()


@pytest.mark.standin_only
@pytest.mark.parametrize(
    ("memory", "held", "end"),
    [("gpu-alloc", "ipc_mappings", end) for end in ENDED_BY_HOME + ENDED_BY_USER]
    + [("alloc", "registered_bytes", end) for end in ENDED_BY_HOME + ENDED_BY_USER],
)
def test_an_idle_user_lets_go_of_the_homes_memory(spawn, memory, held, end):
    home = spawn().make(GpuHome, memory)
    user = spawn().make(Mapper, ticket := home.grant())
    assert user.process.call(standin.counters)[held] > 0
    {
        "revoke": lambda: home.revoke(ticket),
        "segment": lambda: home.close("segment"),
        "home": home.close,
        "death": home.process.kill,
        "remote": lambda: user.close("remote"),
        "device": lambda: user.close("device"),
    }[end]()
    wait_until(lambda: user.process.call(standin.counters)[held] == 0, 10)


def use_and_close(ticket, settings, local):
    array = buffer(local, bytes(MIB))
    with softub.open(**settings) as device:
        remote, jetty = device.import_segment(ticket), device.create_jetty()
        remote.write(array)
        remote.read_many([(0, array[:9]), (100, array[9:99])])
        jetty.post_write(remote, array)
        jetty.post_recv(array)


@pytest.mark.standin_only
def test_nothing_is_left_behind(spawn, settings):
    homes, user = spawn(), spawn()

    def holds_little(process):
        # A process keeps a stream or two, and one pair of slots, for its next copy.
        live = process.call(standin.counters)
        gone = "allocations", "registered_bytes", "ipc_mappings", "events"
        few = live["streams"] <= 4 and live["pinned_bytes"] <= 4 * MIB
        return few and not any(live[name] for name in gone)

    for local, memory in PAIRINGS:
        home = homes.make(GpuHome, memory, **settings)
        user.call(use_and_close, home.grant(), settings, local)
        home.discard()
    for process in (homes, user):
        wait_until(lambda process=process: holds_little(process), 10)


def test_a_program_may_exit_with_everything_open(connect, settings):
    script = """
        import sys, softub

        device = softub.open(path=sys.argv[1])
        remote, own = device.import_segment(sys.argv[2]), device.alloc(1 << 20, device="cuda:0")
        remote.write(own.buffer)
        view = remote.view() if remote.path == "direct" else None
        (jetty := device.create_jetty()).post_read(remote, own.buffer)
    """
    home, _ = connect("gpu-alloc")
    done = run_script(script, settings["path"], home.grant())
    assert (done.returncode, done.stderr) == (0, "")


def read_together(ticket, count, size):
    users = [softub.open(path="wire") for _ in range(count)]
    posted = [(each.create_jetty(), each.import_segment(ticket), bytearray(size)) for each in users]
    for jetty, remote, out in posted:
        jetty.post_read(remote, out)
    for (jetty, _, out), user in zip(posted, users, strict=True):
        assert jetty.wait()[0].ok
        assert_same(out, pattern(size))
        user.close()


@pytest.mark.standin_only
def test_many_readers_do_not_take_each_others_places_in_the_ring(spawn):
    home, readers = GpuHome("gpu-alloc", 8 * MIB, path="wire"), 16
    home.poke(pattern(8 * MIB))
    with standin.counting() as done:
        spawn().call(read_together, home.grant(), readers, 8 * MIB)
    home.discard()
    assert done["device_to_pinned_bytes"] < 1.5 * readers * 8 * MIB
