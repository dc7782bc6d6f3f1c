"""The programs in examples/."""

import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, **variables):
    """Run it as a user would, and return what it prints."""
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
