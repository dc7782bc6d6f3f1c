"""One program, run on Mooncake's own wheel and on softub's engine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.namespaces import Host
from support.processes import MAX_WAIT, Process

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
    with Process() as holder:
        host = Host(holder, "127.0.0.1")
        host.run("ip link set lo up")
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
