"""`softub run` and `softub env`, and building a program against what they name."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import softub
from softub._core import _native

BUILT = Path(_native.__file__).parents[1]
LIB = BUILT / "lib"
PROGRAM = """
#include <stdio.h>
#include <urma_api.h>
int main(void) { printf("%d\\n", urma_init(NULL)); }
"""
PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(hello C)
find_package(urma REQUIRED)
add_executable(hello hello.c)
target_link_libraries(hello urma::urma)
"""
BUILDS = {
    # pkg-config escapes spaces, which only eval undoes.
    "pkg-config": 'eval "cc hello.c -o hello $(pkg-config --cflags --libs urma)"',
    "cmake": "cmake . && cmake --build .",
}


def move(cli, folder: Path) -> Path:
    """Make `cli` run a copy of the package that lies in `folder`."""
    for part in (Path(softub.__file__).parent, BUILT):
        shutil.copytree(part, folder / "softub", dirs_exist_ok=True)
    # -S leaves out the hook by which an editable install would win.
    cli.command = [sys.executable, "-S", "-m", "softub"]
    cli.env["PYTHONPATH"] = f".:{sysconfig.get_path('purelib')}"
    cli.command[:0] = ["env", "-C", str(folder)]
    return folder / "softub"


def environment(cli, *options: str) -> dict[str, str]:
    text = cli.output("run", *options, "--", "env", "-0")
    return dict(entry.split("=", 1) for entry in text.split("\0") if entry)


def test_the_program_takes_over_the_process(cli) -> None:
    process = cli.start("run", "sh", "-c", 'echo $$ "$@"; cat; exit 7', "sh", "--path", "--", "-h")
    assert process.communicate("input") == (f"{process.pid} --path -- -h\ninput", "")
    assert process.returncode == 7


@pytest.mark.parametrize("name", ["INT", "PIPE", "XFSZ"])
def test_signals_have_their_default_effect(cli, name: str) -> None:
    process = cli.start("run", "--", "sh", "-c", f"ulimit -c 0; kill -{name} $$")
    assert process.wait() == -signal.Signals[f"SIG{name}"]


@pytest.mark.unsanitized
def test_it_adds_to_the_environment_and_changes_nothing_else(cli) -> None:
    cli.env = {"PATH": os.defpath, "LD_LIBRARY_PATH": "/mine", "LD_PRELOAD": "libm.so.6"}
    options = "--devices a,b --path wire --address 127.0.0.2 --trusted --faults seed=1 --timeout 2"
    assert environment(cli, *options.split()) == {
        "PATH": os.defpath,
        "LD_LIBRARY_PATH": f"{LIB}:/mine",
        "LD_PRELOAD": f"libm.so.6:{LIB}/libsoftub_preload.so",
        "SOFTUB_PYTHON": sys.executable,
        "SOFTUB_DEVICES": "a,b",
        "SOFTUB_PATH": "wire",
        "SOFTUB_ADDRESS": "127.0.0.2",
        "SOFTUB_TRUSTED": "1",
        "SOFTUB_FAULTS": "seed=1",
        "SOFTUB_TIMEOUT": "2.0",
    }


def test_applying_it_twice_changes_nothing(cli) -> None:
    cli.env |= {"LD_LIBRARY_PATH": "", "SOFTUB_TRUSTED": "1"}
    cli.env = environment(cli)
    assert (cli.env["LD_LIBRARY_PATH"], cli.env["SOFTUB_TRUSTED"]) == (str(LIB), "1")
    assert environment(cli) == cli.env


def test_programs_that_cannot_run(cli, tmp_path: Path) -> None:
    script = tmp_path / "my-program"
    assert "no such file" in cli.failure("run", "--", script, status=127)
    script.write_text(f"#!{tmp_path}/missing\n")
    assert "./my-program" in cli.failure("run", "--", script.name, cwd=tmp_path, status=127)
    assert "Permission denied" in cli.failure("run", "--", script, status=126)
    script.chmod(0o755)
    assert "interpreter" in cli.failure("run", "--", script, status=127)


def test_mistyped_faults_are_caught_before_the_program_starts(cli) -> None:
    assert "no fault 'los'" in cli.failure("run", "--faults", "los=1", "--", "true")


def test_env_names_the_folders(cli) -> None:
    assert cli.output("env", "--lib-dir") == f"{LIB}\n"
    include = json.loads(cli.output("env", "--include-dir", "--json"))["include_dir"]
    assert Path(include, "urma_api.h").is_file()


def test_an_install_path_with_spaces_and_quotes(cli, tmp_path: Path) -> None:
    package = move(cli, tmp_path / "it's $my place")
    shim = f"{package}/lib/libsoftub_preload.so"
    assert shim in cli.output("run", "--", "cat", "/proc/self/maps")
    script = cli.output("env") + "cat /proc/self/maps"
    assert shim in subprocess.check_output(["sh", "-c", script], env=cli.env, text=True)


def test_an_install_path_that_the_loader_cannot_take(cli, tmp_path: Path) -> None:
    move(cli, tmp_path / "a:b")
    assert "LD_LIBRARY_PATH cannot name" in cli.failure("run", "--", "true")


@pytest.mark.unsanitized
@pytest.mark.parametrize("tool", BUILDS)
def test_a_c_program_builds_and_runs_against_a_moved_package(
    cli, tmp_path: Path, tool: str
) -> None:
    cli.env["PATH"] = f"{Path(sys.executable).parent}:{cli.env['PATH']}"
    if not all(shutil.which(name, path=cli.env["PATH"]) for name in ("cc", tool)):
        pytest.skip(f"needs a C compiler and {tool}")
    if not (LIB / "liburma.so").exists():
        pytest.skip("this build has no liburma")
    move(cli, tmp_path / "my place")
    (tmp_path / "hello.c").write_text(PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    script = f'eval "$({shlex.join(cli.command)} env)" && {BUILDS[tool]}'
    subprocess.run(["sh", "-c", script], cwd=tmp_path, env=cli.env, check=True)
    assert cli.output("run", "--", tmp_path / "hello") == "0\n"
