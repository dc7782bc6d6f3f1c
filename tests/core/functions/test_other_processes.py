"""`softub inject` and the pytest plugin."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import MAX_WAIT, run_script

import softub

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def python(*args, **options):
    command = [sys.executable, "-m", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=MAX_WAIT, **options)


@pytest.fixture(scope="module")
def poster(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    prefix = Path(softub._core._native.__file__).parents[1]
    program = tmp_path_factory.mktemp("poster") / "poster"
    source = Path(__file__).with_name("poster.c")
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath-link,{prefix}/lib", "-lurma"]
    subprocess.run(["cc", source, "-o", program, *flags], check=True)
    return program


def next_status(program):
    print(file=program.stdin, flush=True)
    return int(program.stdout.readline())


def test_a_c_program_fails_by_rules_given_before_and_while_it_runs(softub_program, poster, path):
    program = softub_program(
        [poster], inject="status=ack_timeout,after=1", env={"SOFTUB_PATH": path}, **PIPES
    )
    assert [next_status(program) for _ in range(3)] == [0, 9, 0]
    program.inject("status=rem_access_abort")
    assert [next_status(program) for _ in range(2)] == [8, 0]
    assert python("softub", "inject", program.pid, "status=loc_len").returncode == 0
    assert next_status(program) == 2


def test_inject_waits_for_a_device(softub_program, poster):
    program = softub_program(["sh", "-c", 'read line; exec "$0"', poster], **PIPES)
    with pytest.raises(softub.Timeout, match="opened no device"):
        program.inject("status=loc_len", timeout=0.05)
    print(file=program.stdin, flush=True)
    with pytest.raises(ValueError, match="timeout must be"):
        program.inject("none", timeout=float("nan"))
    program.inject("status=loc_len", timeout=None)
    assert next_status(program) == 2
    program.communicate()
    with pytest.raises(softub.Error, match="exited, with status 0"):
        program.inject("none")


def test_the_command_reaches_every_device_of_a_python_program(device, home):
    result = python("softub", "inject", os.getpid(), "event=dev_fatal", "--json")
    assert {device.eid, home.eid} <= set(json.loads(result.stdout)["eids"])
    assert device.events() == home.events() == [softub.Event("dev_fatal")]


def test_the_command_says_what_is_wrong(softub_program):
    idle = softub_program(["cat"], **PIPES)
    for pid, rules, status, words in [
        (idle.pid, "none", 1, "has no softub device"),
        (idle.pid, "status=bad", 2, "no status 'bad'"),
        (1 << 30, "none", 1, "there is no process"),
    ]:
        result = python("softub", "inject", pid, rules)
        assert (result.returncode, result.stderr.count("\n")) == (status, 1)
        assert words in result.stderr


def test_the_plugin_loads_nothing_of_softub():
    result = run_script("import sys, pytest_softub; print('softub' in sys.modules)")
    assert result.stdout == "False\n"


def test_another_project_gets_the_fixtures_and_they_clean_up(tmp_path):
    (tmp_path / "test_theirs.py").write_text("""
import pytest, softub

pytestmark = pytest.mark.softub(path="wire", inject="status=loc_len")
left = []

@pytest.mark.softub(inject="status=ack_timeout")
def test_first(softub_device, softub_program):
    remote = softub_device.import_segment(softub_device.alloc(8).grant())
    assert remote.path == "wire"
    with pytest.raises(softub.PeerLost):
        remote.write(b"x")
    left.extend([softub_device, softub_program(["sleep", "50"])])

def test_second():
    assert left[1].returncode == -9
    with pytest.raises(softub.Closed):
        left[0].alloc(8)
""")
    result = python("pytest", "--strict-markers", "-q", cwd=tmp_path)
    assert "2 passed" in result.stdout, result.stdout
