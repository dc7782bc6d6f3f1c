import subprocess
import sys

import pytest
from support import manual


@pytest.mark.real_gpu
def test_the_python_of_the_guide():
    source = "\n".join(manual.examples(manual.ROOT / "docs/guides/gpu.md"))
    assert "view()" in source
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
