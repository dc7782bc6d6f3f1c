import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.cases import EXAMPLES, ROOT, SIM, sim, write_case
from support.manual import examples

from softub import Error
from softub.cli import _output
from softub.cli._commands import build_app
from softub.cli._failure import Failure
from softub.cli._sim import _run
from softub.cli._sim._values import several
from softub.sim._run import find
from softub.sim._sweep import Point, run_locally

INCAST = EXAMPLES / "incast.toml"


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `softub sim ...` in this process, in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.disable", lambda: None)
    monkeypatch.setattr("gc.freeze", lambda: None)

    def run(*args):
        build_app("sim")(["sim", *map(str, args)], standalone_mode=False)
        return capsys.readouterr().out

    return run


def test_a_case_runs_without_the_slow_imports_and_keeps_its_warnings(tmp_path):
    case = write_case(tmp_path / "case", {"UbJetty::UbInflightMax": 2})
    timing = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = sim("run", case, "--out", tmp_path / "out", "--no-report", "--json", env=timing)
    summary = json.loads(done.stdout)
    assert summary == json.loads((tmp_path / "out/summary.json").read_text())
    assert f"softub: warning: {summary['warnings'][0]}\n" in done.stderr
    assert not (tmp_path / "out/report.html").exists()
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "softub.sim._ns3ub" in imported
    assert not imported & {"numpy", "pydantic", "rich", "rustworkx", "typer"}


def test_a_failure_is_one_line(tmp_path):
    case = write_case(tmp_path, traffic=["0,0,1,9,URMA_WRITE,1,,4,4"])
    errors = sim("run", case, "--out", tmp_path, status=1).stderr
    assert re.fullmatch(r"softub: .*cycle.*\n", errors)
    assert not (tmp_path / "summary.json").exists()


@pytest.mark.parametrize(
    "args",
    ["", "c", "c --out", "c --out --json d", "-h --out d", "c --out d --seed 1", "c e --out d"],
)
def test_unusual_arguments_are_left_to_typer(args):
    assert not _run.run_if_plain(args.split())


def test_a_run_leaves_its_callers_process_running(command, monkeypatch):
    monkeypatch.setattr(
        "os._exit", lambda status: pytest.fail("the tests would end here, as passed")
    )
    assert "Wrote" in command("run", INCAST, "--out", "a", "--mode", "flow", "--no-report")


def test_runs_are_compared_with_the_first(command):
    command("run", INCAST, "--out", "a", "--mode", "flow", "--no-report")
    command("run", INCAST, "--out", "b", "--mode=flow", "--no-report", "--set=topology.rate=1e11")
    first, slower = json.loads(command("compare", "a", "b", "--json"))["runs"]
    assert (first["makespan_ratio"], slower["folder"]) == (1, "b")
    assert slower["makespan_ratio"] == pytest.approx(4, rel=0.01)
    assert re.search(r"against the first +1\.000 +[34]\.\d+\n", command("compare", "a", "b"))

    for text, words in [
        ("[]", "damaged"),
        ('{"version": 1}', "damaged"),
        ('{"version": 2}', "upgr"),
    ]:
        Path("b/summary.json").write_text(text)
        with pytest.raises(Error, match=words):
            command("compare", "a", "b")


def test_a_collective_takes_about_what_its_bytes_need(command):
    line = "collective all-reduce --topology star:hosts=8 --size 1GiB --algorithm ring --mode flow"
    found = json.loads(command(*line.split(), "--ranks", 4, "--json"))
    assert (found["ranks"], found["algorithm"]) == (4, "ring")
    assert found["time_us"] == pytest.approx(2 * 3 / 4 * 2**30 * 8 / 400e3, rel=0.05)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("collective allreduce --topology t --size 1", "did you mean all-reduce"),
        ("compare a", "give 2 to"),
        ("compare a b", "a has no summary.json"),
        (f"run {INCAST} --out /dev/null/x", "cannot make the folder"),
        ("run s --out o --set seed", "KEY=VALUE"),
        ("run s --out o --set seed=1 --seed 2", "seed is given twice"),
        ("sweep s --out o --set seed=1,,2", "empty value"),
        ("sweep s --out o --set seed=1", "no such file"),
        ("sweep s --out o --set seed=1 --jobs 1 --ray auto", "--jobs is for local"),
    ],
)
def test_bad_usage_is_explained(command, line, words):
    with pytest.raises((Failure, Error), match=words):
        command(*line.split())
    assert not list(Path().iterdir())


