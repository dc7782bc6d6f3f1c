"""How a live fabric starts, is found and ends."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from support.live import has_ended, pids_of
from support.managed import CLOS, assert_bytes_move
from support.processes import MAX_WAIT, run_script, wait_until
from support.topologies import parse

import softub
import softub.fabric
from softub.fabric._live._plan import Plan
from softub.fabric._live._protocol import FABRIC

STAR = "star:hosts=2"
PARTED = """
shape = "star:hosts=2"
[parts.near]
address = "127.0.0.1:4800"
nodes = ["host0", "switch0"]
[parts.far]
address = "192.0.2.2:4800"
nodes = ["host1"]
"""
STARTER = """
import select, sys, softub.fabric
fabric = softub.fabric.start("star:hosts=2")
found = fabric.describe()
try:
    print(found["pid"], found["ubfm"]["pid"], flush=True)
    # A signal that came just before an endless read would not end it.
    while not select.select([sys.stdin], [], [], 0.1)[0]:
        pass
except KeyboardInterrupt:
    fabric.open("host0")
    print("still up")
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Where temporary files go."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def test_close_leaves_no_process_and_no_file_but_closing_a_connection_leaves_it_up(scratch):
    with softub.fabric.start(CLOS) as fabric:
        pids = pids_of(fabric)
        assert len({os.getpid(), *pids}) == 3
        assert list(scratch.iterdir())
        with softub.fabric.connect(fabric.name) as other:
            assert_bytes_move(other.open("host0"), fabric.open("host3"))
            assert 0 < other.now <= fabric.now
        left = softub.fabric.connect(fabric.name)
        assert pids_of(left) == pids
    fabric.close()
    assert all(map(has_ended, pids))
    assert not list(scratch.iterdir())
    with pytest.raises(softub.PeerLost, match="has stopped"):
        left.describe()
    with pytest.raises(softub.InvalidSetting, match=r"no fabric named.*network namespace"):
        softub.fabric.connect(fabric.name)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["exit", "kill", "ctrl-c"])
def test_it_ends_with_its_starter_and_says_nothing(scratch, end):
    with subprocess.Popen(
        [sys.executable, "-W", "error", "-c", STARTER],
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    ) as starter:
        pids = list(map(int, starter.stdout.readline().split()))
        if end != "exit":
            os.killpg(starter.pid, signal.SIGKILL if end == "kill" else signal.SIGINT)
            starter.wait(MAX_WAIT)
        said = starter.communicate(timeout=MAX_WAIT)
    assert said == ("still up\n" if end == "ctrl-c" else "", "")
    assert len(pids) == 2
    wait_until(lambda: all(map(has_ended, pids)))
    assert not list(scratch.iterdir())


@pytest.mark.slow
def test_a_forked_child_that_closes_its_copy_leaves_the_fabric_up():
    done = run_script("""
        import os, sys, softub.fabric
        with softub.fabric.start("star:hosts=2") as fabric:
            if os.fork() == 0:
                sys.exit()
            os.wait()
            print(fabric.open("host1").address)
    """)
    assert (done.stdout, done.stderr) == ("0x000081\n", "")


@pytest.mark.slow
def test_close_ends_processes_that_are_stopped(scratch):
    with softub.fabric.start(STAR) as fabric:
        pids = pids_of(fabric)
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
    assert all(map(has_ended, pids))
    assert not list(scratch.iterdir())


@pytest.mark.slow
def test_devices_hear_that_the_part_was_killed_and_its_ubfm_clears_up(scratch):
    with softub.fabric.start(STAR) as fabric:
        segment = fabric.open("host1").alloc(8)
        user = fabric.open("host0", timeout=MAX_WAIT * 2)
        remote = user.import_segment(segment.grant())
        remote.write(b"before")
        part, ubfm = pids_of(fabric)
        os.kill(part, signal.SIGKILL)
        wait_until(lambda: has_ended(ubfm))
        with pytest.raises(softub.PeerLost, match="fabric"):
            remote.write(b"after!")
        with pytest.raises(softub.PeerLost, match="has stopped"):
            fabric.counters()
        assert segment.buffer[:6] == b"before"
        assert not list(scratch.iterdir())


