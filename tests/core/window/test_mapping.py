"""Which kind a window is, what it covers, and how long it lasts."""

import ctypes
import gc
import mmap
import os
import platform
import signal
import threading

import numpy as np
import pytest
from support.confinement import SYSCALLS, forbid
from support.homes import pattern
from support.processes import run_script, stop, wait_until
from support.windows import MIB, PAGE, as_array, filled_home, mapped

import softub


@pytest.mark.parametrize(
    ("offset", "nbytes", "expected"),
    [
        (PAGE, 2 * PAGE, "shared"),
        (MIB - PAGE, PAGE + 100, "shared"),
        (PAGE + 1, PAGE - 1, "paged"),
        (PAGE, PAGE - 1, "paged"),
        (1500, 3, "paged"),
    ],
)
def test_a_ticket_for_a_part_reaches_nothing_else(new_home, connect, offset, nbytes, expected):
    home = new_home(MIB + 100)
    window = connect(home.grant(offset=offset, nbytes=nbytes), "shared").map()
    assert (window.kind, window.size, window.address % PAGE) == (expected, nbytes, offset % PAGE)

    # Even by a pointer that strays within its pages.
    lead, tail = offset % PAGE, -(offset + nbytes) % PAGE
    pages = (ctypes.c_char * (lead + nbytes + tail)).from_address(window.address - lead)
    after = bytearray(pattern(MIB + 100))
    assert pages.raw == bytes(lead) + after[offset : offset + nbytes] + bytes(tail)
    pages.raw = b"x" * len(pages)
    window.close()
    after[offset : offset + nbytes] = b"x" * nbytes
    assert home.peek() == after


def test_a_part_of_a_ticket(home, connect, kind):
    with mapped(connect(home.grant(), kind), 5000, 10_000, kind=kind) as window:
        assert window.buffer == pattern(MIB)[5000:15_000]
        window.buffer[-2:] = b"ok"
    assert home.peek(3, 14_998) == b"ok" + pattern(MIB)[15_000:15_001]


@pytest.mark.parametrize("access", ["r", "ra"])
def test_a_read_only_ticket(home, connect, kind, access):
    window = mapped(connect(home.grant(access), kind), kind=kind)
    assert window.buffer.readonly
    with window.own("read"):
        assert window.buffer == pattern(MIB)
    for write in (window.own("write").__enter__, lambda: window.prefetch(write=True)):
        with pytest.raises(softub.AccessDenied, match="read-only"):
            write()
    if kind == "shared":
        with open("/proc/self/maps") as maps:
            assert any(line.startswith(f"{window.address:x}-") and "r--s" in line for line in maps)
        return
    if kind == "paged":
        return
    window.prefetch()
    ctypes.memset(window.address, 0, 8)
    with pytest.raises(softub.AccessDenied, match="allows only"):
        window.flush()
    assert home.peek() == pattern(MIB)


def store_by_pointer(ticket):
    window = softub.open(path="wire", timeout=30).import_segment(ticket).map()
    ctypes.memset(window.address, window.buffer[0], 8)


def test_a_store_without_the_right_to_write_gets_sigbus(home, spawn):
    with pytest.raises(AssertionError, match=f"died: -{signal.SIGBUS.value}"):
        spawn().call(store_by_pointer, home.grant("r"))
    assert home.peek() == pattern(MIB)


def test_the_decoder_crosses_from_one_l0_slot_to_the_next(home, connect):
    edge, no_reserve = 1 << 35, 0x4000
    try:
        memory = mmap.mmap(-1, edge + 4 * MIB, flags=mmap.MAP_PRIVATE | no_reserve)
    except OSError:
        pytest.skip("needs overcommit")
    memory[edge - 2 : edge + 2] = b"edge"
    with home.device.register(memory) as segment, connect(segment.grant()).map() as window:
        assert window.buffer[edge - 2 : edge + 2] == b"edge"
        window.buffer[edge - 1 : edge + 1] = b"DG"
    assert memory[edge - 2 : edge + 2] == b"eDGe"


