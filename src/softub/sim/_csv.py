"""task_statistics.csv and throughput.csv, with the columns that ns-3-UB's tools write."""

from pathlib import Path

from softub._base import TIME
from softub.sim._ns3ub._csv_file import Memo
from softub.sim._ns3ub._traffic import COLUMNS, OPERATIONS
from softub.sim._result import Result
from softub.sim._scenario import Scenario

_TASK_COLUMNS = (
    f"{COLUMNS},taskStartTime(us),taskCompletesTime(us),firstPacketSends(us),lastPacketACKs(us),"
    "taskThroughput(Gbps)"
)
_PORT_COLUMNS = (
    "nodeId,portId,type,startTimestamp (us),completesTimestamp (us),TotalBytes,throughput(Gbps)"
)
_OPERATIONS = {op: name for name, op in OPERATIONS.items()} | {
    "send": "URMA_SEND",
    "compute": "COMPUTE",
}
# From bytes per picosecond.
_GBPS = 8000


def text_cell(text: str) -> str:
    """A field that a spreadsheet shows as text, and never evaluates."""
    if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")):
        text = f"'{text}"
    if any(mark in text for mark in ',;"\t\r\n'):
        return '"' + text.replace('"', '""') + '"'
    return text


def write_tasks(result: Result, path: Path) -> None:
    tasks, names = result.scenario.tasks, _names(result.scenario)
    delays, labels = Memo(TIME.write), Memo(text_cell)
    afters = Memo[tuple[int, ...], str](lambda phases: " ".join(map(str, phases)))
    with path.open("w", encoding="utf-8") as file:
        file.write(_TASK_COLUMNS + (",sourceName,destName,label\n" if names else "\n"))
        for task, start, end in zip(tasks, result.starts, result.completions, strict=True):
            number, source, destination, size, op, priority, delay, phase, after = task[:9]
            named = f",{names[source]},{names[destination]},{labels[task.label]}" if names else ""
            file.write(
                f"{number},{source},{destination},{size},{_OPERATIONS[op]},{priority},"
                f"{delays[delay]},{phase},{afters[after]},{start / 1e6:.6f},{end / 1e6:.6f},"
                f",,{_GBPS * size / (end - start) if end > start else 0:.4f}{named}\n"
            )


def write_ports(result: Result, path: Path) -> None:
    """What a port receives is what the far end sent, a link's delay later."""
    names = _names(result.scenario)
    far_ends = {}
    for a, a_port, b, b_port, _, delay, _ in result.scenario.topology.links:
        far_ends[a, a_port], far_ends[b, b_port] = (b, b_port, delay), (a, a_port, delay)
    rows = []
    for sent in result.traffic:
        node, port, delay = far_ends[sent.node, sent.port]
        time = sent.last - sent.first
        amount = f"{sent.bytes},{_GBPS * sent.bytes / time if time else 0:.4f}"
        rows.append((sent.node, sent.port, "Tx", sent.first, sent.last, amount))
        rows.append((node, port, "Rx", sent.first + delay, sent.last + delay, amount))
    rows.sort()
    with path.open("w", encoding="utf-8") as file:
        file.write(_PORT_COLUMNS + (",nodeName\n" if names else "\n"))
        for node, port, kind, first, last, amount in rows:
            named = f",{names[node]}" if names else ""
            file.write(f"{node},{port},{kind},{first / 1e6:.6f},{last / 1e6:.6f},{amount}{named}\n")


def _names(scenario: Scenario) -> list[str]:
    return [] if scenario.numbered else [text_cell(node.name) for node in scenario.topology.nodes]
