"""Paging by userfaultfd and by page protection, beside other signal handlers and across forks."""

import platform
import shutil
import signal
import subprocess
import textwrap
import zlib
from pathlib import Path

import pytest
from support.confinement import SYSCALLS
from support.homes import pattern
from support.libraries import compiled
from support.processes import run_script
from support.windows import MIB, PAGE, Mapper

# The sanitizers have handlers of their own, and some of these end by a signal.
pytestmark = pytest.mark.unsanitized

START = f"""
import ctypes, faulthandler, os, resource, signal, subprocess, sys, threading
sys.path.append({str(Path(__file__).parents[2])!r})
import softub
from softub._core._window._opening import Extent
from softub._core._window._window import Window
from support.confinement import forbid
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.argv[1] == "forbidden":
    forbid("userfaultfd")
PAGE, MIB = {PAGE}, {MIB}
def open_window(path="wire", **options):
    remote = softub.open(path=path, timeout=60).import_segment(sys.argv[2])
    return Window(remote._device, [Extent((remote,), 0, remote.size)], **options)
"""


@pytest.fixture(params=["userfaultfd", "forbidden"])
def pager(request):
    if request.param == "forbidden" and platform.machine() not in SYSCALLS:
        pytest.skip("needs the numbers of system calls")
    return request.param


@pytest.fixture(params=["always", "never"])
def coherence(request):
    return request.param


def run(pager, home, source, *arguments):
    env = {"PYTHONWARNINGS": "error::RuntimeWarning", "PYTHONUNBUFFERED": "1"}
    if pager == "off":
        env["SOFTUB_USERFAULTFD"] = "0"
    return run_script(START + textwrap.dedent(source), pager, home.grant(), *arguments, env=env)


def printed(done, status=0):
    assert done.returncode == status, done.stderr
    return done.stdout.split()


def test_threads_share_a_small_cache(pager, home, coherence):
    source = """
        import numpy as np
        window = open_window(coherence=sys.argv[3], max_resident=MIB // 4)
        words = np.frombuffer(window.buffer, np.uint32).reshape(4, -1)
        def add(row):
            for _ in range(5):
                row += 1
        threads = [threading.Thread(target=add, args=(row,)) for row in words]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(window.kind, window.counters()["bytes_evicted"] > 0)
        window.close()
    """
    assert printed(run(pager, home, source, coherence)) == ["paged", "True"]
    before = memoryview(bytes(pattern(MIB))).cast("I")
    assert list(memoryview(home.peek()).cast("I")) == [(word + 5) % 2**32 for word in before]


@pytest.mark.slow
def test_scattered_pages_leave_the_program_its_mappings(new_home):
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    if limit > 65530:
        pytest.skip("vm.max_map_count is too high to reach")
    home = new_home(80 * MIB)
    source = """
        window = open_window(coherence="never")
        with window.own("write"):
            for offset in range(0, window.size, 2 * PAGE):
                window.buffer[offset] = 7
            print(len(open("/proc/self/maps").readlines()))
            faults = window.counters()["faults"]
            print(*set(window.buffer[:: 2 * PAGE]), window.counters()["faults"] - faults)
            window.prefetch(0, MIB)
            print(os.write(os.memfd_create(""), window.buffer[:MIB]))
    """
    mappings, *rest = printed(run("off", home, source))
    assert int(mappings) < limit // 4 + 1000
    assert rest == ["7", "0", str(MIB)]
    assert set(home.peek()[:: 2 * PAGE]) == {7}