def test_a_grid_is_bounded(command):
    with pytest.raises(ValueError, match="8,192 points"):
        command("sweep", INCAST, "--out", "o", *(f"--set=k{n}=1,2" for n in range(13)))


def test_values_with_commas_are_quoted():
    items = ['topology="star:hosts=2,ports=2", mesh:4', "a=true", 'a="[1,2]"']
    assert several(items) == {"topology": ["star:hosts=2,ports=2", "mesh:4"], "a": [True, [1, 2]]}


def test_the_bar_appears_only_on_a_terminal_and_after_a_while(monkeypatch):
    with _output.progress_bar("tasks") as advance:
        assert advance is None
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        for delay, done in ((60, 1), (0, 3)):
            monkeypatch.setattr(_output, "_BAR_DELAY", delay)
            with _output.progress_bar("tasks") as advance:
                advance(done, 8)
        print("end", file=stderr, flush=True)
        text = b""
        while b"end" not in text:
            text += shown.read(1 << 16)
    assert b"3/8" in text
    assert b"1/8" not in text


class Killed:
    def load(self):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_point_that_is_killed_loses_no_other(tmp_path):
    case = find(write_case(tmp_path / "case"), {"mode": "flow"})
    points = [Point(source, tmp_path / str(n), False) for n, source in enumerate([Killed(), case])]
    errors = {point.folder.name: error for point, error in run_locally(points, 2)}
    assert "was killed" in errors["0"]
    assert errors["1"] is None
    assert (tmp_path / "1/summary.json").exists()


@pytest.mark.slow
def test_a_sweep_keeps_the_points_that_ran(tmp_path):
    args = ("sweep", INCAST, "--out", tmp_path, "--set", "workload.size=64KiB,=1,128KiB", "--json")
    done = sim(*args, status=1)
    small, bad, large = json.loads(done.stdout)["points"]
    assert "1 of 3 points failed" in done.stderr
    assert "workload.size: must be a number" in bad["error"]
    assert large["makespan_us"] == pytest.approx(2 * small["makespan_us"], rel=0.1)
    assert (tmp_path / large["folder"] / "report.html").exists()
    assert "\n0001,'=1," in (tmp_path / "sweep.csv").read_text()
    assert "holds an earlier sweep" in sim(*args, status=1).stderr


@pytest.mark.slow
def test_an_interrupted_sweep_ends_its_processes_and_keeps_its_results(tmp_path):
    args = ["sweep", INCAST, "--out", tmp_path, "--jobs=1", "--set=workload.size=1KiB,1TiB"]
    with subprocess.Popen([*SIM, *args], stderr=subprocess.PIPE, process_group=0) as sweep:
        try:
            children, seen = Path(f"/proc/{sweep.pid}/task/{sweep.pid}/children"), set()
            deadline = time.monotonic() + 60
            while len(seen) < 2 and time.monotonic() < deadline:
                seen.update(children.read_text().split())
                time.sleep(0.01)
            time.sleep(0.2)
        finally:
            sweep.terminate()
        assert sweep.communicate(timeout=30)[1] == b"softub: interrupted\n"
    with pytest.raises(ProcessLookupError):
        os.killpg(sweep.pid, 0)
    points = json.loads((tmp_path / "sweep.json").read_text())["points"]
    assert [point["error"] for point in points] == [None, "it was not run"]


@pytest.mark.slow
def test_the_commands_and_the_program_of_the_manuals_run(command, capsys):
    Path("examples").symlink_to(EXAMPLES)
    write_case(Path("my-case"))
    manual = (ROOT / "docs/guides/simulator.md").read_text()
    text = manual + (ROOT / "docs/reference/commands.md").read_text()
    lines = [line for line in re.findall(r"^softub sim (.*)", text, re.M) if "--ray" not in line]
    assert len(lines) > 5
    for line in lines:
        assert command(*shlex.split(line, comments=True))
    (program,) = examples("docs/guides/simulator.md")
    exec(program, {})
    assert capsys.readouterr().out
