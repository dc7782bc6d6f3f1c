"""Runs native_parts.py, whose tests import vLLM and need no server."""

import subprocess
from pathlib import Path

import pytest
from support import namespaces, vllm

pytestmark = vllm.MARKS


def test_the_parts_of_the_connector():
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    tests = Path(__file__).with_name("native_parts.py")
    command = [vllm.PYTHON, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", tests]
    with vllm.environment(MODEL_FOLDER=vllm.model_folder()) as env:
        done = subprocess.run(
            ["unshare", "--net", *command], env=env, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stdout + done.stderr