@pytest.mark.parametrize(
    ("before", "after", "status", "reports"),
    [
        ("", "", -signal.SIGSEGV, 0),
        ("faulthandler.enable()", "", -signal.SIGSEGV, 1),
        ("", "faulthandler.enable()", -signal.SIGSEGV, 1),
        ("faulthandler.enable()", "faulthandler.disable()", -signal.SIGSEGV, 0),
        ("", "signal.signal(signal.SIGSEGV, signal.SIG_IGN)", -signal.SIGSEGV, 0),
        ("faulthandler.enable()", "signal.signal(11, signal.SIG_DFL)", -signal.SIGSEGV, 0),
        ("faulthandler.enable()", "subprocess.run('true')", -signal.SIGSEGV, 1),
        ("", "ctypes.CDLL(None).signal(11, None)", -signal.SIGSEGV, 0),
    ],
)
def test_pythons_handlers_get_only_faults_that_are_not_a_windows(
    home, before, after, status, reports
):
    source = f"""
        {before}
        window = open_window()
        {after}
        window.buffer[PAGE] = window.buffer[-1]
        window.flush()
        print("served")
        ctypes.string_at(8)
    """
    done = run("off", home, source)
    assert printed(done, status) == ["served"]
    assert done.stderr.count("Fatal Python error: Segmentation fault") == reports
    assert home.peek(1, PAGE)[0] == pattern(MIB)[-1]


def test_a_signal_that_was_sent_reaches_the_programs_handler(home):
    source = """
        window = open_window()
        signal.signal(signal.SIGSEGV, lambda *_: print("handled"))
        signal.raise_signal(signal.SIGSEGV)
        print(window.buffer[0])
    """
    assert printed(run("off", home, source)) == ["handled", str(pattern(MIB)[0])]


def test_a_stack_overflow_still_reaches_faulthandler(home):
    source = "window = open_window(); faulthandler.enable(); faulthandler._stack_overflow()"
    done = run("off", home, source)
    assert printed(done, -signal.SIGSEGV) == []
    assert "Fatal Python error: Segmentation fault" in done.stderr


