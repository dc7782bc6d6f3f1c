"""C code that tests load with ctypes."""

import shutil
import subprocess

import pytest


def compiled(source, folder):
    """The path of a shared library made from `source`. Skips the test if there is no compiler."""
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    output = folder / f"{source.stem}.so"
    subprocess.run(["cc", "-std=c11", "-O2", "-shared", "-fPIC", source, "-o", output], check=True)
    return output