def test_bad_arguments(home, connect):
    remote = connect(home.grant())
    for arguments, error, text in [
        ({"offset": -1}, softub.AccessDenied, "outside the 1,048,576 bytes"),
        ({"offset": 1 << 70}, softub.AccessDenied, "outside"),
        ({"offset": 1, "nbytes": MIB}, softub.AccessDenied, "outside"),
        ({"nbytes": 0}, ValueError, "1 byte or more"),
        ({"nbytes": 1.0}, TypeError, "integer"),
        ({"max_resident": PAGE}, ValueError, "at least 131,072"),
        ({"kind": "fast"}, ValueError, "one of shared"),
        ({"kind": "shared", "strict": True}, ValueError, "is a cache"),
        ({"kind": "shared"}, softub.PathUnavailable, "on the wire path"),
    ]:
        with pytest.raises(error, match=text):
            remote.map(**arguments)
    with pytest.raises(softub.AccessDenied, match="one with 'r'"):
        connect(home.grant("w")).map()
    window = remote.map()
    for call in (window.flush, window.invalidate, window.prefetch):
        call(MIB), call(5, 0)
        for bad in [(-1,), (MIB + 1,), (1, MIB), (0, -1)]:
            with pytest.raises(ValueError, match="the window has 1,048,576"):
                call(*bad)
    with pytest.raises(ValueError, match="one of none"), window.own("all"):
        pass


def map_in_a_sandbox(ticket):
    forbid("userfaultfd")
    remote = softub.open(path="wire", timeout=30).import_segment(ticket)
    with remote.map() as window:
        as_array(window)[:2] += 1
        return window.kind


@pytest.mark.skipif(platform.machine() not in SYSCALLS, reason="needs the numbers of system calls")
def test_where_userfaultfd_is_forbidden_pages_still_come(home, spawn):
    assert spawn().call(map_in_a_sandbox, home.grant()) == "paged"
    assert home.peek(2) == (np.array(pattern(MIB)[:2]) + 1).tobytes()


def test_a_bad_setting_for_userfaultfd_is_refused(home, connect, monkeypatch):
    monkeypatch.setenv("SOFTUB_USERFAULTFD", "never")
    with pytest.raises(softub.InvalidSetting, match="0 or 1"):
        connect(home.grant()).map()


def load_as_nobody(ticket):
    softub.open, softub.memory.Window  # noqa: B018  (imported while the files can still be read)
    os.setuid(65534)
    window = softub.open(timeout=30).import_segment(ticket).map()
    return window.kind, bytes(window.buffer[:8])


@pytest.mark.skipif(os.getuid() != 0, reason="the other tests already run without privilege")
def test_paging_needs_no_privilege(home, spawn):
    assert spawn().call(load_as_nobody, home.grant()) == ("paged", pattern(MIB)[:8])


def map_with_memory_locked(ticket, kind):
    remote = softub.open(path="wire", timeout=30).import_segment(ticket)
    libc, future = ctypes.CDLL(None), 2
    assert libc.mlockall(future) == 0
    with remote.map(kind=kind) as window:
        with window.own("write"):
            as_array(window)[:2] += 1
            assert libc.mlock(ctypes.c_void_p(window.address), ctypes.c_size_t(PAGE)) == 0
        assert window.counters()["resident"] == 0


@pytest.mark.unsanitized
@pytest.mark.skipif(os.getuid() != 0, reason="needs leave to lock that much memory")
def test_a_process_that_locks_its_memory_has_caches_too(home, spawn, cache_kind):
    spawn().call(map_with_memory_locked, home.grant(), cache_kind)
    assert home.peek(2) == (np.array(pattern(MIB)[:2]) + 1).tobytes()


@pytest.mark.parametrize("closing", ["window", "device"])
def test_closing_flushes_and_arrays_go_on_showing_the_memory(home, connect, kind, closing):
    remote = connect(home.grant(), kind)
    window = mapped(remote, kind=kind)
    remote.close()
    array = as_array(window)
    array[:2] = 7
    for _ in range(2):
        (window if closing == "window" else remote._device).close()
    assert home.peek(2) == b"\7\7"
    home.poke(b"new", 2)
    assert array.data == home.peek()
    array[:] = 9
    for use in (window.flush, window.counters, lambda: window.buffer):
        with pytest.raises(softub.Closed):
            use()
    window = None
    gc.collect()
    assert array.min() == 9
    del array
    assert home.peek() == b"\x09" * MIB