@pytest.mark.parametrize("flags", ["-Wl,-z,lazy", "-Wl,-z,now -fno-plt"])
@pytest.mark.parametrize("loaded", ["before", "after"])
def test_a_c_library_that_passes_nothing_on(home, tmp_path, flags, loaded):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    library, code = tmp_path / "handlers.so", Path(__file__).with_name("handlers.c")
    subprocess.run(["cc", "-shared", "-fPIC", *flags.split(), code, "-o", library], check=True)
    source = """
        if sys.argv[4] == "before":
            ctypes.CDLL(sys.argv[3])
        window = open_window()
        library = ctypes.CDLL(sys.argv[3])
        print(window.buffer[1])
        library.install()
        print(library.load_with_signals_blocked(ctypes.c_void_p(window.address + MIB // 2 + 1)))
        ctypes.string_at(8)
    """
    found = printed(run("off", home, source, library, loaded), 100 + signal.SIGSEGV)
    assert found == [str(pattern(MIB)[1]), str(pattern(MIB)[MIB // 2 + 1])]


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_forked_child_reads_the_homes_bytes(pager, home, path):
    source = """
        import zlib
        window = open_window(sys.argv[3])
        buffer = window.buffer
        buffer[0]
        def churn():
            while not stop.is_set():
                window.invalidate(), window.prefetch()
        stop = threading.Event()
        thread = threading.Thread(target=churn)
        thread.start()
        for _ in range(3):
            if os.fork() == 0:
                print(len(os.listdir("/proc/self/task")))
                faulthandler.enable()
                print(zlib.crc32(buffer))
                os._exit(0)
            print(os.wait()[1])
        stop.set()
    """
    done = run(pager, home, source, path)
    assert printed(done) == ["1", str(zlib.crc32(pattern(MIB))), "0"] * 3, done.stderr


@pytest.mark.slow
def test_a_data_loaders_workers_read_a_window(pager, home):
    pytest.importorskip("torch")
    source = """
        import torch
        from torch.utils.data import DataLoader
        data = torch.frombuffer(open_window().buffer, dtype=torch.uint8).view(-1, PAGE)
        loader = DataLoader(data, 32, num_workers=2, multiprocessing_context="fork")
        print(sum(int(batch.sum()) for batch in loader))
    """
    assert printed(run(pager, home, source)) == [str(sum(pattern(MIB)))]


@pytest.mark.parametrize(
    "handling",
    ["", "signal.signal(7, signal.SIG_IGN)", "signal.pthread_sigmask(signal.SIG_BLOCK, [7])"],
)
def test_a_failed_cache_keeps_its_pages_and_refuses_the_rest(pager, home, handling):
    source = f"""
        home = softub.open()
        segment = home.alloc(MIB)
        segment.buffer[0] = 5
        sys.argv[2] = ticket = segment.grant()
        window = open_window(coherence="never")
        window.prefetch(0, 1)
        segment.revoke(ticket)
        try:
            window.flush()
        except softub.AccessDenied:
            print(window.buffer[0])
        {handling}
        print(window.buffer[-1])
    """
    done = run(pager, home, source)
    assert printed(done, -signal.SIGBUS) == ["5"]
    (line,) = done.stderr.splitlines()
    assert line.startswith("softub: a load from")
    assert "revoked" in line


@pytest.fixture
def poisoned_home(home, spawn):
    """In its first two pages."""
    writer = spawn().make(Mapper, home.grant(), path="wire", timeout=30)
    writer.prefetch(0, 2 * PAGE, write=True)
    writer.process.kill()
    return home


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_page_that_gave_sigbus_works_once_it_is_healed(pager, poisoned_home, tmp_path, path):
    source = """
        window, try_load = open_window(sys.argv[3]), ctypes.CDLL(sys.argv[4]).try_load
        def load(page):
            print(try_load(ctypes.c_void_p(window.address + page * PAGE)))
        load(0), load(0), load(1), load(1)
        other = softub.open(path="wire").import_segment(sys.argv[2])
        other.heal(0, PAGE)
        load(0), load(1)
        other.write(b"w" * PAGE, PAGE)
        load(1)
    """
    library = compiled(Path(__file__).with_name("probe.c"), tmp_path)
    loaded = map(int, printed(run(pager, poisoned_home, source, path, library)))
    assert list(loaded) == [-1, -1, -1, -1, pattern(MIB)[0], -1, ord("w")]


@pytest.mark.parametrize(
    "handling",
    [
        "signal.signal(signal.SIGBUS, signal.SIG_IGN)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGBUS])",
    ],
)
def test_poison_ends_a_process_that_takes_no_sigbus(pager, poisoned_home, handling):
    done = run(pager, poisoned_home, f"window = open_window(); {handling}; window.buffer[0]")
    assert printed(done, -signal.SIGBUS) == []
    assert "are poisoned" in done.stderr


def test_a_revoked_shared_window_with_no_descriptor_to_spare(pager, home):
    source = """
        home = softub.open()
        segment = home.alloc(MIB)
        segment.buffer[0] = 5
        sys.argv[2] = ticket = segment.grant()
        window = open_window("direct")
        buffer = window.buffer
        print(window.kind, buffer[0])
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        try:
            while True:
                os.dup(1)
        except OSError:
            segment.revoke(ticket)
        print("revoked")
        print(buffer[0])
    """
    done = run(pager, home, source)
    assert printed(done, -signal.SIGBUS) == ["shared", "5", "revoked"]
    (line,) = done.stderr.splitlines()
    assert line.startswith("softub: ")
    assert "Too many open files" in line


def test_in_virtual_time_a_page_that_was_not_fetched_is_refused(pager, home):
    source = """
        from support.managed import CLOS
        fabric = softub.sim.start(CLOS)
        segment = fabric.open("host3").alloc(MIB)
        segment.buffer[0] = 5
        window = fabric.open("host0").import_segment(segment.grant()).map()
        window.prefetch(0, 1)
        print(window.buffer[0])
        print(window.buffer[PAGE])
    """
    done = run(pager, home, source)
    assert printed(done, -signal.SIGBUS) == ["5"]
    (line,) = done.stderr.splitlines()
    assert "offset 4096 of a window came before it was fetched" in line
