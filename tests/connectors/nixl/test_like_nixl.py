"""One program, run on NIXL's own wheel and under `softub run --nixl`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.namespaces import lone_host
from support.processes import MAX_WAIT

# The folder that NIXL is installed in.
NIXL = os.environ.get("SOFTUB_TEST_NIXL")
pytestmark = pytest.mark.skipif(not NIXL, reason="`make test-nixl` runs it")

PROGRAM = Path(__file__).with_name("nixl_user.py")
# UCX looks for links in /sys, which would otherwise list the machine's own.
OWN_SYSFS = "unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys; exec "$@"', "sh"
REFUSING = ["arguments", "keywords"]


def run_alone(folder, *launcher):
    with lone_host() as host:
        command = [*host.prefix, "env", f"PYTHONPATH={NIXL}", *launcher]
        command += [sys.executable, PROGRAM, folder / "found"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=MAX_WAIT)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "found").read_text())


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return run_alone(tmp_path_factory.mktemp("nixl"), *OWN_SYSFS, "env", "UCX_TLS=tcp")


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_every_call_gives_the_same_and_leaves_the_same_bytes(theirs, tmp_path, path):
    ours = run_alone(
        tmp_path, sys.executable, "-m", "softub", "run", "--nixl", "--path", path, "--"
    )

    assert (theirs["module"], ours["module"]) == ("nixl_cu12._api", "nixl._api")
    assert ours["calls"] == theirs["calls"]
    for name, parameters in theirs["methods"].items():
        assert ours["methods"][name] in (parameters, REFUSING), name
    # Agreeing would be easy if nothing worked, or if everything did.
    outcomes = {name: outcome for name, (outcome, _) in ours["calls"].items()}
    assert sum("DONE" in outcome for outcome in outcomes.values()) >= 12
    assert outcomes["outside there"] == "nixlNotFoundError"
    assert outcomes["dead"] == "nixlRemoteDisconnectError"
    assert len({checksum for _, checksum in ours["calls"].values()}) > 6
