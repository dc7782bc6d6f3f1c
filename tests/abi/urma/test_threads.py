"""liburma under several threads. `make tsan` runs the same stress under TSan."""

import sys
from pathlib import Path

import pytest
from support import urma_programs
from support.urma_programs import PROGRAMS, check_passes, on_both_paths

SOURCES = [PROGRAMS / "threads.c"]


@pytest.fixture(scope="module")
def threads(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return urma_programs.build(tmp_path_factory.mktemp("urma") / "threads", SOURCES)


@pytest.fixture(scope="module")
def threads_with_asan(tmp_path_factory: pytest.TempPathFactory) -> Path:
    output = tmp_path_factory.mktemp("urma") / "threads"
    return urma_programs.build(output, SOURCES, "-fsanitize=address")


@on_both_paths
@pytest.mark.timeout(0)  # The program ends itself if a race hangs.
def test_racing_rearm_post_and_wait_loses_no_wake_up(threads: Path, path: str) -> None:
    check_passes(path, threads, "wake-ups", timeout=None)


@on_both_paths
def test_64_senders_on_a_small_shared_jfr_all_progress(threads: Path, path: str) -> None:
    check_passes(path, threads, "senders")


@on_both_paths
def test_the_stress_built_with_asan_passes_under_softub_run(
    threads_with_asan: Path, path: str
) -> None:
    check_passes(path, sys.executable, "-m", "softub", "run", "--", threads_with_asan, "stress")
