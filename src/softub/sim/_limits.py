"""The bounds on what a scenario or a case may hold."""

from pathlib import Path

from softub._base import InvalidScenario, read_text

MAX_FILE_SIZE = 1 << 30
MAX_TASKS = 1 << 24
MAX_TASK_SIZE = 1 << 44
# Of task ids and phases.
MAX_ID = (1 << 32) - 1
MAX_DELAY = "3600s"
# Of simulated time. Picoseconds in 63 bits would wrap after 106 days.
MAX_DAYS = 30
MAX_TIME = MAX_DAYS * 86_400 * 10**12
MAX_SEED = (1 << 64) - 1


def read_within_limit(path: Path) -> str:
    return read_text(path, MAX_FILE_SIZE, lambda cause: InvalidScenario(f"{path}: {cause}"))
