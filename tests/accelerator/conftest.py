"""Every test here has a driver: NVIDIA's under SOFTUB_TEST_CUDA=1, and otherwise the stand-in."""

import ctypes
import multiprocessing.forkserver
import os
from contextlib import ExitStack

import pytest
import support.gpu
import support.standin
from support import cuda
from support.gpu_homes import GpuHome
from support.processes import MAX_WAIT, Process

import softub
from softub._core._keygen import create_key

FAULTS = "loss=0.03,reorder=0.05,duplicate=0.03,seed=1"


def pytest_runtest_setup(item):
    if cuda.REAL and item.get_closest_marker("standin_only"):
        pytest.skip("needs the stand-in for libcuda")
    if not cuda.REAL and item.get_closest_marker("real_gpu"):
        pytest.skip("needs a real GPU; `make test-cuda` runs it")


@pytest.fixture(scope="module", autouse=True)
def gpu():
    """`support.gpu`, with the driver loaded here, and in reach of the programs that tests start."""
    with pytest.MonkeyPatch.context() as patch:
        if not cuda.REAL:
            _offer_standin(patch)
        cuda.load()
        if not cuda.REAL and not hasattr(ctypes.CDLL(cuda.SONAME), "standin_set"):
            pytest.skip("NVIDIA's driver is already loaded; set SOFTUB_TEST_CUDA=1 to use it")
        yield support.gpu


def _offer_standin(patch):
    library = support.standin.build()
    # Started any later, it would give the stand-in to the processes of every other test.
    multiprocessing.forkserver.ensure_running()
    patch.setenv(cuda.STANDIN_VARIABLE, str(library))
    patch.setenv("LD_LIBRARY_PATH", str(library.parent), prepend=os.pathsep)
    patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def spawn(spawn):
    """Its processes have the driver loaded, though not initialised. A bare `Process` has not."""

    def spawn_with_driver():
        process = spawn()
        process.call(cuda.load)
        return process

    return spawn_with_driver


@pytest.fixture(scope="module")
def home_process(gpu):
    """One for a module's Homes, since a process takes seconds to start on a real GPU."""
    with Process() as process:
        process.call(cuda.load)
        yield process


@pytest.fixture(params=["direct", "wire"])
def way(request):
    """A test may also ask for "keyed" and "lossy", which are wires."""
    return request.param


@pytest.fixture
def settings(way, tmp_path):
    """Of both ends. A busy machine must not make its peers look lost."""
    chosen = {"path": "auto" if way == "direct" else "wire", "timeout": MAX_WAIT / 2}
    if way == "keyed":
        create_key(key := str(tmp_path / "key"), "aes-256-gcm", "4GiB")
        chosen["key"] = key
    if way == "lossy":
        chosen["faults"] = FAULTS
    return chosen


@pytest.fixture
def device(settings):
    with softub.open(**settings) as device:
        yield device


@pytest.fixture
def connect(home_process, device, settings, way):
    """Makes a `GpuHome` in another process, and returns it with `device`'s import of it."""
    with ExitStack() as stack:

        def connect(memory, size=1 << 20):
            home = home_process.make(GpuHome, memory, size, **settings)
            stack.callback(home.discard)
            remote = device.import_segment(home.grant())
            assert remote.path == ("direct" if way == "direct" else "wire")
            return home, remote

        yield connect


@pytest.fixture
def slow_copies(home_process):
    """On the stand-in, a copy at either end is very late unless some thread waits for it."""
    if cuda.REAL:
        yield
        return
    with support.standin.configured(delay_us=200_000):
        earlier = home_process.call(support.standin.configure, delay_us=200_000)
        yield
        home_process.call(support.standin.configure, **earlier)