def test_an_array_keeps_its_window_and_dropping_both_flushes(home, kind):
    def resources():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    gc.collect()
    before = resources()
    device = softub.open(path="auto" if kind == "shared" else "wire", timeout=30)
    array = as_array(mapped(device.import_segment(home.grant()), kind=kind))
    del device
    gc.collect()
    assert array.data == pattern(MIB)
    array[:2] = 7
    del array
    assert home.peek(2) == b"\7\7"
    wait_until(lambda: all(a <= b for a, b in zip(resources(), before, strict=True)))


def test_closing_under_a_thread_that_is_faulting(home, connect):
    window = connect(home.grant()).map(max_resident=MIB // 8)
    array, ended = as_array(window), threading.Event()

    def scan():
        while not ended.is_set():
            np.add(array, 0, out=array)

    thread = threading.Thread(target=scan)
    thread.start()
    wait_until(lambda: window.counters()["bytes_evicted"] > MIB)
    window.close()
    ended.set()
    thread.join()
    assert home.peek() == pattern(MIB)


@pytest.mark.unsanitized
@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_forked_child_cannot_store_and_exit_flushes(home, path):
    script = """
        import os, resource, sys, softub
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        window = softub.open(path=sys.argv[2], timeout=30).import_segment(sys.argv[1]).map()
        buffer = window.buffer
        buffer[:2] = b"ok"
        with window.own("read", 8192, 1):
            if os.fork() == 0:
                try:
                    window.flush()
                except softub.Closed:
                    sys.exit(window.close())
                sys.exit(1)
        print(os.wait()[1])
        if os.fork() == 0:
            buffer[:2] = b"no"
            os._exit(0)
        print(os.WTERMSIG(os.wait()[1]))
        buffer[-2:] = b"ok"
    """
    done = run_script(script, home.grant(), path)
    assert (done.returncode, done.stdout.split()) == (0, ["0", str(signal.SIGBUS.value)])
    assert home.peek(2) == home.peek(offset=MIB - 2) == b"ok"


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_an_array_works_until_the_interpreter_has_gone(home, path):
    script = """
        import sys, threading, numpy, softub
        window = softub.open(path=sys.argv[2], timeout=30).import_segment(sys.argv[1]).map()
        array = numpy.frombuffer(window.buffer, numpy.uint8)

        class Last:
            def __del__(self, array=array):
                array[0] = 7

        def read():
            while True:
                array.sum()

        if sys.argv[3] == "thread":
            threading.Thread(target=read, daemon=True).start()
        else:
            last = Last()
    """
    for user in ("thread", "finalizer"):
        done = run_script(script, home.grant(), path, user)
        assert (done.returncode, done.stderr) == (0, "")
    assert home.peek(1) == b"\7"


def test_arrays_that_outlive_their_windows_share_one_device(home, connect):
    remote = connect(home.grant(), "shared")

    def load():
        with remote.map(0, PAGE) as window:
            return as_array(window)

    arrays = [load() for _ in range(20)]
    assert arrays[0].data == pattern(MIB)[:PAGE]
    before = len(os.listdir("/proc/self/fd"))
    assert all(array.data == pattern(MIB)[:PAGE] for array in arrays)
    assert len(os.listdir("/proc/self/fd")) - before <= 3 * len(arrays)


def interrupt_a_close(home_pid, ticket):
    window = softub.open(path="wire", timeout=30).import_segment(ticket).map()
    window.prefetch(write=True)
    window.buffer[:] = b"kept" * (window.size // 4)
    stop(home_pid)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        window.close()
    os.kill(home_pid, signal.SIGCONT)
    window.close()


def test_ctrl_c_in_close_loses_nothing(spawn, connect):
    home = spawn().make(filled_home, 4 * MIB)
    spawn().call(interrupt_a_close, home.process.pid, home.grant())
    assert connect(home.grant()).read(4 * MIB) == b"kept" * MIB


@pytest.mark.unsanitized
def test_a_forked_child_can_prefetch_for_a_system_call(home, tmp_path):
    script = """
        import os, sys, softub
        window = softub.open(path="wire", timeout=30).import_segment(sys.argv[1]).map(5, 50_000)
        if os.fork() == 0:
            window.prefetch()
            os.write(os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT), window.buffer)
            os._exit(0)
        sys.exit(os.wait()[1])
    """
    assert run_script(script, home.grant(), tmp_path / "out").returncode == 0
    assert (tmp_path / "out").read_bytes() == pattern(MIB)[5:50_005]
