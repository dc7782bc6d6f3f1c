import importlib
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture(scope="session")
def lib_dir() -> Path:
    """The folder of libraries inside the installed package."""
    # Imported here so that the header tests run without a build.
    return Path(importlib.import_module("softub._core._native").__file__).parents[1] / "lib"


@pytest.fixture(scope="session")
def include_dir(lib_dir: Path) -> Path:
    return lib_dir.parent / "include"


@pytest.fixture(scope="session")
def build(include_dir: Path, tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """`build(name, *flags)` compiles programs/<name>.c against the installed headers."""
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")

    def compile_program(name: str, *flags: str) -> Path:
        output = tmp_path_factory.mktemp(name) / name
        command = ["cc", "-Wall", f"-I{include_dir}", PROGRAMS / f"{name}.c", "-o", output, *flags]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return output

    return compile_program
