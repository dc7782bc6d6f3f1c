"""Runs each case of programs/conformance in a process of its own."""

import re
from pathlib import Path

import pytest
from support import urma_programs
from support.urma_programs import PROGRAMS, check_passes, on_both_paths

SOURCES = sorted((PROGRAMS / "conformance").glob("*.c"))
CASES = [
    pytest.param(
        name,
        mode,
        id=f"{source.stem}-{name}" + (f"-{mode}" if each_mode else ""),
        # ASan leaves a cancelled thread's stack poisoned, and its allocator locked across fork.
        marks=[pytest.mark.unsanitized] if re.search("cancelled|forked", name) else [],
    )
    for source in SOURCES
    for each_mode, name in re.findall(r"^CASE(_IN_EACH_MODE)?\((\w+)\)", source.read_text(), re.M)
    for mode in (("rm", "rc", "um") if each_mode else ("rm",))
]


@pytest.fixture(scope="module")
def conformance(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return urma_programs.build(tmp_path_factory.mktemp("urma") / "conformance", SOURCES)


@on_both_paths
@pytest.mark.parametrize(("name", "mode"), CASES)
def test_case(conformance: Path, name: str, mode: str, path: str) -> None:
    check_passes(path, conformance, name, mode)


@pytest.mark.unsanitized
def test_a_call_with_no_memory_even_for_its_log_gives_enomem(tmp_path: Path) -> None:
    check_passes("direct", urma_programs.build(tmp_path / "starved", [PROGRAMS / "starved.c"]))
