import ctypes
import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["liburma.so", "liburma.so.0"])
def test_every_application_function_is_exported(
    name: str, lib_dir: Path, include_dir: Path
) -> None:
    headers = (include_dir / f"urma_{part}.h" for part in ("api", "perf", "types"))
    text = "".join(header.read_text() for header in headers)
    functions = set(re.findall(r"^(?!static|typedef)\w[\w *]* (urma_\w+)\(", text, re.M))
    assert len(functions) == 133
    library = ctypes.CDLL(str(lib_dir / name))
    assert {function for function in functions if not hasattr(library, function)} == set()
