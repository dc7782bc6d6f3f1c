"""Runs the chaos suite's command, which forks and so needs a process of its own."""

import os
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
    return subprocess.run(
        [sys.executable, "-m", "system.chaos", "--folder", folder, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
