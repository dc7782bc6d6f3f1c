import tempfile
from pathlib import Path

from softub._topology._loading._load import load_topology

# For the addresses that support.namespaces gives its hosts.
TWO_PARTS = """
shape = "clos:hosts=2,leaves=2,spines=1"
[parts.a]
address = "192.0.2.1:4800"
nodes = ["host0", "leaf0", "spine0"]
[parts.b]
address = "192.0.2.2:4800"
nodes = ["host1", "leaf1"]
"""


def parse(text):
    """The topology of a file that holds this TOML."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fabric.toml")
        path.write_text(text)
        return load_topology(path)
