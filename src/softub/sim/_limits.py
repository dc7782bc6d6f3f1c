"""The bounds on what a scenario or a case may hold."""

MAX_FILE_SIZE = 1 << 30
MAX_TASKS = 1 << 24
MAX_TASK_SIZE = 1 << 44
# Of task ids and phases.
MAX_ID = (1 << 32) - 1
MAX_DELAY = "3600s"
MAX_SEED = (1 << 64) - 1
