"""Each way of installing, into a clean environment outside the checkout.

SOFTUB_TEST_INSTALL lists those to try, as in "wheel,sdist,git". The first two need `make dist`.
"""

import os
import shutil
import subprocess
import sys

import pytest
from support.manual import ROOT

from softub._core import _testing

WANTED = os.environ.get("SOFTUB_TEST_INSTALL", "").split(",")
SCRIPT = """
softub --version
softub demo
eval "$(softub env)"
cc urma_hello.c $(pkg-config --cflags --libs urma) -o hello
cc obmm_hello.c $(pkg-config --cflags --libs obmm) -o pointer
unset LD_LIBRARY_PATH LD_PRELOAD SOFTUB_PYTHON
softub run --devices udma0,udma1 --path wire -- ./hello
softub run -- ./pointer export greeting.desc
softub run -- ./pointer unexport 1
softub sim run incast.toml --out incast
softub dissector
"""


def source(way):
    if way == "git":
        return f"git+{ROOT.as_uri()}"
    (file,) = ROOT.glob("dist/*.whl" if way == "wheel" else "dist/*.tar.gz")
    return file


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_an_installed_softub_runs(way, tmp_path, pool_apart):
    if way not in WANTED:
        pytest.skip("`make test-install` runs it")
    venv, work = tmp_path / "venv", shutil.copytree(ROOT / "examples", tmp_path / "work")
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "-q", source(way)], check=True, cwd=work)

    env = os.environ | {"PATH": f"{venv / 'bin'}{os.pathsep}{os.defpath}"}
    printed = subprocess.check_output(["bash", "-ec", SCRIPT], cwd=work, env=env, text=True)
    assert "hello from another device\nexported as 1\n" in printed
    assert (work / "incast/report.html").exists()

    (package,) = venv.glob("lib/python*/site-packages/softub")
    assert (package / "py.typed").exists()
    stub = (package / "_core/_native.pyi").read_text()
    assert "class Device" in stub
    assert not [name for name in dir(_testing) if f"def {name}(" in stub and name[0] != "_"]
    assert [file.name.partition(".")[0] for file in package.glob("_core/*.so")] == ["_native"]
    assert list(package.parent.glob("softub-*.dist-info/licenses/LICENSE"))
    if way == "wheel":
        needed = subprocess.check_output(["ldd", package / "lib/liburma.so.0"], text=True)
        for library in ("libcrypto", "libsoftub"):
            assert [line for line in needed.splitlines() if library in line and str(venv) in line]
