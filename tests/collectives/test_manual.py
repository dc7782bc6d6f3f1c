import re
import subprocess
import sys
from pathlib import Path

from support.processes import PATIENCE

DOCS = Path(__file__).parents[2] / "docs"


def test_the_example_of_a_group(tmp_path):
    (program,) = re.findall(r"```python\n(.*?)```", (DOCS / "collectives.md").read_text(), re.S)
    (script := tmp_path / "example.py").write_text(program)
    printed = subprocess.check_output([sys.executable, script], text=True, timeout=PATIENCE)
    assert printed == "[1.0, 1.0, 1.0]\n"
