"""liburma and the Python package are one device, in two processes or in one."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support import urma_programs
from support.urma_programs import DEADLINE, PROGRAMS, check_passes, environment, on_both_paths

C_END = [PROGRAMS / "python_peer.c"]
PYTHON_END = PROGRAMS / "python_peer.py"


@pytest.fixture(scope="module")
def program(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return urma_programs.build(tmp_path_factory.mktemp("urma") / "peer", C_END)


@pytest.fixture(scope="module")
def library(tmp_path_factory: pytest.TempPathFactory) -> Path:
    output = tmp_path_factory.mktemp("urma") / "libpeer.so"
    return urma_programs.build(output, C_END, "-shared", "-fPIC")


@on_both_paths
def test_a_c_program_and_python_exchange_data(
    program: Path, path: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("SOFTUB_PATH", path)
    monkeypatch.setenv("SOFTUB_TIMEOUT", environment(path)["SOFTUB_TIMEOUT"])
    exchange = runpy.run_path(str(PYTHON_END))["exchange"]
    pipe = subprocess.PIPE
    with subprocess.Popen([program], env=environment(path), stdin=pipe, stdout=pipe) as c_end:
        assert exchange(c_end.stdout, c_end.stdin) == path
        assert c_end.wait(DEADLINE) == 0


@on_both_paths
@pytest.mark.parametrize("first", ["softub", "liburma.so", "liburma.so.0"])
def test_one_process_loads_both(library: Path, first: str, path: str) -> None:
    check_passes(path, sys.executable, PYTHON_END, library, first)
