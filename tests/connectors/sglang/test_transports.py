"""SGLang's own classes for prefill and decode apart, between two hosts with a key."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from support import vllm
from support.keys import KeyFile
from support.processes import wait_until

SGLANG = os.environ.get("SOFTUB_TEST_SGLANG")
PROGRAM = Path(__file__).with_name("sglang_transports.py")

pytestmark = [
    pytest.mark.skipif(not (SGLANG and vllm.PYTHON), reason="`make test-sglang` runs it"),
    pytest.mark.timeout(600),
]


@pytest.mark.parametrize("kind", ["nixl", "mooncake"])
def test_a_transport_moves_blocks(hosts, tmp_path, kind):
    def start(host, name, *peer):
        command = [*host.prefix, sys.executable, "-m", "softub", "run", f"--{kind}", "--"]
        command += [vllm.PYTHON, PROGRAM, kind, host.address, tmp_path / name, *peer]
        process = stack.enter_context(subprocess.Popen(command, env=env, stdin=subprocess.PIPE))
        stack.callback(process.kill)
        return process

    key, registration = str(KeyFile(tmp_path / "key")), tmp_path / "decode.registration"
    with vllm.environment(PYTHONPATH=SGLANG, SOFTUB_KEY=key) as env, ExitStack() as stack:
        decode, prefill = start(hosts[0], "decode"), start(hosts[1], "prefill", registration)
        wait_until(lambda: registration.exists() or decode.poll() is not None, 300)
        for process in prefill, decode:
            process.communicate()
            assert process.returncode == 0
    sent, received = (np.load(tmp_path / f"{name}.npy") for name in ("prefill", "decode"))
    assert np.array_equal(received, sent[:, ::-1])
