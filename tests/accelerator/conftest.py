"""Every test here has a driver: NVIDIA's under SOFTUB_TEST_CUDA=1, and otherwise the stand-in."""

import ctypes
import multiprocessing.forkserver
import os

import pytest
import support.gpu
import support.standin
from support import cuda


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
