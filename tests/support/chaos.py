"""Runs the chaos suite's command, which forks and so needs a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from system.chaos.conductor import unavailable


def require():
    if reason := unavailable():
        pytest.skip(reason)


def chaos(folder, *arguments):
    require()
    if not shutil.which("etcd"):
        pytest.skip("needs etcd; run scripts/install-etcd")
    return subprocess.run(
        [sys.executable, "-m", "system.chaos", "--folder", folder, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
