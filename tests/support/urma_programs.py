"""Builds and runs the C programs of tests/abi/urma/programs against the installed liburma."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from softub._core import _native

PROGRAMS = Path(__file__).parents[1] / "abi/urma/programs"
PREFIX = Path(_native.__file__).parents[1]
LIB = PREFIX / "lib"
DEADLINE = 100

on_both_paths = pytest.mark.parametrize("path", ["direct", "wire"])


def build(output: Path, sources: list[Path], *flags: str) -> Path:
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    command = ["cc", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-pthread", f"-I{PREFIX / 'include'}"]
    command += [*sources, PROGRAMS / "side.c", "-o", output, f"-L{LIB}", "-lurma", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return output


def environment(path: str) -> dict[str, str]:
    return os.environ | {
        "LD_LIBRARY_PATH": str(LIB),
        "SOFTUB_PATH": path,
        "SOFTUB_DEVICES": "udma0,udma1:3",
        # Freed memory is overwritten, so that a use after free shows.
        "MALLOC_PERTURB_": "165",
        "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
        # A loaded machine must not be taken for a lost peer.
        "SOFTUB_TIMEOUT": "30",
    }


def check_passes(path: str, *command: object, timeout: float | None = DEADLINE) -> None:
    result = subprocess.run(
        [str(word) for word in command],
        env=environment(path),
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert (result.returncode, result.stdout) == (0, "passed\n"), result.stderr
