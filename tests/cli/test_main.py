import os
import re
import signal
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import softub

SLOW = {
    "numpy",
    "rich.console",
    "softub._observe._status",
    "softub._topology._model",
    "softub.cli._perftest._ends",
    "softub.cli._walkthrough._walk",
    "softub.fabric._fabric",
    "softub.memory._pool",
    "softub.sim._results",
}


def test_the_installed_script_prints_its_version(cli) -> None:
    cli.command = [str(Path(sys.executable).with_name("softub"))]
    assert cli.output("--version") == f"softub {version('softub')}\n"
    assert softub.__version__ == version("softub")


def test_a_shell_completes_commands_and_options(cli) -> None:
    cli.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
    cli.command = ["bash", "-ec"]
    script = 'eval "$(softub --show-completion)"\n'
    for line in ("softub fab", "softub sim run --no-r"):
        script += f"COMP_WORDS=({line}) COMP_CWORD={line.count(' ')}\n"
        script += '_softub_completion softub; echo "${COMPREPLY[@]}"\n'
    assert cli.output(script) == "fabric\n--no-report\n"


def imported(cli, *args: str) -> set[str]:
    # `-X importtime` would miss what the lazy packages import.
    cli.command.insert(1, "-v")
    return set(re.findall(r"^import '(\S+)'", cli.start(*args).communicate()[1], re.M))


def test_a_command_imports_only_what_it_needs(cli) -> None:
    names = imported(cli, "env")
    assert "softub.cli._env" in names
    assert not names & {*SLOW, "softub.cli._pool", "softub.fabric", "softub.sim"}


def test_help_imports_nothing_slow(cli) -> None:
    names = imported(cli, "--help")
    assert "softub.cli._pool" in names
    assert not names & SLOW


@pytest.mark.parametrize(
    ("command", "number"),
    [
        ("demo", signal.SIGINT),
        ("perf read_bw -D 60 --path wire", signal.SIGINT),
        ("perf send_lat -D 60", signal.SIGTERM),
    ],
)
def test_a_signal_gives_one_line_and_leaves_no_child(cli, command: str, number: int) -> None:
    process = cli.start(*command.split())
    child = cli.child_of(process)
    if command != "demo":
        assert process.stdout.readline().startswith("Test")
    os.killpg(process.pid, number)
    assert cli.last_words(process, -number) == "softub: interrupted\n"
    assert cli.ends(child)


def test_values_that_nest_too_deeply_get_one_line(cli, tmp_path) -> None:
    (tmp_path / "summary.json").write_text("[" * 5000)
    assert "damaged" in cli.failure("sim", "compare", tmp_path, tmp_path)
    run = "sim", "run", "case.toml", "--out", tmp_path, "--set", "seed=" + "[" * 5000
    assert "not a TOML value" in cli.failure(*run, status=2)


@pytest.mark.parametrize(
    "url", ["redis://me:s3cr\\et@word@127.0.0.1/1", "me:s3cr\\et@word@127.0.0.1:1"]
)
@pytest.mark.parametrize(
    "words",
    [
        "{}",
        "pool list {}",
        "pool list --pool {}",
        "pool list --pool --store {}",
        "pool lend {}",
        "fabric up {}",
        "perf read_lat --size={}",
    ],
)
def test_a_password_in_the_wrong_place_is_not_repeated(cli, pool_apart, words, url) -> None:
    cli.env["SOFTUB_POOL_STORE"] = os.environ["SOFTUB_POOL_STORE"]
    process = cli.start(*(word.format(url) for word in words.split()))
    said = "".join(process.communicate())
    assert process.returncode != 0
    assert "***" in said
    assert "s3cr" not in said
    assert "word@" not in said
