"""The peers' own environment: installing it, and saying what it holds."""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks import processes
from benchmarks.model import BenchmarkError

DEFAULT_DIRECTORY = processes.ROOT / "build" / "peers"
_CONDA = {"python": "3.11", "ucx": "1.22", "openmpi": "5.0", "mpi4py": "4.1"}
_PYPI = {
    "mooncake-transfer-engine-non-cuda": "0.3.13",
    "numpy": "2",
    "nixl-cu12": "1.5",
    "redis": "8",
    "hiredis": "3",
}
# It asks for torch, and so for CUDA's libraries, but needs only numpy for host memory.
_WITHOUT_DEPENDENCIES = ("nixl-cu12",)
_INSTALL_TIMEOUT = 1800.0


def python(directory: Path) -> list[str | Path]:
    """Return the command for the peers' interpreter, blind to the user's own packages."""
    return [directory / "bin" / "python", "-E", "-s"]


def versions(directory: Path) -> dict[str, str]:
    """Return the version of each peer that is installed."""
    found = {}
    for name in _CONDA:
        for record in directory.glob(f"conda-meta/{name}-[0-9]*.json"):
            found[name] = record.name.rsplit("-", 2)[1]
    for name in _PYPI:
        pattern = f"lib/python*/site-packages/{name.replace('-', '_')}-*.dist-info"
        for record in directory.glob(pattern):
            found[name] = record.stem.rsplit("-", 1)[1]
    return found


def install_missing(directory: Path) -> None:
    present = versions(directory)
    if specs := [f"{name}={version}" for name, version in _CONDA.items() if name not in present]:
        if shutil.which("micromamba") is None:
            raise BenchmarkError(
                f"micromamba is needed to install {', '.join(specs)} from conda-forge. Put it on "
                "PATH, or pass --peers with a conda environment that already has them."
            )
        action = "install" if (directory / "conda-meta").is_dir() else "create"
        options = ["--yes", "--prefix", str(directory), "--override-channels", "-c", "conda-forge"]
        _install(["micromamba", action, *options, "pip"], specs, directory)
    for name, version in _PYPI.items():
        if name not in present:
            options = ["--no-deps"] if name in _WITHOUT_DEPENDENCIES else []
            pip = [*python(directory), "-m", "pip", "install", *options]
            _install(pip, [f"{name}=={version}.*"], directory)


def _install(installer: processes.Command, specs: list[str], directory: Path) -> None:
    print(f"installing {', '.join(specs)} in {directory}", file=sys.stderr)
    processes.run([*installer, *specs], timeout=_INSTALL_TIMEOUT)


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peers",
        type=Path,
        default=DEFAULT_DIRECTORY,
        metavar="DIR",
        help="where the peers are installed (default: build/peers)",
    )
