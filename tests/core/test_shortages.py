"""Too little memory, or too few descriptors, is an error that says so."""

import ctypes
import os
import resource
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support.homes import Home
from support.users import User

import softub
from softub._base import _host_memory

# UBSan opens a pipe to check an object's type, and reports an error when it cannot.
exhausts_descriptors = pytest.mark.unsanitized

MIB = 1 << 20
M_ARENA_MAX = -8


@contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def address_space(room):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return limited(resource.RLIMIT_AS, pages * resource.getpagesize() + room)


@pytest.fixture
def steady_process(spawn):
    """A process for `address_space`, in which threads share one malloc arena.

    Otherwise a device's thread reserves 64 MiB at its first malloc. If that comes between measuring
    the address space and limiting it, the process is over its limit and every allocation fails.
    """
    process = spawn()
    process.call(use_one_arena)
    return process


def use_one_arena():
    assert ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def file_size(room):
    return limited(resource.RLIMIT_FSIZE, room)


@contextmanager
def descriptors(spare):
    hoard = []
    with limited(resource.RLIMIT_NOFILE, 256):
        with suppress(OSError):
            while True:
                hoard.append(os.dup(2))
        for _ in range(spare):
            os.close(hoard.pop())
        try:
            yield
        finally:
            for descriptor in hoard:
                os.close(descriptor)


@pytest.mark.parametrize("size", [1 << 45, 1 << 63, 1 << 100])
def test_more_than_the_machine_has(size):
    with softub.open() as device, pytest.raises(softub.OutOfMemory, match="are available"):
        device.alloc(size)


def allocate_within(limit, advice):
    with softub.open() as device, limit(32 * MIB):
        with pytest.raises(softub.OutOfMemory, match=advice):
            device.alloc(128 * MIB)
        device.alloc(MIB).buffer[:] = bytes(MIB)


@pytest.mark.unsanitized
def test_more_than_the_address_space_allows(steady_process):
    steady_process.call(allocate_within, address_space, "memory limits")


def test_more_than_the_file_size_limit_allows(spawn):
    spawn().call(allocate_within, file_size, "ulimit -f")


def open_without_room_for_a_thread():
    with address_space(MIB // 2), pytest.raises(softub.Error, match=r"thread.*ulimit"):
        # A few threads can start on stacks that the C library has kept.
        _ = [softub.open() for _ in range(20)]


@pytest.mark.unsanitized
def test_no_room_for_the_controller(steady_process):
    steady_process.call(open_without_room_for_a_thread)


def write_without_room_to_map(ticket):
    with softub.open(path="direct") as device, address_space(32 * MIB):
        remote = device.import_segment(ticket)
        remote.write(b"end", remote.size - 3)
        return remote.reason


@pytest.mark.unsanitized
def test_a_segment_too_large_to_map_is_still_reached(spawn, steady_process):
    home = spawn().make(Home, "alloc", 128 * MIB)
    assert "mapped" not in steady_process.call(write_without_room_to_map, home.grant())
    assert home.peek(3, 128 * MIB - 3) == b"end"


CGROUP_2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/memory.current": "100\n",
    "sys/fs/cgroup/pod/memory.max": "9000\n",
    "sys/fs/cgroup/pod/memory.current": "5000\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 4700\nactive_file 100\ninactive_file 200\n",
}
# A container sees its own group at the top of the mount, under the name that the host gave it.
CGROUP_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_active_file 100\ntotal_inactive_file 200\n",
}
MACHINE = {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 10 kB\nSwapFree: 2 kB\n"}


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "room"),
    [({}, None), (MACHINE, 12 << 10), (MACHINE | CGROUP_2, 4300), (MACHINE | CGROUP_1, 4300)],
)
def test_the_tightest_limit_counts(tmp_path, files, room):
    assert _host_memory.available_memory(root=lay_out(tmp_path, files)) == room


def test_alloc_respects_a_cgroup_limit(tmp_path, monkeypatch):
    available = _host_memory.available_memory
    monkeypatch.setattr(
        "softub._core._device.available_memory", lambda: available(lay_out(tmp_path, CGROUP_2))
    )
    with softub.open() as device:
        device.alloc(4300)
        with pytest.raises(softub.OutOfMemory, match="only 4,300"):
            device.alloc(4301)


def open_and_allocate(spare):
    before = os.listdir("/proc/self/fd")
    try:
        with descriptors(spare), softub.open() as device:
            device.alloc(8)
    except softub.LimitReached as error:
        outcome = str(error)
    else:
        outcome = "done"
    assert os.listdir("/proc/self/fd") == before
    return outcome


@exhausts_descriptors
def test_opening_with_too_few_descriptors(spawn):
    process = spawn()
    outcomes = [process.call(open_and_allocate, spare) for spare in range(14)]
    assert all(outcome == "done" or "ulimit -n" in outcome for outcome in outcomes)
    assert outcomes[0] != "done"
    assert outcomes[-1] == "done"


def count_with_few_descriptors(ticket, path, spare):
    with softub.open(path=path, timeout=30) as device, descriptors(spare):
        return device.import_segment(ticket).fetch_add(0, 1)


@pytest.mark.parametrize("path", ["auto", "wire"])
@exhausts_descriptors
def test_a_user_with_too_few_descriptors_still_gets_through(spawn, home, path):
    process = spawn()
    for spare in range(5):
        assert process.call(count_with_few_descriptors, home.grant(), path, spare) == spare


@exhausts_descriptors
def test_the_direct_path_says_that_it_lacks_descriptors(spawn, home):
    with pytest.raises(softub.PathUnavailable, match="short of descriptors"):
        spawn().call(count_with_few_descriptors, home.grant(), "direct", 0)


class StarvedHome(Home):
    def starve(self):
        self.shortage = descriptors(0)
        self.shortage.__enter__()

    def relieve(self):
        self.shortage.__exit__(None, None, None)


@exhausts_descriptors
def test_a_home_without_descriptors_serves_on_and_recovers(spawn, memory):
    home, borrower = spawn().make(StarvedHome, memory), spawn()
    earlier = borrower.make(User, home.grant(), path="direct")
    home.starve()
    assert earlier.count(1) == [0]
    assert borrower.make(User, home.grant(), path="wire").count(1) == [1]
    with pytest.raises(softub.PeerLost, match="did not answer"):
        borrower.make(User, home.grant(), path="direct", timeout=0.2)
    home.relieve()
    assert borrower.make(User, home.grant(), path="direct").count(1) == [2]
