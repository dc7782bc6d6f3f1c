"""`softub nic`, as a process."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from support.manual import examples
from support.processes import MAX_WAIT

pytestmark = pytest.mark.slow

SOFTUB = [sys.executable, "-m", "softub"]


def start(lab, *arguments, under=()):
    command = [*under, *SOFTUB, "nic", "--fabric", lab.fabric.name, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = lab.stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    lab.stack.callback(process.kill)
    return process


def test_it_serves_until_a_signal_and_leaves_nothing(lab):
    space, peer = lab.space(), lab.host(3, npi=5)
    arguments = "10.0.0.1/24", "fd00::1/64", "--node=host0", "--npi=5", f"--netns={space.path}"
    for ending in (signal.SIGKILL, signal.SIGTERM):
        process = start(lab, *arguments, "--json")
        about = {"interface": "ub0", "addresses": list(arguments[:2]), "mtu": 4096, "npi": 5}
        assert json.loads(process.stdout.readline()) == about
        assert " 0% packet loss" in space.run(f"ping -c 1 -W 30 {peer.v6}")
        process.send_signal(ending)
        assert process.wait(MAX_WAIT) == -ending
        assert "ub0" not in space.links()
    assert json.loads(process.stdout.read())["counters"]["packets_received"] == 1

    command = [*SOFTUB, "fabric", "show", "--name", lab.fabric.name]
    shown = subprocess.run(command, capture_output=True, text=True).stdout
    row = next(line.split() for line in shown.splitlines() if "fd00::4 " in line)
    assert (row[1], row[3]) == ("host3", "5")


def test_it_fails_when_its_fabric_stops(own_lab):
    lab = own_lab()
    process = start(lab, "10.0.0.1/24", "--node=host0", f"--netns={lab.space().path}")
    assert process.stdout.readline().endswith(": 10.0.0.1/24, MTU 4096, NPI 1\n")
    lab.fabric.close()
    assert process.wait(MAX_WAIT) == 1
    assert "the fabric has stopped" in process.stderr.read()


@pytest.mark.parametrize("capability", ["net_admin", "sys_admin"])
def test_without_privilege_it_says_what_is_needed(lab, capability):
    space = lab.space()
    without = ["setpriv", f"--bounding-set=-{capability}", f"--inh-caps=-{capability}"]
    process = start(lab, "10.0.0.1/24", "--node=host0", f"--netns={space.path}", under=without)
    out, errors = process.communicate(timeout=MAX_WAIT)
    assert (process.returncode, out, errors.count("\n")) == (1, "", 1)
    assert f"needs CAP_{capability.upper()}" in errors
    assert "as root" in errors


def test_the_doctor_names_an_npi_mismatch(lab):
    a, b = lab.host(0, npi=7), lab.host(3, npi=8)
    sender, done = a.socket(a.v4), Event()

    def keep_sending():
        while not done.wait(0.01):
            sender.sendto(b"anyone?", (b.v4, 9))

    command = [*SOFTUB, "doctor", "--json", "--no-machine", "--fabric", lab.fabric.name]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(keep_sending)
        try:
            said = subprocess.run(command, capture_output=True, timeout=MAX_WAIT).stdout
        finally:
            done.set()
    (fault,) = (each for each in json.loads(said)["findings"] if each["level"] == "fault")
    assert (fault["kind"], fault["subject"]) == ("partition_mismatch", "host3")
    assert "--npi" in fault["next_step"]


def test_the_manuals_example():
    example = examples("docs/guides/ip.md", "sh")[0]
    # Its names, and every process that it starts, end with these namespaces.
    apart = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    script = f'mount -t tmpfs none /run\nsoftub() {{ "$PYTHON" -m softub "$@"; }}\n{example}wait'
    done = subprocess.run(
        [*apart, "bash", "-ec", script],
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
        timeout=MAX_WAIT,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("ub0 is up in left", "3 received, 0% packet loss", "iperf Done"):
        assert words in done.stdout
