"""One program, run on Mooncake's own store with its master, and on softub's with none."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.namespaces import Host
from support.processes import MAX_WAIT, Process, wait_until

pytestmark = pytest.mark.skipif(
    not os.environ.get("SOFTUB_TEST_MOONCAKE"), reason="`make test-mooncake` runs it"
)

PROGRAM = Path(__file__).with_name("store_user.py")


@contextmanager
def alone():
    """A namespace that has only loopback, since Mooncake listens on every address."""
    with Process() as holder:
        host = Host(holder, "127.0.0.1")
        host.run("ip link set lo up")
        yield host


def run(host, answers, *launcher):
    command = [*host.prefix, *launcher, sys.executable, PROGRAM, answers]
    done = subprocess.run(command, capture_output=True, text=True, timeout=MAX_WAIT)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(answers.read_text())


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    with alone() as host:
        command = [*host.prefix, Path(sys.executable).with_name("mooncake_master")]
        # In a session of its own, since the command may start the server as a child.
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as master:
            try:
                wait_until(lambda: host.run("ss -Hltn sport = :50051"))
                return run(host, tmp_path_factory.mktemp("theirs") / "answers")
            finally:
                os.killpg(master.pid, signal.SIGKILL)


@pytest.mark.parametrize("path", ["auto", "wire"])
def test_every_call_returns_the_same_and_leaves_the_same_bytes(pool_apart, theirs, tmp_path, path):
    launcher = "env", f"SOFTUB_PATH={path}", sys.executable, "-m", "softub", "run", "--mooncake"
    with alone() as host:
        ours = run(host, tmp_path / "answers", *launcher, "--")

    assert theirs["module"] == "mooncake.store"
    assert ours["module"].startswith("softub.")
    assert ours["calls"] == theirs["calls"]
    # Agreeing would be easy if nothing worked, or if everything did.
    calls = ours["calls"]
    assert calls["batch_get_into"][0] == ["1048576", "-704", "9", "65537"]
    assert (calls["put too much"], calls["put with no key"]) == ("-200", "-600")
