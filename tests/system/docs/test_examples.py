"""The examples in the docs run as they are printed."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import manual

import softub
from softub.fabric._live._start import bring_down

pytestmark = [pytest.mark.unsanitized, pytest.mark.usefixtures("pool_apart")]

GUIDES = [page for page in manual.PAGES if page.parent.name == "start" and page.stem != "examples"]
# These need torch, a GPU, root or a look at what they leave, so their subjects' tests run them.
APART = {"checkpoints.md", "gpu.md", "host-device.md", "ip.md", "pool.md", "ray.md", "torch.md"}
REFERENCES = [
    page
    for page in manual.PAGES
    if manual.examples(page) and page not in GUIDES and page.name not in APART
]


@pytest.fixture
def run(tmp_path):
    """Runs a command in a folder that has examples/, and returns what it prints."""
    (tmp_path / "examples").symlink_to(manual.ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("page", REFERENCES, ids=manual.name)
def test_the_python_of_a_page(page, run, tmp_path):
    source = "\n".join(manual.examples(page))
    (tmp_path / "test_page.py").write_text(source)
    printed = run("python", "test_page.py")
    for promised in re.findall(r"print\(.*\)  # (.+)", source):
        assert promised in printed.splitlines()
    if "def test_" in source:
        assert "1 passed" in run("pytest", "-q", "test_page.py")


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=manual.name)
def test_a_guide_from_start_to_end(page, run, tmp_path):
    """A block that starts with a file's name is that file. A text block is what was printed."""
    script, promised = [], []
    for number, (language, text) in enumerate(manual.blocks(page)):
        if named := re.match(r"# (\w+\.\w+)\n", text):
            (tmp_path / named[1]).write_text(text)
        elif language == "text":
            script[-1] = f"{{\n{script[-1]}}} >{number}.txt\n"
            promised.append((tmp_path / f"{number}.txt", text))
        else:
            script.append(text if language == "sh" else f"python - <<'END'\n{text}END\n")
    assert len(script) >= 3

    try:
        run("bash", "-exc", "".join(script))
    finally:
        for fabric in re.findall(r"fabric up .* --name (\w+)", "".join(script)):
            with suppress(softub.Error):
                bring_down(fabric)
    for file, text in promised:
        assert text in file.read_text()
