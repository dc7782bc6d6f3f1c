"""One program, run on Mooncake's own wheel and on softub's engine."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.engines import Peer
from support.namespaces import Host, lone_host
from support.processes import MAX_WAIT, wait_until

pytestmark = pytest.mark.skipif(
    not os.environ.get("SOFTUB_TEST_MOONCAKE"), reason="`make test-mooncake` runs it"
)

PROGRAM = Path(__file__).with_name("mooncake_user.py")
SWITCH = """
import os, sys, softub.transfer
softub.transfer.replace_mooncake()
os.execv(sys.argv[1], sys.argv[1:])
"""


def run_alone(*launcher):
    """In a namespace that has only loopback, since Mooncake listens on every address."""
    with lone_host() as host:
        command = [*host.prefix, *launcher, sys.executable, PROGRAM]
        done = subprocess.run(command, capture_output=True, text=True, timeout=MAX_WAIT)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def theirs():
    return run_alone()


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_every_call_returns_the_same_and_leaves_the_same_bytes(theirs, path):
    ours = run_alone("env", f"SOFTUB_PATH={path}", sys.executable, "-c", SWITCH)

    assert (theirs["module"], ours["module"]) == ("mooncake.engine", "softub.transfer")
    assert set(theirs["methods"]) <= set(ours["methods"])
    assert ours["calls"] == theirs["calls"]
    # Agreeing would be easy if nothing worked, or if everything did.
    calls = ours["calls"]
    assert (calls["write"][0], calls["to itself"][0], calls["write outside"][0]) == (0, 0, -1)
    assert len({tuple(each[1:]) for each in calls.values()}) > 20


SERVERS = {
    "mooncake_http_metadata_server": ["--port=8080"],
    "mooncake_master": ["--enable_http_metadata_server=true", "--http_metadata_server_port=8080"],
}


@contextmanager
def serving(host, name):
    command = [*host.prefix, Path(sys.executable).with_name(name), *SERVERS[name]]
    # In a session of its own, since the command may start the server as a child.
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            wait_until(lambda: host.run("ss -Hltn sport = :8080"))
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    wait_until(lambda: not host.run("ss -Hltn sport = :8080"))


@pytest.mark.parametrize("server", SERVERS)
def test_engines_meet_at_its_metadata_server_and_outlast_a_restart(spawn, server):
    def start(number):
        url = "http://127.0.0.1:8080/metadata"
        return host.adopt(spawn()).make(Peer, host=f"127.0.0.1:{number} é&/", server=url)

    host = Host(spawn(), "127.0.0.1")
    host.run("ip link set lo up")
    with serving(host, server):
        start(1).process.kill()
        ours, theirs = start(0), start(1)
        assert ours.write(theirs.where()) == 0
        assert theirs.bytes() == ours.bytes()
        with pytest.raises(AssertionError):
            start(1)
    with serving(host, server):
        ours = start(2)
        wait_until(lambda: ours.write(theirs.where()) == 0)
        assert theirs.bytes() == ours.bytes()
