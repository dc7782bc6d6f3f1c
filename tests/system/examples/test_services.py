"""The systemd unit and the DaemonSet pass their linters, and their commands start a lender."""

import os
import re
import shutil
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path
from string import Template

import pytest
import yaml
from support import manual
from support.cli import cli  # noqa: F401
from support.keys import KeyFile
from support.processes import MAX_WAIT, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pool_apart")]

UNIT = manual.ROOT / "examples/softub-lender.service"
DAEMON_SET = manual.ROOT / "examples/softub-lender.yaml"
BIN = Path(sys.executable).parent


def lint(command, path, text):
    path.write_text(text)
    done = subprocess.run([*command, path], capture_output=True, text=True, timeout=MAX_WAIT)
    return done.returncode, done.stdout + done.stderr


def start(cli, words, inside=(), **variables):  # noqa: F811
    cli.env |= {name: os.environ[name] for name in ("SOFTUB_KEEPER", "SOFTUB_POOL_STORE")}
    cli.env |= variables
    assert Path(words[0]).name == "softub"
    return cli.start(*words[1:], inside=inside)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs Debian's systemd")
def test_systemd_finds_nothing_wrong_with_the_unit(tmp_path):
    # It checks that the program exists, and only warns of a setting that it ignores.
    text = UNIT.read_text().replace("/usr/local/bin", str(BIN))
    command, path = ["systemd-analyze", "verify"], tmp_path / UNIT.name
    assert lint(command, path, text) == (0, "")
    assert "LimitNOFILES" in lint(command, path, text.replace("NOFILE=", "NOFILES="))[1]


def test_the_daemon_set_fits_the_schema_of_kubernetes(tmp_path):
    command, path = [BIN / "kubernetes-validate", "--strict"], tmp_path / DAEMON_SET.name
    text = DAEMON_SET.read_text()
    status, said = lint(command, path, text)
    assert (status, "passed for resource daemonset/softub-lender" in said) == (0, True), said
    assert lint(command, path, text.replace("readinessProbe", "readyProbe"))[0] == 1


def test_the_units_command_runs_a_lender(cli):  # noqa: F811
    unit = ConfigParser(interpolation=None)
    unit.read(UNIT)
    lender = start(cli, Template(unit["Service"]["ExecStart"]).substitute(SIZE="1GiB").split())
    assert " lends 1GiB to the pool default" in lender.stdout.readline()
    lender.terminate()
    assert lender.wait(MAX_WAIT) == 0


def test_the_pods_command_runs_a_lender_that_its_probe_finds_ready(cli, hosts, tmp_path):  # noqa: F811
    here, _ = hosts
    text = re.sub(r"/(run|etc)/softub", rf"{tmp_path}/\1", DAEMON_SET.read_text())
    pod = yaml.safe_load(text.replace("$(HOST_IP)", here.address))["spec"]["template"]["spec"]
    for folder in ("run", "etc"):
        (tmp_path / folder).mkdir()
    KeyFile(secret := tmp_path / "etc/fabric.key")
    secret.chmod(pod["volumes"][0]["secret"]["defaultMode"])
    (container,) = pod["containers"]

    def is_ready():
        return subprocess.run(container["readinessProbe"]["exec"]["command"]).returncode == 0

    assert not is_ready()
    key = next(each["value"] for each in container["env"] if each["name"] == "SOFTUB_KEY")
    lender = start(cli, container["command"] + container["args"], here.prefix, SOFTUB_KEY=key)
    assert f"at {here.address}:{container['ports'][0]['containerPort']}" in lender.stderr.readline()
    wait_until(is_ready)
    lender.terminate()
    assert (lender.wait(MAX_WAIT), is_ready()) == (0, False)