@pytest.mark.slow
def test_a_state_file_keeps_eids_across_a_restart_and_serves_one_fabric_at_a_time(tmp_path):
    state = tmp_path / "state.db"
    with softub.fabric.start(CLOS, state=state) as fabric:
        name = fabric.name
        old = softub.fabric.connect(name)
        eids = [fabric.open("host1", name=each).eid for each in "ab"]
        with pytest.raises(softub.InvalidSetting, match="in use by another fabric"):
            softub.fabric.start(CLOS, state=state)
        with pytest.raises(softub.InvalidSetting, match="running on this host already"):
            softub.fabric.start(CLOS, name=name)
    with softub.fabric.start(CLOS, name=name, state=state) as fabric:
        b, a = fabric.open("host3", name="b"), fabric.open("host0", name="a")
        assert [a.eid, b.eid] == eids
        assert_bytes_move(a, b)
        with pytest.raises(softub.PathUnavailable, match="started anew"):
            old.link_down("leaf0", "spine0")

    with closing(sqlite3.connect(state)) as database:
        database.execute("PRAGMA user_version = 7")
    with pytest.raises(softub.Error, match="format version 7"):
        softub.fabric.start(CLOS, state=state)
    with pytest.raises(softub.Error, match="check the file and its folder"):
        softub.fabric.start(CLOS, state=tmp_path / "absent" / "state.db")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "a b"}, "a fabric's name must be"),
        ({"part": "near"}, "both a part and the URL"),
        ({"etcd": "127.0.0.1:1"}, "both a part and the URL"),
        ({"part": "near", "etcd": "127.0.0.1:1", "state": "x"}, "leave the file out"),
        ({"part": "left", "etcd": "127.0.0.1:1"}, "its parts are near, far"),
        ({"part": "near", "etcd": "127.0.0.1:1"}, "'far' is at 192.0.2.2:4800.*trusted=True"),
        ({"topology": "star:hosts=300"}, "at most 256"),
        ({"topology": "star:hostz=3"}, "hostz"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(arguments, message, scratch, monkeypatch):
    started = []
    popen = subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1]
    )
    with pytest.raises(softub.Error, match=message):
        softub.fabric.start(**{"topology": parse(PARTED)} | arguments)
    assert all(process.returncode is not None for process in started)
    assert not list(scratch.iterdir())


def test_a_plan_reaches_another_process_unchanged():
    rules = '[settings]\nweights = [3, 1]\n[endpoints.a]\nallow = ["b*"]\n[endpoints.b]\n'
    plan = Plan(topology=parse(PARTED + rules), name="pod", starter=1, store="x", part="near")
    assert Plan.read(FABRIC.decode(FABRIC.encode(plan.write()), "it")) == plan


def test_connect_takes_its_default_from_the_environment(monkeypatch):
    with softub.fabric.start(STAR) as fabric:
        monkeypatch.setenv("SOFTUB_FABRIC", fabric.name)
        with softub.fabric.connect() as other:
            assert other.name == fabric.name


@pytest.mark.unsanitized
def test_a_switch_out_of_memory_stops_the_fabric_in_good_order(
    scratch, tmp_path, monkeypatch, capfd
):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    library, famine = tmp_path / "starved.so", tmp_path / "famine"
    source = Path(__file__).with_name("starved_switch.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("STARVE_SWITCH", str(famine))
    with softub.fabric.start(STAR) as fabric:
        user = fabric.open("host0", timeout=MAX_WAIT * 2)
        segment = fabric.open("host1").alloc(1 << 20)
        remote = user.import_segment(segment.grant())
        pids = pids_of(fabric)
        famine.touch()
        with pytest.raises(softub.PeerLost, match="fabric"):
            remote.write(bytes(1 << 20))
        wait_until(lambda: all(map(has_ended, pids)))
        assert not list(scratch.iterdir())
    said = capfd.readouterr().err
    assert said == "softub: a fabric's switches have failed, so it stops: std::bad_alloc\n"
