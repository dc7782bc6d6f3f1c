"""A case's traffic.csv."""

from pathlib import Path

from softub._base import TIME, InvalidScenario
from softub.sim._limits import MAX_DELAY, MAX_ID, MAX_TASK_SIZE, MAX_TASKS
from softub.sim._ns3ub._channels import ChannelChooser
from softub.sim._ns3ub._csv_file import CsvFile, Memo, amount, choice
from softub.sim._ns3ub._network import Network
from softub.sim._ns3ub._routes import RoutingRows
from softub.sim._scenario import Operation, Task

COLUMNS = "taskId,sourceNode,destNode,dataSize(Byte),opType,priority,delay,phaseId,dependOnPhases"
OPERATIONS: dict[str, Operation] = {
    "URMA_WRITE": "write",
    "URMA_READ": "read",
    "MEM_STORE": "store",
    "MEM_LOAD": "load",
}
MEMORY_OPERATIONS = ("store", "load")
_MEMORY_NODES = 4096


def read_traffic(
    path: Path,
    network: Network,
    routing: RoutingRows,
    chooser: ChannelChooser,
    priorities: int,
    warnings: list[str],
) -> list[Task]:
    """The tasks in the order of their ids, each with its channels."""
    with CsvFile(path, COLUMNS, 8, warnings) as file:
        rows, lines = _read_rows(file, network, priorities)
    if not rows:
        raise InvalidScenario(f"{path}: there are no tasks below the header")
    _warn_of_empty_phases(file, rows, lines)

    # The first task between two nodes sets up the channels that the others reuse.
    rows.sort(key=lambda row: (bool(row[8]), row[6], row[0]))
    tasks = []
    for row in rows:
        task_id, source, destination, _, op, priority, _, _, _ = row
        if op in MEMORY_OPERATIONS:
            channels = -1 if routing.between(source, destination) else None
            if max(source, destination) >= _MEMORY_NODES:
                file.warn("ns-3-UB's loads and stores misread nodes above 4095", lines[task_id])
        else:
            channels = chooser.choose(source, destination, priority)
        if channels is None:
            lack = "" if op in MEMORY_OPERATIONS else f", and no channel has priority {priority}"
            raise InvalidScenario(
                f"{path}:{lines[task_id]}: task {task_id} has no route: routing_table.csv has no "
                f"row from node {source} to node {destination}{lack}"
            )
        tasks.append(Task(*row, "", channels))
    tasks.sort()
    return tasks


# The first fields of a Task.
_Row = tuple[int, int, int, int, Operation, int, int, int, tuple[int, ...]]


def _read_rows(
    file: CsvFile, network: Network, priority_count: int
) -> tuple[list[_Row], dict[int, int]]:
    """The rows, and the line of each task id."""

    def devices(column: str) -> Memo[str, int]:
        ids = network.ids(file, column)

        def read(text: str) -> int:
            if network.nodes[ids[text]].kind != "host":
                raise ValueError(f"{column} {ids[text]} is a SWITCH, and tasks need a DEVICE")
            return ids[text]

        return Memo(read)

    sources, destinations = devices("sourceNode"), devices("destNode")
    sizes, phases = file.wholes("dataSize", 0, MAX_TASK_SIZE), file.wholes("a phase", 0, MAX_ID)
    priorities = file.wholes("priority", 1, priority_count - 1)
    ops = Memo[str, Operation](lambda text: choice("opType", text, OPERATIONS))
    delays = Memo[str, int](lambda text: amount("delay", text.strip() or "0", TIME, "0", MAX_DELAY))
    afters = Memo[str, tuple[int, ...]](
        lambda text: tuple(dict.fromkeys(phases[word] for word in text.split()))
    )

    rows: list[_Row] = []
    lines: dict[int, int] = {}
    for written_id, source, destination, size, op, priority, delay, phase, after in file:
        row = (
            task_id := file.whole("taskId", written_id, 0, MAX_ID),
            sources[source],
            destinations[destination],
            sizes[size],
            ops[op],
            priorities[priority],
            delays[delay],
            phases[phase],
            afters[after],
        )
        if task_id in lines:
            raise ValueError(f"taskId {task_id} is also on line {lines[task_id]}")
        if row[1] == row[2]:
            raise ValueError(f"task {task_id} goes from node {row[1]} to itself")
        if len(rows) == MAX_TASKS:
            raise ValueError(f"a case may have at most {MAX_TASKS:,} tasks")
        lines[task_id] = file.line
        rows.append(row)
    return rows, lines


def _warn_of_empty_phases(file: CsvFile, rows: list[_Row], lines: dict[int, int]) -> None:
    seen = {row[7] for row in rows}
    for row in rows:
        for phase in row[8]:
            if phase not in seen:
                seen.add(phase)
                file.warn(
                    f"task {row[0]} depends on phase {phase}, which has no tasks and is ignored",
                    lines[row[0]],
                )
