import tempfile
from pathlib import Path

from softub.fabric._load import load


def parse(text):
    """The topology of a file that holds this TOML."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fabric.toml")
        path.write_text(text)
        return load(path)
